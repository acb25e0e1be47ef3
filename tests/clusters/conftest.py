import os
from unittest.mock import patch

import pytest

from tests.clusters.jobs import without_launcher
from tests.core.test_silent_host import hosts

__all__ = ["hosts"]


@pytest.fixture
def environment():
    """This process's variables, with no launcher's among them. Changes are undone."""
    with patch.dict(os.environ, without_launcher(), clear=True):
        yield os.environ
