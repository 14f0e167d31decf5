"""Two servers share the attention state of a prompt through the memory of a pool's nodes.

python examples/pool_cache.py [SCHEDULER_ADDRESS]

Without an address, two nodes are started on this machine.
"""

import hashlib
import sys
from contextlib import ExitStack

import numpy as np
from distributed import Client

import gds_store as gs

BLOCK_TOKENS = 16
NODE_BYTES = 256 << 20


def serve(name: str, pool: gs.AcceleratorPool, tokens: list[int], stack: ExitStack) -> None:
    cache = pool.cache(device_bytes=NODE_BYTES, host_bytes=NODE_BYTES, name="attention")
    stack.enter_context(cache)
    # A block's state depends on every token before it, so its key does too.
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    prefixes = {hashlib.sha256(repr(tokens[:end]).encode()).hexdigest(): end for end in ends}
    found = dict(zip(prefixes, cache.get_many(prefixes), strict=True))
    computed = {
        key: np.full((2, BLOCK_TOKENS, 128), tokens[end - 1], np.float16)
        for key, end in prefixes.items()
        if found[key] is None
    }
    cache.put_many(computed)
    print(f"{name} found {len(found) - len(computed)} blocks, and computed {len(computed)}")


if __name__ == "__main__":
    with ExitStack() as stack:
        if sys.argv[1:]:
            first = gs.AcceleratorPool(stack.enter_context(Client(sys.argv[1])))
        else:
            first = gs.AcceleratorPool.local(2)
        stack.enter_context(first)
        second = stack.enter_context(gs.AcceleratorPool(first.client))
        prompt = list(range(512))
        serve("The first server", first, prompt, stack)
        serve("The second server", second, prompt + [7] * 64, stack)
