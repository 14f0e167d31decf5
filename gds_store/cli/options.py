"""A remote service's own settings, given as `-o KEY=VALUE`."""

from __future__ import annotations

import re
from typing import Annotated, Any, TypeAlias

import typer


def option(*flags: str, help: str) -> Any:
    """A flag that takes KEY=VALUE, and may be repeated."""
    return typer.Option(*flags, parser=_checked, metavar="KEY=VALUE", help=help)


def merged(*groups: list[str] | None) -> dict[str, str]:
    """The settings by name. Of two for one key, the later counts."""
    return dict(pair.split("=", 1) for group in groups for pair in group or ())


def _checked(text: str) -> str:
    if not re.match(r"[\w.-]+=", text):
        # The text is not shown, as it may be a secret.
        raise typer.BadParameter("it must have the form KEY=VALUE")
    return text


Options: TypeAlias = Annotated[
    list[str] | None, option("--option", "-o", help="A setting for the service of remote URLs.")
]
SourceOptions: TypeAlias = Annotated[
    list[str] | None, option("--source-option", help="Like -o, for the source alone.")
]
TargetOptions: TypeAlias = Annotated[
    list[str] | None, option("--target-option", help="Like -o, for the target alone.")
]
