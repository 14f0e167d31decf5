"""The flow: a source, the operators after it, and the ways to run them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from gds_store.checks import integer, natural, positive
from gds_store.extras import need
from gds_store.flow import operators, sinks
from gds_store.flow.contract import Operator, name_of
from gds_store.flow.executor import Executor, OnReport
from gds_store.flow.kernel import Function, Kernel
from gds_store.flow.offload.batch_sizers import Batching
from gds_store.flow.offload.operator import MapGpu
from gds_store.flow.offload.policies import Schedule
from gds_store.flow.offload.processor import ProcessorPool
from gds_store.flow.sources import chunks, files, iterables, live, tars
from gds_store.flow.sources import rows as row_source
from gds_store.flow.sources.feed import Source
from gds_store.flow.sources.stored import checked_seed
from gds_store.formats.tables.query import Query
from gds_store.store.locations import Location, locate
from gds_store.store.patterns import Locations, Patterns

T = TypeVar("T")


class Flow:
    """A lazy, ordered sequence of items. Make one with a `from_` method.

    It is an immutable description, which pickles if its functions do. Each iteration runs it
    anew. A function that raises ends the run with `FlowError`, after the items before its own.
    However a run ends, it leaves no thread or buffer, and no item is overwritten afterwards.
    """

    __slots__ = ("operators", "source")

    def __init__(self, source: Source, steps: tuple[Operator, ...] = (), /) -> None:
        if not isinstance(source, Source):
            raise TypeError("make a flow with from_files, from_iter or another from_ method")
        self.source = source
        self.operators = steps

    def __repr__(self) -> str:
        return f"<Flow {' | '.join([self.source.name, *(step.name for step in self.operators)])}>"

    @staticmethod
    def from_files(
        pattern: Locations,
        *,
        shuffle_seed: int | None = None,
        follow: bool = False,
        with_paths: bool = False,
    ) -> Flow:
        """The files that match a glob, sorted by path, on the store's device.

        A file named `.npy`, `.npz` or `.safetensors` is loaded as by `gs.load`. Any other is an
        array of bytes.

        Args:
            pattern: It may hold `*`, `?`, `[...]`, `**`, and braces such as `{000..099}` or
                `{a,b}`; or a list of such, whose order is kept. Each run matches them, and raises
                `NotFound` if one has no file. A path that exists is no pattern.
            with_paths: Give pairs of a file's path and its item.
            shuffle_seed: Shuffles the files, in the same way for every run, shard and machine.
            follow: Wait for new files, without end. A local one comes once it has stayed the same
                for a second. If one changes after it has come, the run raises `Changed`.
        """
        where, seed = Patterns.of(pattern), checked_seed(shuffle_seed)
        if follow and seed is not None:
            raise ValueError("files that have yet to come cannot be shuffled")
        opener: partial[Any] = (
            partial(live.FolderFeed, *where.only(), with_paths)
            if follow
            else partial(files.open_files, where, with_paths, seed=seed)
        )
        return Flow(Source("from_files", opener, is_counted=not follow))

    @staticmethod
    def from_chunks(
        url: Location,
        *,
        chunk_bytes: int = 16 << 20,
        record_bytes: int = 1,
        offset: int | None = None,
        follow: bool = False,
    ) -> Flow:
        """One version of a file from byte `offset` on, as arrays of bytes on the store's device.

        Each has as many whole records as fit in `chunk_bytes`, and at least one. A run raises
        `FormatError` at once if the file ends in part of a record, or if it has a known header,
        as .npy has, and no `offset` says where records of several bytes begin.

        With `follow` it waits for the rest of that record and for more, as `tail -f` does, and
        raises `Changed` if the file is cut or replaced.
        """
        sizes = positive("chunk_bytes", chunk_bytes), positive("record_bytes", record_bytes)
        start = None if offset is None else natural("offset", offset)
        opener = chunks.opener(url, *sizes, start, follow)
        return Flow(Source("from_chunks", opener, is_counted=not follow))

    @staticmethod
    def from_table(
        url: Locations,
        *,
        columns: Iterable[str] | None = None,
        filter: Any = None,
        nulls: Any = None,
        categories: Mapping[str, Iterable[str | bytes | None]] | None = None,
        rows: int = 1 << 17,
    ) -> Flow:
        """What `read_table` gives, in tables of `rows` on the store's device, but for the last.

        A string has one code, in all shards too. The tables share their categories, which grow.
        """
        query, rows = Query.checked(columns, filter, nulls, categories), positive("rows", rows)
        from gds_store.flow.sources.tables import TableFeed

        opener = partial(TableFeed, Patterns.of(url), query, rows)
        return Flow(Source("from_table", opener, is_counted=filter is None))

    @staticmethod
    def from_tar(pattern: Locations, *, shuffle_seed: int | None = None) -> Flow:
        """The samples of WebDataset shards, named as for `from_files`, on the store's device.

        Each is a dict of its name under "__key__", and an array of bytes under each member's
        suffix. A seed shuffles the shards, draws from up to 8 of them in turn, and shuffles those
        samples, up to 1,024 at a time.
        """
        seed = checked_seed(shuffle_seed)
        opener = partial(tars.TarFeed, Patterns.of(pattern), seed=seed)
        return Flow(Source("from_tar", opener, is_counted=False, order=1 if seed is None else 2))

    @staticmethod
    def from_rows(lazy_array: Any, *, rows: int = 1024, shuffle_seed: int | None = None) -> Flow:
        """An `open_array` or a Zarr array in batches of `rows`, but for the last, on its device.

        A seed shuffles all the rows, in the same way for every run, shard and machine.
        """
        opener = row_source.opener(lazy_array, positive("rows", rows), checked_seed(shuffle_seed))
        return Flow(Source("from_rows", opener))

    @staticmethod
    def from_iter(iterable: Iterable[Any]) -> Flow:
        """The items of an iterable, which may be endless. An iterator serves for one run only.

        A set is sorted, so that its order is the same in every process.
        """
        opener = iterables.Opener(iterable)
        order = 2 if isinstance(iterable, set | frozenset) else 1
        return Flow(Source("from_iter", opener, opener.is_counted, order))

    def shard(self, index: int, count: int, *, even: bool = False) -> Flow:
        """Every `count`-th item, from number `index` on. Right after a source, no other is read.

        With `even` all shards have equally many, as up to `count - 1` last items are left out.
        """
        count = positive("count", count)
        if not 0 <= (index := integer("index", index)) < count:
            raise ValueError(f"index must be from 0 to {count - 1}, not {index}")
        return self._then(operators.Shard(index, count, bool(even)))

    def skip(self, items: int) -> Flow:
        """All but the first so many items.

        Those are not read, nor given to a `map`, unless a `filter` or `flat_map` must count them.
        """
        return Flow(self.source, operators.skipping(self.operators, natural("items", items)))

    def map(self, f: Callable[[Any], object], *, workers: int = 1) -> Flow:
        """`f(item)` for each item. Several `workers` are threads, which work a few items ahead."""
        return self._then(operators.Map(f, positive("workers", workers)))

    def filter(self, f: Callable[[Any], object]) -> Flow:
        """The items for which `f(item)` is true."""
        return self._then(operators.Filter(f))

    def flat_map(self, f: Callable[[Any], Iterable[object]]) -> Flow:
        """All that `f(item)` yields, for each item."""
        return self._then(operators.FlatMap(f))

    def batch(self, items: int) -> Flow:
        """Lists of so many items. The last may be shorter."""
        return self._then(operators.Batch(positive("items", items)))

    def map_gpu(
        self,
        kernel: Kernel | Function,
        *,
        batching: Batching | None = None,
        schedule: Schedule | None = None,
        devices: Iterable[str] | str | None = None,
        pool: ProcessorPool | None = None,
    ) -> Flow:
        """A kernel's result for each item. Items are batched, and spread over processors.

        Args:
            kernel: A `Kernel`, or one function for both NumPy and CuPy.
            batching: One of `gs.batching`; by default `Adaptive`.
            schedule: One of `gs.schedule`; by default `Feedback`.
            devices: The processors of this machine to use, such as `["cuda:0", "cpu"]`. By default
                the current GPU and the CPU, as far as the kernel has functions for them.
            pool: Further processors, on other machines.
        """
        return self._then(MapGpu(kernel, batching, schedule, devices, pool))

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def iterate(
        self, *, progress: bool = False, on_report: OnReport | None = None
    ) -> Generator[Any, None, None]:
        """As `iter(flow)`. The run ends when this is exhausted, closed or dropped.

        Args:
            progress: Show a bar on standard error.
            on_report: Called with the run's `Report` when it ends, also by a break or an error.
        """
        return self._run("the loop", progress, on_report).values()

    def collect(self, *, progress: bool = False, on_report: OnReport | None = None) -> list[Any]:
        """Run the flow, and return all its items. The options are those of `iterate`."""
        return self._run("collect", progress, on_report).drain(sinks.collect)

    def fold(
        self,
        initial: T,
        f: Callable[[T, Any], T],
        *,
        progress: bool = False,
        on_report: OnReport | None = None,
    ) -> T:
        """Run the flow, with `total = f(total, item)` for each item, and return the total."""
        run = self._run(name_of("fold", f), progress, on_report)
        return run.drain(lambda items, source_of: sinks.fold(initial, f, items, source_of))

    def write(
        self, url: Location, *, progress: bool = False, on_report: OnReport | None = None
    ) -> int:
        """Run the flow into one object, whole or not at all, and return its size in bytes.

        It holds the items' bytes in C order, with no header. An item is an array, bytes, or a list
        or tuple of them.

        Raises:
            FormatError: The suffix names a format, and the bytes do not begin as that format.
        """
        return self._run("write", progress, on_report).drain(partial(sinks.write, *locate(url)))

    def to_dask(self, partitions: int | None = None) -> Any:
        """A `dask.bag` for any scheduler. Each partition runs the flow on a shard of the source.

        By default there is one for each thread of Dask's default client, or else for each core.
        """
        need("dask.bag", "to_dask", "dask")
        from gds_store.flow.dask_bag import as_bag

        count = None if partitions is None else positive("partitions", partitions)
        return as_bag(self.source, self.operators, count)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """A run as an Arrow stream, for DuckDB, Polars and pyarrow. Items are tables or dicts."""
        need("pyarrow", "an Arrow stream", "arrow")
        from gds_store.flow.arrow import reader_of

        return reader_of(self.source, self.operators).__arrow_c_stream__(requested_schema)

    def _then(self, step: Operator) -> Flow:
        return Flow(self.source, (*self.operators, step))

    def _run(self, consumer: str, progress: bool, on_report: OnReport | None) -> Executor:
        return Executor(self.source, self.operators, consumer, progress, on_report)
