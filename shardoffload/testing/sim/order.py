"""Decides by vector clocks whether one access to memory is ordered after another.

Each stream numbers its operations with ticks. An earlier operation is ordered before a stream's next one if it is that
stream's own, if the stream has waited for its tick, directly or through other streams, or if the host has synchronized
on it. None of this depends on time, so a program either always raises or never does.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

# Guards all clocks, histories and copies in flight. It is reentrant because finalizers may run at any point.
lock = threading.RLock()

_FEW_ACCESSES = 32

Point = dict["Clock", int]  # A point in the device's work: the last tick of each stream that comes before it.
Region = tuple[int, Sequence[int], Sequence[int], int]  # First byte, shape, stride and itemsize of a tensor.


class StreamOrderError(RuntimeError):
    """On a GPU this would be a race: nothing orders two uses of the same memory."""


class Clock:
    """One stream's progress, and what it knows of the others'."""

    _all: ClassVar["weakref.WeakSet[Clock]"] = weakref.WeakSet()

    def __init__(self, name: str) -> None:
        self.name = name
        self.issued = 0  # The tick of its last operation.
        self.completed = 0  # The last tick that the host has synchronized on.
        self._waited_for: Point = {}
        with lock:
            self._all.add(self)

    @classmethod
    def end_of_all(cls) -> Point:
        return {clock: clock.issued for clock in cls._all}

    def now(self) -> Point:
        return {**self._waited_for, self: self.issued}

    def wait_for(self, point: Point) -> None:
        known = self._waited_for
        latest = {clock: max(known.get(clock, 0), point.get(clock, 0)) for clock in known | point}
        self._waited_for = {clock: tick for clock, tick in latest.items() if tick > clock.completed}

    def last_seen(self, other: "Clock") -> int:
        """The last tick of `other` that is ordered before this stream's next operation."""
        return self.issued if other is self else max(other.completed, self._waited_for.get(other, 0))


class Access(NamedTuple):
    clock: Clock
    operation: str
    region: Region
    writes: bool

    def __str__(self) -> str:
        start, stop = _extent(self.region)
        verb = "write" if self.writes else "read"
        return f"the {verb} of bytes {start}:{stop} by {self.operation} on {self.clock.name}"


class History:
    """The accesses to one block of memory that may still be running.

    It keeps each stream's last read and last write of each region, and forgets what the host has synchronized on.
    """

    __slots__ = ("_by_stream", "_forget_at", "description")

    def __init__(self, description: str) -> None:
        self.description = description
        self._by_stream: dict[Clock, dict[tuple[Region, bool], tuple[int, str]]] = {}  # Each is in order of ticks.
        self._forget_at = _FEW_ACCESSES

    def unordered_before(self, clock: Clock) -> Iterator[Access]:
        """The accesses that may still be running when the next operation of `clock` starts, latest first."""
        for other, accesses in list(self._by_stream.items()):
            seen = clock.last_seen(other)
            if other.issued <= seen:
                continue
            for (region, writes), (tick, operation) in reversed(accesses.copy().items()):
                if tick <= seen:
                    break
                yield Access(other, operation, region, writes)

    def check(self, clock: Clock, operation: str, region: Region, writes: bool) -> None:
        if len(self._by_stream) == 1 and clock in self._by_stream:
            return
        for earlier in self.unordered_before(clock):
            if (writes or earlier.writes) and _overlap(region, earlier.region):
                raise StreamOrderError(
                    f"In {self.description}, {Access(clock, operation, region, writes)} is not ordered after "
                    f"{earlier}. The later stream must wait for the earlier one, or the host must synchronize on it."
                )

    def record(self, clock: Clock, operation: str, region: Region, writes: bool) -> None:
        accesses = self._by_stream.get(clock)
        if accesses is None or len(accesses) >= self._forget_at:
            self._forget_completed()
            accesses = self._by_stream.setdefault(clock, {})
        key = (region, writes)
        accesses.pop(key, None)
        accesses[key] = (clock.issued, operation)

    def __len__(self) -> int:
        return sum(map(len, self._by_stream.values()))

    def _forget_completed(self) -> None:
        if not self._by_stream:
            return
        running = {
            clock: {key: last for key, last in accesses.items() if last[0] > clock.completed}
            for clock, accesses in self._by_stream.items()
        }
        self._by_stream = {clock: accesses for clock, accesses in running.items() if accesses}
        self._forget_at = max(_FEW_ACCESSES, 2 * len(self))


Use = tuple[History, Region, bool]  # What an operation touches, and whether it writes there.
_deferred: list[StreamOrderError] = []


def issue(clock: Clock, operation: str, uses: Sequence[Use]) -> None:
    """Adds an operation to a stream. If any of its uses is a race, it raises and records nothing."""
    with lock:
        raise_deferred()
        for history, region, writes in uses:
            history.check(clock, operation, region, writes)
        clock.issued += 1
        for history, region, writes in uses:
            history.record(clock, operation, region, writes)


def complete(point: Point) -> None:
    """Notes that the host has synchronized on a point, which orders it before all that any stream is given later."""
    for clock, tick in point.items():
        clock.completed = max(clock.completed, tick)


def defer(message: str) -> None:
    """Keeps an error for the next operation or synchronization, since finalizers cannot raise. The first one wins."""
    if not _deferred:
        _deferred.append(StreamOrderError(message))


def raise_deferred() -> None:
    if _deferred:
        raise _deferred.pop()


def byte_range(start: int, nbytes: int) -> Region:
    return (start, (nbytes,), (1,), 1)


def _extent(region: Region) -> tuple[int, int]:
    start, shape, stride, itemsize = region
    if 0 in shape:
        return start, start
    last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return start, start + (last + 1) * itemsize


def _overlap(first: Region, second: Region) -> bool:
    """Whether two tensors share a byte. Interleaved ones, such as two columns of a matrix, do not."""
    starts, stops = zip(_extent(first), _extent(second), strict=True)
    if max(starts) >= min(stops):
        return False
    touched = np.zeros(max(stops) - min(starts), dtype=bool)

    def flags(region: Region) -> np.ndarray:
        start, shape, stride, itemsize = region
        steps = [step * itemsize for step in stride]
        return np.lib.stride_tricks.as_strided(touched[start - min(starts) :], (*shape, itemsize), (*steps, 1))

    flags(first)[...] = True
    return bool(flags(second).any())
