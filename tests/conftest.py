import signal

import pytest
import torch
from hypothesis import settings

from tests.ranks import close_shared_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

torch.set_num_threads(1)  # Test workers and their ranks share the cores.
# A shell ignores Ctrl-C in the jobs that it starts in the background, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_sessionfinish():
    close_shared_ranks()
