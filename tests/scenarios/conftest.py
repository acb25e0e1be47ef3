"""Keeps the default run short. It takes each scenario through every setup and both numbers of ranks.

The other combinations of those with each other, and with the scenario's variants, are marked slow.
"""

from collections import defaultdict

import pytest

from tests.reference import SETUPS


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    variants = defaultdict(list)
    for item in items:
        if hasattr(getattr(item, "function", None), "body") and "setup" in (place := item.callspec.params):
            variants[item.function, place["size"], list(SETUPS).index(place["setup"])].append(item)
    for (_, size, setup), its_variants in variants.items():
        period = 2 if len(its_variants) == 1 or setup == list(SETUPS).index("strict") else 4
        for number, item in enumerate(its_variants):
            if (number + setup + size * period // 2) % period:
                item.add_marker(pytest.mark.slow)
