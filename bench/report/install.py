"""Installs the gathered wheels and this checkout into a scratch folder, without a network.

    python -m bench.report.install WHEELS SITE

SITE must be on PYTHONPATH. Nothing is done if it is current.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
# What the build and every stage import. What only some tests need makes those skip.
NEEDED = (
    *("nanobind", "scikit_build_core", "packaging", "pathspec", "botocore", "braceexpand"),
    *("cloudpickle", "fsspec", "ml_dtypes", "numpy", "opendal", "pycurl", "rich", "typer"),
    *("xxhash", "cupy", "kvikio", "safetensors", "hypothesis", "pytest", "pytest_timeout", "xdist"),
)
# The checkout would shadow a plain install, so it is an editable one. Its finder comes from a .pth
# file, and Python reads none on PYTHONPATH. The simulator's hook must stay ahead of that finder.
_SITECUSTOMIZE = """\
import site, sys
site.addsitedir({site!r})
sys.meta_path.sort(key=lambda finder: not finder.__module__.startswith("simgpu"))
"""


def _fingerprint(wheels: list[Path], site: Path) -> str:
    names = [sys.executable, sys.version, REPOSITORY, site, *(wheel.name for wheel in wheels)]
    digest = hashlib.sha256(repr(names).encode())
    for source in [REPOSITORY / "pyproject.toml", *sorted(REPOSITORY.glob("native/*"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _pip(site: Path, *arguments: str | Path, failure: str) -> None:
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--no-compile", *offline]
    # pip adds nothing to a folder that the target has, such as bin/, unless it may replace it.
    if subprocess.run([*command, "--upgrade", "--target", site, *arguments]).returncode:
        sys.exit(failure)


def install(folder: Path, site: Path) -> None:
    wheels = sorted(folder.glob("*.whl"))
    stamp, fingerprint = site / "fingerprint", _fingerprint(wheels, site)
    if stamp.exists() and stamp.read_text() == fingerprint:
        return print(f"{site} is current.")
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    version = "{}.{}".format(*sys.version_info)
    gather = f"Where there is a network, run `make gpu-wheels GPU_PYTHON={version}`"
    if wheels:
        _pip(site, *wheels, failure=f"The wheels in {folder} do not install. {gather}.")
    importlib.invalidate_caches()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(
            f"Neither {sys.executable} nor {folder} has {', '.join(missing)}. {gather}, "
            "add any wheel that is still missing, and bring that folder."
        )
    _pip(site, "--editable", REPOSITORY, failure="The core does not build.")
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(site=str(site)))
    stamp.write_text(fingerprint)
    return None


if __name__ == "__main__":
    install(*map(Path, sys.argv[1:]))
