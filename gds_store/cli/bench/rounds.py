"""One round of a case: it prepares the page cache, times transfers, and checks every byte."""

from __future__ import annotations

import random
from contextlib import nullcontext
from functools import partial

import numpy as np

from gds_store import StoreError
from gds_store.cli.bench.cases import MOST_THREADS, SMALLEST_BYTES, Case, Work
from gds_store.cli.bench.contenders import Contender
from gds_store.cli.bench.kernel import BusyKernel
from gds_store.cli.bench.scratch import Scratch, ScratchFile
from gds_store.cli.bench.timing import Sample, timed
from gds_store.memory.allocators import Array
from gds_store.runtime.pool import ThreadPool


class WrongBytes(StoreError):
    """The error for a contender that moved other bytes than it was asked to."""

    def __init__(self, contender: Contender, case: Case, offset: int) -> None:
        super().__init__(f"{contender.name} gave wrong bytes in a {case}, from offset {offset}")


class Rounds:
    """The runner of rounds on one scratch file. Only `Work.BESIDE_KERNEL` needs `kernel`."""

    def __init__(self, scratch: Scratch, kernel: BusyKernel | None = None) -> None:
        self.file_bytes = len(scratch.data)
        self._scratch = scratch
        self._kernel = kernel
        # The library's own pool is left to the transfers.
        self._callers = ThreadPool("gds-bench", MOST_THREADS)

    def close(self) -> None:
        self._callers.close()

    def run(self, contender: Contender, case: Case, count: int) -> Sample:
        """Make `count` transfers, which must fit in the file side by side.

        Raises:
            WrongBytes: One of them was wrong.
            StaysCached: The reads would not have been cold.
        """
        if case.batch > 1:
            return self._read_batch(contender, case)
        offsets = spread(count, case.size_bytes, self.file_bytes)
        writes = case.work in (Work.WRITE, Work.REMOTE_WRITE)
        return (self._write if writes else self._read)(contender, case, offsets)

    def _read(self, contender: Contender, case: Case, offsets: list[int]) -> Sample:
        scratch, buffers, size = self._scratch, contender.buffers, case.size_bytes
        destination = buffers.destination[: len(offsets) * size]
        buffers.wipe(destination)
        outs = [destination[start : start + size] for start in range(0, len(destination), size)]
        reads = [
            partial(contender.read, scratch.path, *pair) for pair in zip(offsets, outs, strict=True)
        ]
        scratch.prepare(case.work, offsets, size)
        kernel = self._kernel if case.work is Work.BESIDE_KERNEL else None
        with kernel.running() if kernel else nullcontext(lambda: True) as may_begin:
            timing, arrays = timed(reads, (self._callers, case.threads - 1), may_begin)
        for index, array in arrays.items():
            if not self._holds(contender, array, offsets[index], size):
                raise WrongBytes(contender, case, offsets[index])
            if array is not outs[index]:
                buffers.wipe(array)  # Its allocator will hand it out again.
        return timing

    def _read_batch(self, contender: Contender, case: Case) -> Sample:
        scratch, buffers, size = self._scratch, contender.buffers, case.size_bytes
        assert isinstance(scratch, ScratchFile)
        if case.work is Work.FILES:
            offsets = list(range(0, case.flight_bytes, size))
            call = partial(contender.read_files, scratch.cold_files(offsets, size))
        else:
            offsets = spread(case.batch, size, self.file_bytes)
            random.shuffle(offsets)
            buffers.wipe(out := buffers.destination[: case.flight_bytes])
            scratch.evict(offsets, size)
            call = partial(contender.read_ranges, scratch.path, offsets, out)
        sample, results = timed([call])
        arrays = results[0] if case.work is Work.FILES else [results[0]]
        got = np.concatenate([buffers.to_host(array) for array in arrays])
        for index, offset in enumerate(offsets):
            if not np.array_equal(got[index * size :][:size], scratch.data[offset:][:size]):
                raise WrongBytes(contender, case, offset)
        for array in arrays:
            buffers.wipe(array)
        return sample

    def _holds(self, contender: Contender, array: Array, offset: int, size: int) -> bool:
        to_host = contender.buffers.to_host
        return self._scratch.matches(offset, size, lambda at, n: to_host(array[at : at + n]))

    def _write(self, contender: Contender, case: Case, offsets: list[int]) -> Sample:
        data, size = contender.buffers.data, case.size_bytes
        paths = {self._scratch.path.with_name(f"written-{at}"): at for at in offsets}
        writes = [partial(contender.write, p, data[at : at + size]) for p, at in paths.items()]
        try:
            timing, _ = timed(writes, (self._callers, case.threads - 1))
            for path, offset in paths.items():
                if not self._scratch.was_written(path, offset, size):
                    raise WrongBytes(contender, case, offset)
        finally:
            self._scratch.remove(list(paths))
        return timing


def spread(count: int, nbytes: int, file_bytes: int) -> list[int]:
    """Random, aligned offsets of ranges that do not overlap.

    They descend, because the kernel reads ahead and would warm a range that came later.
    """
    stride = file_bytes // count // SMALLEST_BYTES * SMALLEST_BYTES
    return [
        index * stride + random.randrange(0, stride - nbytes + 1, SMALLEST_BYTES)
        for index in reversed(range(count))
    ]
