"""The manual's examples run as they stand, its links lead somewhere, and it names everything public."""

import re
from contextlib import chdir
from pathlib import Path

import pytest

import shardoffload
from tests.ranks import run_on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A block that starts with an import is a whole program. The others are fragments of one.
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n((?:import|from) .*?)```", page.read_text(), re.DOTALL))
]


def run_example(code, folder):
    with chdir(folder):
        exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    run_on_ranks(2, run_example, code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in shardoffload.__all__ if f"`{name}" not in page] == []
