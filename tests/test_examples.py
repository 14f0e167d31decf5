"""The examples, and the Python snippets of the README and the docs, all run."""

import re

import pytest

from tests.support import MIB, REPOSITORY, example, noise, optional, python

LAST_WORDS = {
    "asyncio_shards.py": "shards/3: 1,048,576 bytes",
    "hdf5_cube.py": "The mean count is 49.",
    "table_query.py": "Oslo's revenue is",
    "tar_training.py": "Each of 200 samples came once",
    "random_rows.py": "step 2: (512, 256)",
    "tpch.py": "Without small discounts",
    "xarray_climate.py": "February's mean is 292.25 K",
    "round_trip.py": "The copy is identical.",
}
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS = {"pool.md": "distributed", "xarray.md": "xarray", "zarr.md": "zarr"}
NEEDS |= dict.fromkeys(["checkpoints.md", "tensors.md", "training.md", "tutorial.md"], "torch")
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("name", LAST_WORDS)
def test_example(name, tmp_path):
    (tmp_path / "file").write_bytes(noise(5 * MIB))
    assert example(name, tmp_path / "file").splitlines()[-1].startswith(LAST_WORDS[name])


def test_every_example_is_run_by_some_test():
    tests = "".join(path.read_text() for path in REPOSITORY.glob("tests/**/test_*.py"))
    assert [p.name for p in REPOSITORY.glob("examples/*.py") if f'"{p.name}"' not in tests] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda p: p.name
)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    if page.name in NEEDS:
        optional(NEEDS[page.name])
    program = "\n".join(
        ["import os, sys; os.chdir(sys.argv[1])", *SNIPPET.findall(page.read_text())]
    )
    assert python(f"{program}\nprint('the end')", tmp_path).endswith("the end")
