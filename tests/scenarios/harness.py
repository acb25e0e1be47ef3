"""Turns a function into a test whose body runs on real ranks."""

import importlib
import inspect

import pytest

from tests.ranks import run_on_ranks, run_on_strict_ranks

# The numbers of ranks for each way that weights and gradients travel. Two ranks on CUDA share one GPU.
SIZES = {
    "shared-memory": (2, 3),
    "process-group": (2, 3),
    "simulated": (2, 3),
    "simulated-no-link": (2, 3),
    "strict": (1, 2),
    "cuda": (1, 2),
}


def run_in_setup(setup, size, function, *arguments, **keywords):
    """The strict simulated device cannot be taken out of a process again, so it has ranks of its own."""
    run = run_on_strict_ranks if setup == "strict" else run_on_ranks
    return run(size, function, *arguments, **keywords)


def on_ranks(*sizes):
    """Runs the body on each number of ranks. Other parameters of the test are passed to it."""
    return lambda body: pytest.mark.parametrize("size", sizes)(_as_test(body))


def in_setups(sizes_by_setup):
    """Runs `body(setup, ...)` in each setup, on each of its numbers of ranks."""
    places = [
        pytest.param(setup, size, marks=[pytest.mark.gpu] * (setup == "cuda"))
        for setup, sizes in sizes_by_setup.items()
        for size in sizes
    ]
    return lambda body: pytest.mark.parametrize(("setup", "size"), places)(_as_test(body))


everywhere = in_setups(SIZES)
on_several_ranks = in_setups({setup: [size for size in sizes if size > 1] for setup, sizes in SIZES.items()})


def _as_test(body):
    def test(size, **arguments):
        run_in_setup(arguments.get("setup"), size, _run_body, body.__module__, body.__name__, arguments)

    size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([size, *inspect.signature(body).parameters.values()])
    test.body = body
    return test


def _run_body(module, name, arguments):
    getattr(importlib.import_module(module), name).body(**arguments)
