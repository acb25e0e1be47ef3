"""Keeps the default run short: a scenario meets every setup on 2 and 3 ranks, but its variants take turns."""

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
        for number, item in enumerate(its_variants):
            if (number + size + setup) % min(len(its_variants), len(SETUPS)):
                item.add_marker(pytest.mark.slow)
