"""Streams and events, with the interface of torch.cuda's."""

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from shardoffload.testing.sim import order, pinned, private, timing

_ids = itertools.count()
_clocks: "weakref.WeakValueDictionary[int, order.Clock]" = weakref.WeakValueDictionary()  # By stream id.
_this_thread = threading.local()


class Event:
    """A point in a stream's work. Until it is recorded, waiting for it does nothing."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self.point: order.Point = {}
        self._is_timed = enable_timing
        self._timer = timing.NO_CLOCK
        self._marker: Any = None  # The same point, as `_timer` knows it.

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        with order.lock:
            self.point = stream.clock.now()
            self._timer = timing.timer()
            self._marker = self._timer.record(stream.stream_id, self._is_timed)

    def wait(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        with order.lock:
            stream.clock.wait_for(self.point)
            self._timer.wait(stream.stream_id, self._marker)

    def synchronize(self) -> None:
        point = self.point  # Another thread may record the event again during the wait.
        self._timer.synchronize(self._marker)
        with order.lock:
            pinned.synchronize(point)
            order.raise_deferred()

    def elapsed_time(self, end: "Event") -> float:
        """Milliseconds. Without a clock, nothing takes any."""
        return 1000 * (end._timer.time_of(end._marker) - self._timer.time_of(self._marker))

    def query(self) -> bool:
        """Without a clock, the work is done as soon as the host asks, so that a loop that polls ends."""
        if not self._timer.query(self._marker):
            return False
        self.synchronize()
        return True


class Stream(torch.Stream):
    """A queue of operations that is ordered against other streams only where it waits for them."""

    clock: order.Clock

    def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
        default_stream()  # It takes id 0.
        return cls._create()

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        """There is one device, and priority cannot change which programs are right."""

    @classmethod
    def _create(cls) -> "Stream":
        number = next(_ids)
        base: Any = torch.Stream
        stream = base.__new__(cls, stream_id=number, device_index=0, device_type=int(private.DEVICE_TYPE))
        stream.clock = order.Clock(f"stream {number}" if number else "the default stream")
        _clocks[number] = stream.clock
        return stream

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def __enter__(self) -> "Stream":
        vars(_this_thread).setdefault("outer", []).append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(_this_thread.outer.pop())


@cache
def default_stream() -> Stream:
    return Stream._create()


def current_stream(device: Any = None) -> Stream:
    """Each thread has its own, and starts on the default stream."""
    try:
        return _this_thread.stream
    except AttributeError:
        set_stream(default_stream())
        return _this_thread.stream


def set_stream(stream: Stream) -> None:
    _this_thread.stream = stream


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    with stream or current_stream():
        yield


def synchronize(device: Any = None) -> None:
    """The host waits for all streams."""
    with order.lock:
        end = order.Clock.end_of_all()
    timing.timer().synchronize_streams()
    with order.lock:
        pinned.synchronize(end)
        order.raise_deferred()


def time_kernel(name: str, arguments: Sequence[Any], outputs: Any) -> None:
    """Tells the device's clock, if it has one, of a kernel on the current stream."""
    timer = timing.timer()
    if timer is not timing.NO_CLOCK:
        timer.launch(current_stream().stream_id, timing.KernelCall.of(name, arguments, outputs))


def clock_of(stream: torch.Stream) -> order.Clock:
    """Operators are given a plain torch.Stream, which has only the id of ours."""
    return _clocks[stream.stream_id]
