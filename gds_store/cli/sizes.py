"""Counts of bytes as people write them."""

from __future__ import annotations

import re

import typer

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def parse_size(text: str | int) -> int:
    """The bytes in "4096", "4K" or "4 KiB". Units are powers of 1024."""
    match = re.fullmatch(r"(\d{1,20}) ?(?:([KMGT])(?:iB)?|B)?", str(text), re.I | re.A)
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 64K, 16MiB or 1G")
    return int(match[1]) << 10 * " KMGT".index((match[2] or " ").upper())


def format_size(nbytes: int) -> str:
    """The size in the largest unit that divides it."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes and nbytes % unit == 0:
            return f"{nbytes // unit} {name}"
    return f"{nbytes} B"
