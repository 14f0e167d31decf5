"""Optional libraries, and their oldest releases that work."""

from __future__ import annotations

import importlib
import re
from typing import Any

# As in pyproject.toml. tests/oldest runs on these, and tests/vllm on vLLM's.
OLDEST = {
    "deflate": "0.9",
    "diffusers": "0.36",
    "h5netcdf": "1.9",
    "h5py": "3.11",
    "jax": "0.6",
    "netCDF4": "1.7.4",
    "numcodecs": "0.16.6",
    "peft": "0.18",
    "pyarrow": "18",
    "torch": "2.8",
    "transformers": "5.0",
    "vllm": "0.36",
    "xarray": "2026.4",
    "zarr": "3.1.6",
}


def need(module: str, purpose: str, extra: str) -> Any:
    """The module, or an error that says how to get it, or that it is too old."""
    name = module.partition(".")[0]
    try:
        check_release(importlib.import_module(name), purpose)
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'{purpose} needs {name}: pip install "gds-store[{extra}]"'
        raise ModuleNotFoundError(message, name=name) from error


def check_release(library: Any, purpose: str) -> None:
    """Raises `ImportError` if an imported library is older than its bound."""
    name, version = library.__name__, str(getattr(library, "__version__", ""))
    # A build from a clone without tags calls itself 0.1.dev, whatever its age.
    if name not in OLDEST or version.startswith("0.1.dev"):
        return
    if () < _release(version) < _release(OLDEST[name]):
        message = f"{purpose} needs {name} {OLDEST[name]} or later, and this is {name} {version}"
        raise ImportError(f"{message}. Upgrade it.", name=name)


def _release(version: str) -> tuple[int, ...]:
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()
