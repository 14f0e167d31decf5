"""A stand-in for `import opendal`, which adds arrays and GPU memory.

The schemes "gds" and "fs" run on the store's own engine, and all others on the real package.
"""

from opendal import __version__ as __version__

from . import capability, config, exceptions, file, layers, operator, services, types
from . import options as options
from .operator import AsyncOperator, Operator

__all__ = [
    "AsyncOperator",
    "Operator",
    "capability",
    "config",
    "exceptions",
    "file",
    "layers",
    "operator",
    "services",
    "types",
]
