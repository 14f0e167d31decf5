"""Gathers the wheels that `make gpu-report` needs on a machine without a network."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# With the checkout, it stays within the 64 MiB that some machines let one carry.
LIMIT_BYTES = 56 << 20
_LARGE_BYTES = 2 << 20
# pip takes no older tag than those that it is given. 2.28 is the glibc that PyTorch's wheels need.
_TAGS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
# botocore describes every service of AWS, in 17 MB. S3 needs its own, and those that give keys.
# nvCOMP comes with a program of 7 MB.
_UNUSED = re.compile(
    r"botocore/data/(?!(?:s3|signin|sso|sso-oidc|sts)/)[^/,]+/|nvidia/libnvcomp/bin/"
)


def requirements(cuda: str) -> list[str]:
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    return [line.format(cuda=cuda) for line in lines if line and not line.startswith("#")]


def _shrink(wheel: Path) -> None:
    """pip reads LZMA too, which spares a quarter of a library."""
    with zipfile.ZipFile(wheel) as old:
        kept = {name: old.read(name) for name in old.namelist() if not _UNUSED.match(name)}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_LZMA) as new:
        for name, data in kept.items():
            if name.endswith(".dist-info/RECORD"):
                lines = data.decode().splitlines(keepends=True)
                data = "".join(line for line in lines if not _UNUSED.match(line)).encode()
            new.writestr(name, data)


def gather(folder: Path, wanted: list[str], python: str, machine: str, limit_bytes: int) -> int:
    """Replace the folder's wheels, unless the new ones are too large. Gives their bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch]
        options = ["--no-deps", "--only-binary=:all:", "--python-version", python]
        platforms = [f"--platform={tag}_{machine}" for tag in _TAGS]
        if subprocess.run([*download, *options, *platforms, *wanted]).returncode:
            sys.exit(f"pip could not fetch the wheels for Python {python} on {machine}.")
        wheels = list(Path(scratch).iterdir())
        for wheel in wheels:
            if wheel.name.startswith("botocore-") or wheel.stat().st_size > _LARGE_BYTES:
                _shrink(wheel)
        if (nbytes := sum(wheel.stat().st_size for wheel in wheels)) > limit_bytes:
            sys.exit(f"The wheels make {nbytes:,} bytes, and the limit is {limit_bytes:,}.")
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    return nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    parser.add_argument("--cuda", required=True, choices=["12", "13"])
    parser.add_argument("--machine", required=True, help="what `uname -m` says there")
    options = parser.parse_args()
    wanted = requirements(options.cuda)
    nbytes = gather(options.folder, wanted, options.python, options.machine, LIMIT_BYTES)
    print(f"{options.folder} has {nbytes / 2**20:.1f} MiB of wheels for Python {options.python}.")


if __name__ == "__main__":
    main()
