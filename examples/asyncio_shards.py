"""Write shards and read them back concurrently, without blocking the event loop."""

import asyncio

import numpy as np

import gds_store as gs


async def main() -> None:
    store = gs.Store("memory://")
    shards = {f"shards/{n}": np.full(1 << 20, n, np.uint8) for n in range(4)}
    await asyncio.gather(*(store.aio.write(path, data) for path, data in shards.items()))

    paths = sorted([entry.path async for entry in store.aio.list("shards")])
    for path, array in zip(paths, await store.aio.read_many(paths), strict=True):
        assert array.tobytes() == shards[path].tobytes()
        print(f"{path}: {array.nbytes:,} bytes on {array.device}")


asyncio.run(main())
