"""The examples in docs/loops.md run as they stand."""

import re
from pathlib import Path

import pytest

from tests.scenarios.harness import on_ranks

PAGE = (Path(__file__).parents[2] / "docs" / "loops.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("number", range(PAGE.count("```python")))
@on_ranks(2)
def test_example(number):
    exec(EXAMPLES[number], {})
