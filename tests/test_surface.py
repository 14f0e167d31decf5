"""Programs written against a release keep working, so its names and signatures are pinned."""

import importlib
import re
from pathlib import Path

import pytest

from tests import support

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


@pytest.fixture
def surface():
    support.optional("torch"), support.optional("zarr")
    return importlib.import_module("tests.surface")


def test_nothing_public_is_gone_or_changed(surface):
    """Change a line of surface.txt only so that every call that it allowed still works."""
    assert sorted(set(PINNED) - set(surface.lines())) == []


def test_nothing_becomes_public_unnoticed(surface):
    """Add a line to surface.txt only for what is to be kept for ever."""
    assert sorted(set(surface.lines()) - set(PINNED)) == []


def test_the_reference_has_every_module_and_result(surface):
    page = (support.REPOSITORY / "docs/reference.md").read_text()
    names = [name.rpartition(".")[2] for name in surface.MODULES[1:]]
    names += [name for name, _ in surface.exports("gds_store")]
    names += [name for some in surface.RESULTS.values() for name in some]
    assert [name for name in names if not re.search(rf"{name}(\(\))?\n", page)] == []
