"""`gds-store load`: lists a model's tensors, loads them, and reports the route and the speed."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Annotated, TypeVar

import typer
from rich import filesize

from gds_store import Store, StoreError, Transfer
from gds_store.cli.locations import Location, locate
from gds_store.cli.options import Options, merged
from gds_store.cli.terminal import printable, progress_bar, put_lines
from gds_store.formats.arrays.catalog import Catalog, with_catalog
from gds_store.formats.headers import Stored
from gds_store.formats.tensors import natural_key
from gds_store.formats.tensors.load import load as load_tensors
from gds_store.layers import Call, Layer
from gds_store.memory import devices
from gds_store.services import urls

T = TypeVar("T")


def _device(text: str) -> str:
    try:
        devices.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return text


def load(
    url: Annotated[
        str, typer.Argument(help="A safetensors, .npy or .npz file, an index, or a model's folder.")
    ],
    device: Annotated[
        str, typer.Option(parser=_device, metavar="NAME", help="auto, cpu, cuda or cuda:N.")
    ] = "auto",
    patterns: Annotated[
        list[str] | None,
        typer.Option("--select", metavar="GLOB", help="Only the tensors whose names match."),
    ] = None,
    options: Options = None,
) -> None:
    """List the tensors of a model, load them, and report the route and the speed."""
    location = locate(url, merged(options))
    gpu = devices.resolve(device)
    device = f"cuda:{gpu.index}" if gpu else "cpu"

    def wanted(name: str) -> bool:
        return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)

    def describe(catalog: Catalog) -> dict[str, Stored]:
        catalog.complete()
        names = sorted(filter(wanted, catalog.names), key=natural_key)
        return {n: entry.stored for n, entry in zip(names, catalog.entries(names), strict=True)}

    transfers: list[Transfer] = []
    with _naming(location):
        tensors = with_catalog("load", location.store, location.path, describe)
        if patterns and not tensors:
            raise StoreError("no tensor matches --select")
        put_lines(_listing(tensors))
        nbytes = sum(stored.nbytes for stored in tensors.values())
        with progress_bar(nbytes) as advance:
            store = Store(
                location.store.service if location.local else urls.split(url)[0],
                device=device,
                layers=[_Counting(advance)],
                options=None if location.local else merged(options),
                on_transfer=transfers.append,
            )
            started = time.perf_counter()
            load_tensors((store, location.path), select=wanted if patterns else None)
            seconds = time.perf_counter() - started
    count = f"{len(tensors)} tensor{'' if len(tensors) == 1 else 's'}"
    speed = f"{seconds:.3f} s, {nbytes / seconds / 1e9:.2f} GB/s"
    put_lines([f"{count}, {filesize.decimal(nbytes)} to {device} in {speed}", *_routes(transfers)])


class _Counting(Layer):
    """A layer that advances the progress bar."""

    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance = advance

    def around(self, call: Call, proceed: Callable[[], T]) -> T:
        result = proceed()
        self._advance(call.nbytes)
        return result


@contextmanager
def _naming(location: Location) -> Iterator[None]:
    """Errors in the block name the user's path, and after it the file that it led to."""
    try:
        yield
    except TypeError as error:  # The device lacks a dtype.
        raise StoreError(str(error), path=location.label) from error
    except StoreError as error:
        inner = "" if error.path in (None, "", location.path) else f": {error.path}"
        error.path = location.label + inner
        raise


def _listing(tensors: dict[str, Stored]) -> Iterator[str]:
    rows = [
        (
            filesize.decimal(stored.nbytes),
            printable(f"{stored.packed} packed" if stored.packed else str(stored.dtype)),
            str(list(stored.shape)),
            printable(name),
        )
        for name, stored in tensors.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for size, dtype, shape, name in rows:
        yield f"{size:>{widths[0]}}  {dtype:{widths[1]}}  {shape:{widths[2]}}  {name}".rstrip()


def _routes(transfers: list[Transfer]) -> Iterator[str]:
    """Each way that bytes took, the headers' included, and the busiest first."""
    moved: Counter[tuple[str, str]] = Counter()
    for transfer in transfers:
        moved[transfer.route, transfer.reason] += transfer.nbytes
    for (route, reason), nbytes in moved.most_common():
        yield f"route {route}, {filesize.decimal(nbytes)}: {reason}"
