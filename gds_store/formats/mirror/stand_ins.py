"""The files that take the place of weights in a local folder.

A library sees their names, and so chooses among them as it would among the real ones. No reader
can take values from one: each fails to parse, with words that say how to load the weights.
"""

from __future__ import annotations

import json
import re

from gds_store.formats.headers.safetensors import LENGTH_BYTES, MAX_HEADER_BYTES, METADATA_KEY
from gds_store.store.handle import Handle

# Subfolders hold data and results too, and the only large thing read there is a vocabulary.
MAX_COPIED_BYTES, _MAX_INNER_BYTES = 256 << 20, 4 << 20

_WORDS = (
    "gds_store left these weights in their store; load them by its from_pretrained, "
    "or call local_folder(url) in this process, or give vLLM --load-format gds_store"
)
_is_bulk = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|distcp|gguf|h5|keras|msgpack|onnx|onnx[._]data(_\d+)?|ot|nemo"
    r"|tflite|engine|flashpack|ggml|mlmodel|pb|pte|data-\d+-of-\d+"
    r"|parquet|arrow|tar|tar\.\w+|tgz|zip|png|jpe?g|gif|webp|mp4|pdf)$"
).search
_is_vocabulary = re.compile(r"(token|vocab|merges|tekken|config|\.index\.)[^/]*$|\.model$").search
# A pickle that asks for a module of that name. Its first byte is no text either.
UNREADABLE = b"\x80\x02c" + _WORDS.encode() + b"\n.\n."


def is_stood_in_for(name: str, size: int) -> bool:
    is_inner = "/" in name and not _is_vocabulary(name)
    return bool(_is_bulk(name)) or size > (_MAX_INNER_BYTES if is_inner else MAX_COPIED_BYTES)


def header_alone(file: Handle) -> bytes:
    """For safetensors: the true header, as vLLM reads names and dtypes there, and no data.

    The metadata is given twice. A JSON parser keeps the last. safetensors stops at the first,
    which is no object, and quotes it.
    """
    nbytes = int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    text = file.read(LENGTH_BYTES, nbytes).strip() if nbytes <= MAX_HEADER_BYTES else b""
    if not text.startswith(b"{"):
        return UNREADABLE
    first = f'{{"{METADATA_KEY}":{json.dumps(_WORDS)},"{METADATA_KEY}":{{}}'.encode()
    rest = text[1:].lstrip()
    header = first + (rest if rest.startswith(b"}") else b"," + rest)
    return len(header).to_bytes(LENGTH_BYTES, "little") + header
