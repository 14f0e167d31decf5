"""Text for people, in which a file's name is only ever text."""

from __future__ import annotations

import sys


def printable(text: str) -> str:
    """The text with control characters, and bytes that are not UTF-8, as backslash escapes."""
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    undecoded = "\udc80" <= character <= "\udcff"
    return f"\\x{ord(character) & 0xFF:02x}" if undecoded else ascii(character)[1:-1]


def complain(message: object) -> None:
    """Print an error as one line on stderr."""
    print(f"gds-store: {printable(str(message))}", file=sys.stderr)
