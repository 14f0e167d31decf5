"""The examples, and the Python snippets of the README and the docs, all run."""

import re

import pytest

from tests.support import MIB, REPOSITORY, noise, python

RUN = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
LAST_WORDS = {
    "asyncio_shards.py": "shards/3: 1,048,576 bytes",
    "random_rows.py": "step 2: (512, 256)",
    "round_trip.py": "The copy is identical.",
}
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("example", sorted(REPOSITORY.glob("examples/*.py")), ids=lambda p: p.name)
def test_example(example, tmp_path):
    (tmp_path / "file").write_bytes(noise(5 * MIB))
    assert (
        python(RUN, example, tmp_path / "file")
        .splitlines()[-1]
        .startswith(LAST_WORDS[example.name])
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda p: p.name
)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    program = "\n".join(
        ["import os, sys; os.chdir(sys.argv[1])", *SNIPPET.findall(page.read_text())]
    )
    assert python(f"{program}\nprint('the end')", tmp_path).endswith("the end")
