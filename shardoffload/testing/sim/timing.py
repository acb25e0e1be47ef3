"""Where the device type reports its work and its waits, so that a clock can give them a duration.

A timer may let other threads run while one waits, so `order.lock` must not be held across a call that waits.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class KernelCall(NamedTuple):
    """One operator's call, after it has run."""

    name: str  # such as "aten::add_.Tensor"
    arguments: Sequence[Any]  # the positional ones
    outputs: Sequence[Tensor]  # what it returned or wrote in place, each once

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any], outputs: Any) -> "KernelCall":
        """`outputs` may be nested and repeat a tensor, as when an in-place operator returns what it wrote."""
        distinct = {id(tensor): tensor for tensor in tensors_in(outputs)}
        return cls(name, arguments, list(distinct.values()))


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, list | tuple):
        return [tensor for each in nested for tensor in tensors_in(each)]
    return [nested] if isinstance(nested, Tensor) else []


class Timer:
    """This base class is a device with no clock, on which nothing takes time. Streams are named by their ids."""

    def launch(self, stream: int, call: KernelCall) -> None:
        """Queues a kernel."""

    def transfer(self, stream: int, nbytes: int, downloads: bool) -> None:
        """Queues a copy over the link."""

    def stage(self, nbytes: int) -> None:
        """The calling thread waits while it copies between pageable memory and the driver's pinned buffer."""

    def record(self, stream: int, timed: bool) -> Any:
        """Returns a marker for the end of what is queued on the stream."""

    def time_of(self, marker: Any) -> float:
        """When a timed marker was reached."""
        return 0.0

    def wait(self, stream: int, marker: Any) -> None:
        """What is queued on the stream from now on starts after the marker."""

    def query(self, marker: Any) -> bool:
        """Whether the marker has been reached."""
        return True

    def synchronize(self, marker: Any) -> None:
        """The calling thread waits for the marker."""

    def synchronize_streams(self) -> None:
        """The calling thread waits for what is queued on all streams."""


NO_CLOCK = Timer()
_of_last_device = NO_CLOCK
_this_thread = threading.local()


def report_to(timer: Timer) -> None:
    global _of_last_device
    _of_last_device = timer


def bind_this_thread(timer: Timer) -> None:
    """Keeps a background thread on the clock that started it, even after another device is made."""
    _this_thread.timer = timer


def timer() -> Timer:
    return getattr(_this_thread, "timer", _of_last_device)
