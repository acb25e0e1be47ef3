"""Makes a pass fail at a chosen point."""

from itertools import count
from unittest.mock import patch

import torch


class Failure(Exception):
    """What a test raises inside a pass."""


def fail(*_):
    raise Failure


def fail_in(phase, layer):
    """Returns the hook's handle."""

    def fail_in_backward(_module, _inputs, output):
        output.register_hook(fail)

    return layer.register_forward_hook(fail if phase == "forward" else fail_in_backward)


def refusing_allocation(device, number):
    """A context in which the device runs out of memory once, at this allocation."""
    reserve = device.reserve
    numbers = count()

    def reserve_or_refuse(nbytes):
        if next(numbers) == number:
            raise torch.OutOfMemoryError
        reserve(nbytes)

    return patch.object(device, "reserve", reserve_or_refuse)
