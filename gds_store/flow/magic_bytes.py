"""The magic bytes with which a file of each suffix begins."""

from __future__ import annotations

import posixpath
import re

from gds_store.errors import FormatError

HEAD_BYTES = 512

_ZIP, _HDF5 = rb"PK(\x03\x04|\x05\x06)", rb"\x89HDF"
# UTF-16, or none of the control characters that neither separate fields nor lay out text.
_TEXT = rb"\xff\xfe|\xfe\xff|[^\0\x04-\x06\x0e-\x19]*\Z"
_HEADS = {
    ".npy": rb"\x93NUMPY",
    ".safetensors": rb".{4}\0{4}\s*\{",
    **dict.fromkeys((".npz", ".zip", ".xlsx"), _ZIP),
    ".keras": _ZIP + b"|" + _HDF5,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pkl", ".pickle"), _ZIP + rb"|\x80[\x02-\x05]"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".nc", ".nc4"), _HDF5 + rb"|CDF[\x01\x02\x05]"),
    **dict.fromkeys((".parquet", ".pq"), rb"PAR[1E]"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), rb"ARROW1|FEA1|\xff{4}"),
    **dict.fromkeys((".csv", ".tsv", ".json", ".jsonl", ".txt"), _TEXT),
    **dict.fromkeys((".gz", ".tgz"), rb"\x1f\x8b"),
    **dict.fromkeys((".jpg", ".jpeg"), rb"\xff\xd8"),
    **dict.fromkeys((".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]"),
    ".tar": rb".{257}ustar|\0{512}",
    ".zst": rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18",
    ".bz2": rb"BZh",
    ".xz": rb"\xfd7zXZ",
    ".lz4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|.\x2a\x4d\x18",
    ".orc": rb"ORC",
    ".avro": rb"Obj\x01",
    ".fits": rb"SIMPLE  =",
    ".nii": rb".{344}n\+1|.{4}n\+2",
    ".bmp": rb"BM",
    ".gif": rb"GIF8",
    ".webp": rb"RIFF",
    ".mp4": rb".{4}(ftyp|styp|moov|moof|mdat|free)",
    ".flac": rb"fLaC|ID3",
    ".png": rb"\x89PNG",
    ".wav": rb"RIFF|RF64",
    ".gguf": rb"GGUF",
    ".zarr": rb"(?!)",  # It is a folder.
}


def names_format(path: str) -> bool:
    return _suffix(path) in _HEADS


def check_head(path: str, head: bytes) -> None:
    """Raise unless a file of this name may begin with these `HEAD_BYTES`, or all that it has."""
    if not re.match(_HEADS[_suffix(path)], head, re.DOTALL):
        raise FormatError(
            f"a flow writes its items' bare bytes, and these are no {_suffix(path)} file",
            fix="Name it .bin, or collect the items and give them to gs.save.",
            operation="write",
            path=path,
        )


def _suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()
