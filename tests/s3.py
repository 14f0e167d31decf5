"""A real S3 server on loopback: `serve()` for any program, and a pytest plugin around it.

The server is SeaweedFS where `weed` is found, and otherwise moto's, which checks no credentials.
S3_SERVER=MinIO or S3_SERVER=Garage chooses one that `make test-servers` has installed.
`python -m tests.s3 COMMAND...` starts one server for all of pytest's workers in that command.
Everything here goes through boto3, so it is independent of the code under test.
"""

import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

KEY, SECRET, REGION = "dummy-key", "dummy-secret", "us-east-1"
# Garage takes keys of this form only.
GARAGE_KEYS = "GK" + "0" * 24, "0" * 64
START_SECONDS = 90
_SHARED = "SHARED_S3_SERVER"

_ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}

# Standard input ends when the parent does, however it dies. The server then goes, with its data.
_TETHER = 'exec 3<&0; { read _ <&3; kill -KILL $$; rm -rf "$0"; } & exec "$@" </dev/null'


@dataclass(frozen=True)
class Server:
    kind: str
    endpoint: str
    pid: int
    bucket: str = "test"

    @property
    def keys(self) -> tuple[str, str]:
        return GARAGE_KEYS if self.kind == "Garage" else (KEY, SECRET)

    @property
    def options(self) -> dict[str, str]:
        """The settings that reach this server, under OpenDAL's names."""
        return {
            "endpoint": self.endpoint,
            "region": REGION,
            "access_key_id": self.keys[0],
            "secret_access_key": self.keys[1],
            "disable_ec2_metadata": "true",
            "disable_config_load": "true",
        }

    @cached_property
    def client(self) -> Any:
        config = importlib.import_module("botocore.config").Config(
            signature_version="s3v4", proxies={}, request_checksum_calculation="when_required"
        )
        session = importlib.import_module("boto3").Session(*self.keys, region_name=REGION)
        return session.client("s3", endpoint_url=self.endpoint, config=config)


class Prefix:
    """A part of the bucket that nothing else uses. Paths are relative to it."""

    def __init__(self, server: Server) -> None:
        self.server, self.client, self.options = server, server.client, server.options
        self.prefix = uuid.uuid4().hex
        self.url = f"s3://{server.bucket}/{self.prefix}"

    def put(self, path: str, payload: bytes) -> None:
        self.client.put_object(**self._address(path), Body=payload)

    def contents(self) -> dict[str, bytes]:
        """Every object but the markers of directories."""
        return {
            path: self.client.get_object(**self._address(path))["Body"].read()
            for path in self._paths()
            if path and not path.endswith("/")
        }

    def uploads(self) -> list[str]:
        """The paths of the uploads that were begun, and neither completed nor aborted."""
        found = self.client.list_multipart_uploads(Bucket=self.server.bucket).get("Uploads", ())
        start = f"{self.prefix}/"
        return [u["Key"].removeprefix(start) for u in found if u["Key"].startswith(start)]

    def presign(self, path: str) -> str:
        """A URL that allows GET alone, for an hour."""
        return str(self.client.generate_presigned_url("get_object", self._address(path)))

    def clear(self) -> None:
        for path in sorted(self._paths(), reverse=True):
            self.client.delete_object(**self._address(path))

    def _address(self, path: str) -> dict[str, str]:
        return {"Bucket": self.server.bucket, "Key": f"{self.prefix}/{path}"}

    def _paths(self) -> list[str]:
        start = f"{self.prefix}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.server.bucket, Prefix=start
        )
        return [o["Key"].removeprefix(start) for page in pages for o in page.get("Contents", ())]


def isolate() -> None:
    """Keep this process and its children from the user's AWS account and from cloud metadata."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(_ISOLATED)


def available() -> str | None:
    """The kind of server that `serve` starts here, if any."""
    if importlib.util.find_spec("boto3") is None:
        return None
    if chosen := os.environ.get("S3_SERVER"):
        return chosen
    if _weed():
        return "SeaweedFS"
    return "moto" if all(map(importlib.util.find_spec, ("moto", "flask"))) else None


@contextmanager
def serve(kind: str | None = None) -> Iterator[Server]:
    """Run a server with one empty bucket. It ends with the block, or with this process."""
    if (kind := kind or available()) is None:
        raise RuntimeError("no S3 server is installed: pip install 'moto[server]'")
    isolate()
    with ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
        ports = [stack.enter_context(_reserved_port()) for _ in range(8)]
        stack.callback(_remove_sockets, ports)
        starts = {"SeaweedFS": _seaweedfs, "MinIO": _minio, "Garage": _garage, "moto": _moto}
        command, banner = starts[kind](state, ports)
        process = stack.enter_context(_tethered(command, state))
        _await_banner(process, state / "log", banner)
        server = Server(kind, f"http://127.0.0.1:{ports[0]}", process.pid)
        stack.callback(server.client.close)
        if kind == "Garage":
            _set_up_garage(command[:-1])
        _make_bucket(server)
        yield server


def _weed() -> str | None:
    places = (os.environ.get("WEED"), "weed", "~/.cache/gds-store/seaweedfs/bin/weed")
    found = (shutil.which(os.path.expanduser(place)) for place in places if place)
    return next((os.path.abspath(path) for path in found if path), None)


def _seaweedfs(state: Path, ports: list[int]) -> tuple[list[str], str]:
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (state / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    listeners = [f"-{part}.{port}" for part in parts for port in ("port", "port.grpc")]
    settings = """
        -logtostderr=true server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1
        -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=1024 -volume.max=32
        -filer -filer.localSocket=filer.sock -s3 -s3.localSocket=s3.sock -s3.config=s3.json
        -s3.ip.bind=127.0.0.1 -s3.port.iceberg=0 -s3.iam=false
    """
    numbers = [f"{listener}={port}" for listener, port in zip(listeners, ports, strict=True)]
    return [str(_weed()), *settings.split(), *numbers], "Start Seaweed S3 API Server"


def _installed(program: str) -> str:
    if not (path := Path.home() / ".cache/gds-store/servers/bin" / program).exists():
        raise RuntimeError(f"{path} is missing; `make test-servers` installs it")
    return str(path)


def _minio(state: Path, ports: list[int]) -> tuple[list[str], str]:
    """By default it listens on every address, serves a console, and asks for updates."""
    variables = f"""
        MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off
        MINIO_ROOT_USER={KEY} MINIO_ROOT_PASSWORD={SECRET}
    """
    settings = f"server --address 127.0.0.1:{ports[0]} --certs-dir certs data"
    return ["env", *variables.split(), _installed("minio"), *settings.split()], "API: "


def _garage(state: Path, ports: list[int]) -> tuple[list[str], str]:
    """It looks for peers, and sends traces, only where its settings say."""
    settings = f"""
        metadata_dir = "{state}/meta"
        data_dir = "{state}/data"
        db_engine = "sqlite"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{ports[1]}"
        rpc_public_addr = "127.0.0.1:{ports[1]}"
        rpc_secret = "{os.urandom(32).hex()}"
        [s3_api]
        s3_region = "{REGION}"
        api_bind_addr = "127.0.0.1:{ports[0]}"
    """
    (path := state / "garage.toml").write_text(settings)
    return [_installed("garage"), "-c", str(path), "server"], "S3 API server listening"


def _set_up_garage(program: list[str]) -> None:
    def garage(*words: str) -> str:
        return subprocess.run([*program, *words], check=True, capture_output=True, text=True).stdout

    node = garage("node", "id", "--quiet").partition("@")[0]
    garage("layout", "assign", "--zone", "here", "--capacity", "10G", node)
    garage("layout", "apply", "--version", "1")
    garage("key", "import", "--yes", *GARAGE_KEYS)
    garage("key", "allow", "--create-bucket", GARAGE_KEYS[0])


def _moto(state: Path, ports: list[int]) -> tuple[list[str], str]:
    return [sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{ports[0]}"], "Running on"


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Bound but not listening: the server may bind it too, and nobody else is handed it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _remove_sockets(ports: list[int]) -> None:
    """SeaweedFS keeps these in /tmp whatever it is told."""
    for port in ports:
        for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            with suppress(OSError):
                path.unlink()


@contextmanager
def _tethered(command: list[str], state: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (
        (state / "log").open("wb") as log,
        subprocess.Popen(
            ["sh", "-c", _TETHER, state, *command],
            cwd=state,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def _await_banner(process: subprocess.Popen[bytes], log: Path, banner: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while banner not in (said := log.read_text(errors="replace")):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the S3 server did not start:\n{said[-3000:]}")
        time.sleep(0.05)


def _make_bucket(server: Server) -> None:
    """SeaweedFS stalls its second write for 13 s, to warm up. No timed test should meet that."""
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            with suppress(server.client.exceptions.BucketAlreadyOwnedByYou):
                server.client.create_bucket(Bucket=server.bucket)
            for _ in range(2):
                server.client.put_object(Bucket=server.bucket, Key="ready", Body=b"x")
            server.client.delete_object(Bucket=server.bucket, Key="ready")
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def pytest_configure() -> None:
    isolate()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    from gds_store import Unsupported

    reason = "Garage ignores If-None-Match on a write"
    for item in items:
        on_s3 = "s3-" in item.name or "s3" in getattr(item, "fixturenames", ())
        if on_s3 and item.get_closest_marker("conditional_writes") and available() == "Garage":
            item.add_marker(pytest.mark.xfail(reason=reason, raises=Unsupported, strict=True))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line(f"S3 server: {available() or 'none is installed'}")


@pytest.fixture(scope="session")
def s3_server() -> Iterator[Server]:
    if available() is None:
        importlib.import_module("tests.support").lacking("boto3, and SeaweedFS or moto[server]")
    shared = os.environ.get(_SHARED)
    with nullcontext(Server(*json.loads(shared))) if shared else serve() as server:
        yield server


@pytest.fixture
def s3(s3_server: Server) -> Iterator[Prefix]:
    prefix = Prefix(s3_server)
    yield prefix
    prefix.clear()


if __name__ == "__main__":
    with serve() as server:
        variables = os.environ | {_SHARED: json.dumps(astuple(server))}
        sys.exit(subprocess.run(sys.argv[1:], env=variables).returncode)
