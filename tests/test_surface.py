"""Programs written against a release keep working, so its names and signatures are pinned."""

import importlib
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


def test_the_reference_is_current(surface):
    assert surface.REFERENCE.read_text() == surface.reference(), "run python -m tests.surface"
