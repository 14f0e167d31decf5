"""Encrypts a stored object with AES-CTR, on a pool.

python examples/encrypt_file.py SOURCE TARGET KEY_FILE [SCHEDULER_ADDRESS]

KEY_FILE holds 16, 24 or 32 raw bytes. TARGET gets a random first counter block, and then the
ciphertext. Without an address, a pool is started on this machine.

This is an example of offload, and no way to protect data. It is unauthenticated: whoever can write
TARGET can flip any bit of the plaintext unnoticed. The GPU's table look-ups are not constant-time,
and the key goes to the nodes, in the clear unless the cluster uses TLS.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import gds_store as gs

BLOCK_BYTES = 16
THREADS = 256
SOURCE = Path(__file__).with_name("aes_ctr.cu").read_text()


def doubled(byte: int) -> int:
    """In the field of AES."""
    return byte << 1 ^ (0x11B if byte & 0x80 else 0)


def s_box() -> list[int]:
    powers = list(itertools.accumulate(range(254), lambda x, _: x ^ doubled(x), initial=1))
    inverses = {0: 0} | {power: powers[-exponent] for exponent, power in enumerate(powers)}
    spread = [x ^ x << 1 ^ x << 2 ^ x << 3 ^ x << 4 for x in map(inverses.__getitem__, range(256))]
    return [(x ^ x >> 8 ^ 0x63) & 0xFF for x in spread]


def round_keys(key: bytes, box: list[int]) -> list[int]:
    length, constant = len(key) // 4, 1
    words = [int.from_bytes(key[at : at + 4]) for at in range(0, len(key), 4)]
    for index in range(length, 4 * (length + 7)):
        word = words[-1]
        substituted = word.to_bytes(4).translate(bytes(box))
        if index % length == 0:
            word = int.from_bytes(substituted[1:] + substituted[:1]) ^ constant << 24
            constant = doubled(constant)
        elif length == 8 and index % length == 4:
            word = int.from_bytes(substituted)
        words.append(words[-length] ^ word)
    return words


def aes_ctr(key: bytes, counter: bytes) -> gs.Kernel:
    """For items of bytes and the number of their first block, counted from `counter`."""
    if len(key) not in (16, 24, 32):
        raise ValueError(f"an AES key has 16, 24 or 32 bytes, not {len(key)}")
    if len(counter) != BLOCK_BYTES:
        raise ValueError(f"a counter block has {BLOCK_BYTES} bytes, not {len(counter)}")
    start, box = int.from_bytes(counter), s_box()
    table = [doubled(s) << 24 | s << 16 | s << 8 | doubled(s) ^ s for s in box]
    constants = np.array(table + round_keys(key, box), np.uint32)
    rounds = np.int32(len(key) // 4 + 6)

    def aes_on_gpu(data: Any, first_blocks: Any) -> Any:
        import cupy

        out, words = cupy.empty_like(data), cupy.asarray(constants)
        if threads := len(data) * -(-data.shape[1] // BLOCK_BYTES):
            arguments = data, first_blocks, out, *map(np.int64, data.shape), words, words[256:]
            cupy.RawKernel(SOURCE, "aes_ctr")(  # CuPy compiles a source once.
                (-(-threads // THREADS),),
                (THREADS,),
                (*arguments, rounds, *map(np.uint64, divmod(start, 2**64))),
            )
        return out

    def aes_on_cpu(data: Any, first_blocks: Any) -> Any:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        out = np.empty_like(data)
        for row, target, first in zip(data, out, first_blocks.tolist(), strict=True):
            mode = modes.CTR(((start + first) % 2**128).to_bytes(BLOCK_BYTES))
            Cipher(algorithms.AES(key), mode).encryptor().update_into(row.data, target.data)
        return out

    return gs.Kernel(gpu=aes_on_gpu, cpu=aes_on_cpu)


def numbered(chunks: gs.Flow) -> Iterator[tuple[Any, int]]:
    """Each chunk carries its own place, so no counter repeats however chunks are batched."""
    first_block = 0
    for chunk in chunks:
        yield chunk, first_block
        first_block += -(-len(chunk) // BLOCK_BYTES)


def encrypted(
    source: Any, key: bytes, counter: bytes, chunk_bytes: int = 4 << 20, **processors: Any
) -> Iterator[Any]:
    """The ciphertext in pieces. The same call decrypts. Never use a key and a counter twice."""
    if chunk_bytes % BLOCK_BYTES:
        raise ValueError(f"chunk_bytes must be a multiple of {BLOCK_BYTES}")
    chunks = gs.Flow.from_chunks(source, chunk_bytes=chunk_bytes)
    return iter(gs.Flow.from_iter(numbered(chunks)).map_gpu(aes_ctr(key, counter), **processors))


def main(source: str, target: str, key_file: str, address: str | None = None) -> None:
    from distributed import Client

    key, counter = Path(key_file).read_bytes(), os.urandom(BLOCK_BYTES)
    with ExitStack() as stack:
        client = address and stack.enter_context(Client(address))
        pool = gs.AcceleratorPool(client) if client else gs.AcceleratorPool.local()
        pieces = encrypted(source, key, counter, devices=[], pool=stack.enter_context(pool))
        gs.Flow.from_iter(itertools.chain([np.frombuffer(counter, np.uint8)], pieces)).write(target)
        print(f"Encrypted on {pool.nodes}. The result is not authenticated.")


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
