"""Runs a test's body in processes that have the device type, which must never enter pytest's own."""

import functools
import importlib

import torch

from tests.ranks import run_on_strict_ranks


def on_strict_ranks(size):
    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_on_strict_ranks(size, _run_body, body.__module__, body.__name__, arguments)

        return test

    return decorate


def _run_body(module, name, arguments):
    function = getattr(importlib.import_module(module), name)
    function.__wrapped__(**arguments)


def assert_same_bits(on_device, on_host):
    assert on_device.device.type == "sim"
    torch.testing.assert_close(on_device.cpu(), on_host, rtol=0, atol=0)
