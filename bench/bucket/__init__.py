"""A modelled S3 bucket on loopback, which makes each request wait and gives a connection little.

Whatever is measured against it is modelled, and must be published as such.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.bucket.model import Exchange, Model, most_in_flight, round_trips

__all__ = ["Bucket", "Exchange", "Model", "most_in_flight", "round_trips", "serve"]


class Bucket:
    """A running server.

    Attributes:
        options: For `gs.Store(bucket.url, options=...)`.
        environment: Variables that lead AWS's own clients, and a bare URL, to it alone.
    """

    name = "modelled"
    url = f"s3://{name}"

    def __init__(self, process: subprocess.Popen[str], model: Model) -> None:
        assert process.stdin
        assert process.stdout
        self._commands, self._answers = process.stdin, process.stdout
        self.model = model
        self.endpoint = f"http://127.0.0.1:{int(self._answers.readline())}"
        self.options = {
            "endpoint": self.endpoint,
            "region": "us-east-1",
            "access_key_id": "key",
            "secret_access_key": "secret",
        }
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def take_log(self) -> list[Exchange]:
        """The requests that have come since the last call."""
        return [Exchange(*row) for row in self._ask("log")]

    def audit(self, key: str) -> tuple[int, bool]:
        """An uploaded object's CRC-32, and whether all its bytes came under true checksums."""
        found = self._ask("audit", key)
        return found["crc32"], found["checksummed"]

    def clear(self) -> None:
        """Delete every object."""
        self._ask("clear")

    def set_model(self, model: Model) -> None:
        """For the connections that are made from now on."""
        self.model = model
        self._ask("model", json.dumps(model))

    def _ask(self, *command: str) -> Any:
        print(json.dumps(command), file=self._commands, flush=True)
        return json.loads(self._answers.readline())


@contextmanager
def serve(folder: Path, model: Model) -> Iterator[Bucket]:
    """A bucket that begins with the files that are now under `folder`."""
    command = [sys.executable, "-m", "bench.bucket.server", str(folder.absolute())]
    with subprocess.Popen(
        [*command, json.dumps(model)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield Bucket(process, model)
        finally:
            process.kill()
