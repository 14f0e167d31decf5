"""The detection of a file's format from its first bytes, or of what it is instead."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from typing import Literal, TypeAlias

from gds_store.errors import FormatError
from gds_store.formats.headers.safetensors import LENGTH_BYTES, MAX_HEADER_BYTES

Format: TypeAlias = Literal["safetensors", "npy", "zip"]

HEAD_BYTES = 1024
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_OBJECT = re.compile(rb'\s*(\{\s*("|\}|$)|$)').match
_IMPOSTORS = {
    rb"$": ("the file is empty", None),
    rb"version https://\S*git-lfs": (
        "it is a Git LFS pointer, not the file that it points to",
        "Fetch that with `git lfs pull`.",
    ),
    rb"(\xef\xbb\xbf)?\s*<[!?A-Za-z]": (
        "it is an HTML or XML page, such as a server sends for an error or a login",
        "Download the raw file.",
    ),
    rb"\x80[\x02-\x05]": ("it is a pickle, which is never loaded", "Convert it to safetensors."),
    HDF5_SIGNATURE: ("it is an HDF5 file", "Use open_array, with the name of a dataset."),
    rb"CDF[\x01\x02\x05]": ("it is classic NetCDF", "Use open_array, with the name of a variable."),
    rb"PAR1|ARROW1": ("it is a table", "Use read_table."),
    rb"GGUF": ("it is a GGUF file", "Use the model's safetensors."),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": ("it is compressed as a whole", "Decompress it first."),
}
# Each is long enough that raw items are most unlikely to begin so.
_SIGNATURES = {
    rb"CDF[\x01\x02\x05]": "classic NetCDF",
    rb"PAR1|ARROW1": "a table",
    rb"GGUF": "a GGUF file",
    rb"GRIB": "a GRIB file",
    rb"SIMPLE  =": "a FITS file",
    rb"MATLAB \d": "a file of MATLAB's",
    rb"\x89PNG|II[*+]\0|MM\0[*+]|\xff\xd8\xff[\xdb\xe0\xe1]|.{128}DICM": "an image",
    rb"RIFF.{4}WAVE|fLaC": "a sound file",
    rb".{257}ustar": "a tar archive",
    rb"\x80\x02\x8a\x0a\x6c\xfc|\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02-\x05]cnumpy": "a pickle",
    rb"\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|\xfd7zXZ|BZh\d1AY": "compressed",
    rb"version https://\S*git-lfs": "a Git LFS pointer",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|\?xml)": "an HTML or XML page",
}
_FORMATS = {"safetensors": "safetensors", "npy": "a .npy file", "zip": "a zip archive"}
# HDF5 may begin at any power of two. Looking further would cost a raw file a request for each.
_USER_BLOCK_BYTES = 64 << 10


def require_raw(read: Callable[[int, int], bytes], *, may_be_text: bool, fix: str) -> None:
    """Raises `FormatError` if a file is in a known format, and so is not raw items.

    `read` takes an offset and a count, and stops at the end of the file.
    """
    head = read(0, _USER_BLOCK_BYTES + len(HDF5_SIGNATURE))
    found = [what for pattern, what in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)]
    if kind := format_of(head):
        found = [_FORMATS[kind]]
    elif any(head.startswith(HDF5_SIGNATURE, start) for start in hdf5_starts(len(head))):
        found = ["an HDF5 file"]
    elif not (found or may_be_text) and b"\n" in head and re.fullmatch(rb"[\s -~]*", head):
        found = ["text"]
    if found:
        raise FormatError(f"it is {found[0]}, and not raw items", fix=fix)


def hdf5_starts(size: int) -> list[int]:
    """Where HDF5 data may begin in a file, as a block of the user's may precede it."""
    return [0, *(1 << power for power in range(9, size.bit_length()))]


def format_of(head: bytes) -> Format | None:
    """The format of a file that begins with these bytes, of which 16 are enough."""
    # First, because a header's length can look like any signature of up to four bytes.
    header_bytes = int.from_bytes(head[:LENGTH_BYTES], "little")
    header = head[LENGTH_BYTES:]
    if 2 <= header_bytes <= MAX_HEADER_BYTES and header and _OBJECT(header):
        return "safetensors"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    return "zip" if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) else None


def is_json(head: bytes) -> bool:
    return b"\0" not in head and head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def impostor(head: bytes) -> FormatError | None:
    """The error for a file that is known to be something else."""
    found = (words for pattern, words in _IMPOSTORS.items() if re.match(pattern, head))
    return next((FormatError(cause, fix=fix) for cause, fix in found), None)


def unknown_format(head: bytes) -> FormatError:
    """The error for a file that has none of the formats."""
    if error := impostor(head):
        return error
    if len(head) <= LENGTH_BYTES:
        return FormatError(f"the file is truncated: it has only {len(head)} bytes")
    claimed_bytes = int.from_bytes(head[:LENGTH_BYTES], "little")
    is_text = re.fullmatch(rb"[\s -~]*", head[:LENGTH_BYTES])
    if claimed_bytes > MAX_HEADER_BYTES and head[LENGTH_BYTES:].startswith(b"{") and not is_text:
        return FormatError(
            f"the header claims {claimed_bytes} bytes, past the limit of {MAX_HEADER_BYTES}"
        )
    return FormatError(
        f"it is not safetensors, .npy or .npz, nor PyTorch's: it begins with {head[:16]!r}",
        fix="If it is raw items, give open_array their dtype.",
    )
