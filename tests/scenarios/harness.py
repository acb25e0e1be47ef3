"""Turns a function into a test whose body runs on real ranks."""

import importlib
import inspect

import pytest

from tests.ranks import run_on_ranks
from tests.reference import SETUPS


def on_ranks(*sizes):
    """Runs the body on each number of ranks. Other parameters of the test are passed to it."""

    def decorate(body):
        def test(size, **arguments):
            run_on_ranks(size, _run_body, body.__module__, body.__name__, arguments)

        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(body).parameters.values()])
        test.body = body
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def everywhere(body):
    """Runs `body(setup, ...)` on 2 and 3 ranks, through every way that weights and gradients travel."""
    return pytest.mark.parametrize("setup", SETUPS)(on_ranks(2, 3)(body))


def _run_body(module, name, arguments):
    getattr(importlib.import_module(module), name).body(**arguments)
