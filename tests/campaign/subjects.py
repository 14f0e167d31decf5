"""The stores and adapters that the model is held against, each new and empty."""

import asyncio
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import fsspec
from gds_store.adapters import opendal

import gds_store as gs
from gds_store.services.fsspec.service import FsspecService
from tests import s3, support
from tests.campaign import faces

# What each wrapped filesystem lies on.
WRAPPED = {"fsspec": "fs", "s3fs": "s3"}
LACKING = {
    "s3": {"rename", "ab"},
    "http": {"write", "wb", "xb", "ab", "list", "create_dir", "delete", "copy", "rename"},
    "fsspec": {"copy", "rename"},
    "s3fs": {"copy", "rename"},
}


def _move(setup, top, site_url):
    """Points the setup at a place that nothing has used."""
    backend, name = setup.backend, uuid.uuid4().hex
    if setup.service == "memory":
        backend.__init__()
    elif setup.service == "s3":
        backend.__init__(backend.server)
    else:
        backend.root = top / name
        backend.root.mkdir()
        backend.url = f"{site_url}/{name}" if setup.service == "http" else backend.root


def _filesystem(backend):
    if isinstance(backend, support.Folder):
        return fsspec.filesystem("file"), str(backend.root)
    fs = support.optional("s3fs").S3FileSystem(
        key=s3.KEY, secret=s3.SECRET, endpoint_url=backend.server.endpoint
    )
    return fs, backend.url.removeprefix("s3://")


def _layers(layered, device, folder, ttl_seconds):
    if not layered:
        return []
    cache = gs.layers.Cache(
        device_bytes=0 if device == "cpu" else 1200 << 10,
        host_bytes=1200 << 10,
        disk=folder,
        disk_bytes=3 << 20 if layered == "cached" else 64 << 20,
        ttl_seconds=ttl_seconds,
    )
    return [gs.layers.Retry(), cache, gs.layers.Metrics()]


def _adapter(name, setup, store, loop):
    device = setup.memory.device
    if name == "zarr":
        support.optional("zarr")
        from gds_store.adapters.zarr import GdsStore

        return faces.Zarr(GdsStore(store), loop, device)
    if name == "opendal":
        operator = opendal.Operator("gds", root=str(setup.backend.root))
        return faces.Opendal(operator, device, opendal.exceptions)
    gds = "require" if setup.route == "cufile" else "never"
    fs, root = _filesystem(setup.backend)
    return faces.Fsspec(fsspec.filesystem("gds", fs=fs, device=device, gds=gds), root)


def subjects(make_setup, top, service, route, variant):
    """A context manager of `ttl_seconds`. `variant` is "bare", "cached" or an adapter's name."""
    setup = make_setup(WRAPPED.get(service, service), route)
    site_url, backend = setup.backend.url, setup.backend
    # Under gds="require" a cache needs room on its disk.
    layered = variant == "cached" and ("roomy" if route == "cufile" else "cached")

    @contextmanager
    def new(ttl_seconds):
        _move(setup, top, site_url)
        options, transfers = {}, []
        if service in WRAPPED:
            backend.url, options = FsspecService(*_filesystem(backend)), {"options": None}
        with asyncio.Runner() as runner, TemporaryDirectory(dir=top) as folder:
            loop = runner.get_loop()
            layers = _layers(layered, setup.memory.device, Path(folder), ttl_seconds)
            store = setup.open_store(layers, on_transfer=transfers.append, **options)
            native = variant in ("bare", "cached")
            yield SimpleNamespace(
                service=service,
                backend=backend,
                memory=setup.memory,
                route=route,
                cache=layers[1] if layers else None,
                native=native,
                wrapped=service in WRAPPED or variant == "fsspec",
                face=store if native else _adapter(variant, setup, store, loop),
                aio=faces.Blocking(store.aio, loop),
                lacking=LACKING.get(service, set()),
                transfers=transfers,
            )
            if layers:
                layers[1].close()
        if setup.service == "s3":
            backend.clear()
        elif setup.service != "memory":
            shutil.rmtree(backend.root)

    return new
