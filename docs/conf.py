"""Sphinx's settings. `make docs` builds the site."""

from typing import Any

import gds_store

project, release = "gds_store", gds_store.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"gds_store {release}", False
myst_heading_anchors = 3
default_role = "literal"  # Docstrings mark code as Markdown does.
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
maximum_signature_line_length = 90
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def _is_field(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> Any:
    """A field is left to its class's list of attributes."""
    is_field = what == "class" and not (callable(member) or isinstance(member, property))
    return True if is_field else None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _is_field)
