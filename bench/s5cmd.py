"""s5cmd, the fastest command line for S3, against the modelled bucket."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from bench.bucket import Bucket

# By default it moves 5 parts of 50 MiB at a time. A connection is slow, so it does best with all
# parts in flight. S3 takes none below 5 MiB, and smaller ones do not speed up a download.
WORKERS, PARTS_AT_ONCE, PART_MIB = 256, 256, 5


def installed() -> bool:
    if not (found := shutil.which("s5cmd")):
        print("s5cmd is absent; conda-forge has it")
    return bool(found)


def run(bucket: Bucket, verb: str, *arguments: str | Path) -> None:
    """`cp` or `sync`, at its best settings. A folder in the bucket is written "URL/*"."""
    command = ["s5cmd", "--endpoint-url", bucket.endpoint, "--log", "error"]
    command += ["--numworkers", str(WORKERS), verb]
    command += ["--concurrency", str(PARTS_AT_ONCE), "--part-size", str(PART_MIB)]
    environment = {"PATH": os.environ["PATH"], **bucket.environment}
    subprocess.run([*command, *arguments], env=environment, check=True)


def download(bucket: Bucket, prefix: str, folder: Path) -> None:
    """Copy all that lies under a prefix of the bucket into a local folder."""
    run(bucket, "cp", f"{bucket.url}/{prefix}/*", f"{folder}/")


def upload(bucket: Bucket, folder: Path, prefix: str) -> None:
    run(bucket, "cp", f"{folder}/", f"{bucket.url}/{prefix}/")
