"""Tells a file's format from its first bytes, or else what it is instead."""

from __future__ import annotations

import codecs
import re
from typing import Literal, TypeAlias

from gds_store.errors import FormatError
from gds_store.formats.safetensors import LENGTH_BYTES, MAX_HEADER_BYTES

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
    rb"CDF[\x01\x02\x05]": ("it is classic NetCDF", "Convert it with `nccopy -k nc4`."),
    rb"PAR1|ARROW1": ("it is a table", "Use read_table."),
    rb"GGUF": ("it is a GGUF file", "Use the model's safetensors."),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": ("it is compressed as a whole", "Decompress it first."),
}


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
