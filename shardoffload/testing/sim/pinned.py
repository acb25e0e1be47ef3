"""Pinned host memory, and the copies to and from it that are still in flight.

The host's own reads and writes are not operations of the device, so they cannot be checked when they happen. Instead,
a copy stays in flight until the host synchronizes on it. Until then a download's destination holds NaN, which an early
read sees. An early write is found at the end, when the bytes are not those that the copy left there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardoffload.memory.pages import anonymous_pages, tensor_over
from shardoffload.testing.sim import order

NAN_BYTE = 0xFF  # Bytes of this value are NaN in every floating-point dtype.


_at_work = False


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Marks code that changes copies in flight. The collector may interrupt it with a finalizer that unpins."""
    global _at_work
    _at_work = True
    try:
        yield
    finally:
        _at_work = False


@dataclass
class _Copy:
    """One copy in flight, between the device and the bytes `start:stop` of a pinned range."""

    clock: order.Clock
    tick: int
    start: int
    stop: int
    payload: np.ndarray | None  # What a download will deliver. An upload has none.
    digest: int = 0  # Of the host's bytes, as the simulation last left them.


class PinnedRange:
    """Owns the history of one range of pinned memory, and its copies in flight in the order of their issue."""

    def __init__(self, pages: Tensor) -> None:
        self.address = pages.data_ptr()
        self.end = self.address + pages.nbytes
        self.history = order.History(f"{pages.nbytes} bytes of pinned memory")
        self._bytes = pages.view(torch.uint8).numpy()
        self.in_flight: list[_Copy] = []

    @_undisturbed()
    def upload(self, clock: order.Clock, start: int, stop: int) -> np.ndarray:
        """Starts an upload, and returns the bytes that it reads. They include those of downloads in flight."""
        values = self._bytes[start:stop]
        downloads = [each for each in self._overlapping(start, stop) if each.payload is not None]
        if downloads:
            values = values.copy()
        for download in downloads:
            assert download.payload is not None
            first = max(start, download.start)
            last = min(stop, download.stop)
            values[first - start : last - start] = download.payload[first - download.start : last - download.start]
        self._add(_Copy(clock, clock.issued, start, stop, None))
        return values

    @_undisturbed()
    def download(self, clock: order.Clock, start: int, payload: np.ndarray) -> None:
        stop = start + len(payload)
        with self._rewriting(start, stop):
            self._bytes[start:stop] = NAN_BYTE
        self._add(_Copy(clock, clock.issued, start, stop, payload))

    @_undisturbed()
    def finish_completed(self) -> None:
        """Ends the copies that the host has synchronized on, and delivers the downloads among them."""
        for copy in [each for each in self.in_flight if each.tick <= each.clock.completed]:
            self.in_flight = [each for each in self.in_flight if each is not copy]
            self._verify(copy)
            if copy.payload is None:
                continue
            with self._rewriting(copy.start, copy.stop) as later_copies:
                self._bytes[copy.start : copy.stop] = copy.payload
                for later in later_copies:
                    if later.payload is not None:
                        self._bytes[later.start : later.stop] = NAN_BYTE

    def _add(self, copy: _Copy) -> None:
        """A repeated copy replaces the earlier one, so that a host that never synchronizes piles nothing up."""
        kept = []
        for earlier in self.in_flight:
            same_bytes = (earlier.start, earlier.stop) == (copy.start, copy.stop)
            same_direction = (earlier.payload is None) == (copy.payload is None)
            if same_bytes and same_direction and earlier.clock is copy.clock:
                self._verify(earlier)
            else:
                kept.append(earlier)
        copy.digest = self._digest(copy)
        self.in_flight = [*kept, copy]
        _busy[self] = None

    @contextmanager
    def _rewriting(self, start: int, stop: int) -> Iterator[list[_Copy]]:
        """Lets the simulation write bytes that copies in flight are watching, without hiding a write by the host."""
        watching = self._overlapping(start, stop)
        for copy in watching:
            self._verify(copy)
        yield watching
        for copy in watching:
            copy.digest = self._digest(copy)

    def _overlapping(self, start: int, stop: int) -> list[_Copy]:
        return [each for each in self.in_flight if each.start < stop and start < each.stop]

    def _digest(self, copy: _Copy) -> int:
        return xxhash.xxh3_64_intdigest(self._bytes[copy.start : copy.stop].data)

    def _verify(self, copy: _Copy) -> None:
        if self._digest(copy) != copy.digest:
            role = "the source of an upload" if copy.payload is None else "the destination of a download"
            order.defer(
                f"In {self.history.description}, the host wrote to bytes {copy.start}:{copy.stop} while they were "
                f"{role} on {copy.clock.name}. The host must first synchronize on the copy."
            )


_ranges: dict[int, PinnedRange] = {}  # By address.
_busy: dict[PinnedRange, None] = {}  # Those with copies in flight, as an ordered set.


def find(tensor: Tensor) -> PinnedRange | None:
    """The pinned range that a CPU tensor starts in."""
    address = tensor.data_ptr()
    for each in list(_ranges.values()):
        if each.address <= address < each.end:
            return each
    return None


def synchronize(point: order.Point) -> None:
    """The host waits for a point in the device's work. Any error that this finds is deferred."""
    with order.lock:
        order.complete(point)
        if _at_work:
            return  # The next synchronization delivers what this one has completed.
        for each in list(_busy):
            each.finish_completed()
            if not each.in_flight:
                _busy.pop(each, None)


def register(pages: Tensor) -> Callable[[], None]:
    """Pins pages as cudaHostRegister does. The call that it returns synchronizes the device and unpins them."""
    if find(pages):
        raise RuntimeError("These pages are already pinned.")
    address = pages.data_ptr()
    _ranges[address] = PinnedRange(pages)

    def unregister() -> None:
        with order.lock:
            synchronize(order.Clock.end_of_all())
            del _ranges[address]

    return unregister


def empty_like(tensor: Tensor) -> Tensor:
    """A pinned tensor with the geometry of a dense one. As with torch's allocator, it may be dropped during a copy."""
    pages = anonymous_pages(tensor.nbytes + tensor.itemsize)  # The spare element lets an empty tensor be made.
    pinned_range = PinnedRange(torch.frombuffer(pages, dtype=torch.uint8))
    _ranges[pinned_range.address] = pinned_range

    def forget() -> None:
        with order.lock:
            del _ranges[pinned_range.address]
            _busy.pop(pinned_range, None)

    return tensor_over(pages, max(tensor.numel(), 1), tensor.dtype, forget).as_strided(tensor.shape, tensor.stride())
