"""Elementwise work over slabs, such as an optimizer's update, as a value and as a job in progress."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple

from torch import Tensor

from shardoffload.memory.device import Event
from shardoffload.memory.slabs import Slab
from shardoffload.meter import Wait

# It is given the same range of each operand, all on one device, and must give the same bits on any device.
Kernel = Callable[..., Any]


class Access(Flag):
    READ = auto()
    WRITE = auto()
    UPDATE = READ | WRITE


class Tile(NamedTuple):
    """As much of one of a sweep's parts as is computed at a time."""

    part: int
    span: slice


@dataclass(frozen=True)
class Sweep:
    """One pass over some ranges of several slabs. It says what is computed, and not by which processor."""

    operands: Sequence[tuple[Slab, Access]]
    parts: Sequence[tuple[range, Kernel]]
    reason: Wait = "update"
    threaded: bool = False  # whether its kernels spread over the cores by themselves
    beside_backward: bool = False  # If so, it leaves the link to the weights and gradients.

    def tiles(self, numel: int) -> Iterator[Tile]:
        for part, (span, _) in enumerate(self.parts):
            for start in span[::numel]:
                yield Tile(part, slice(start, min(start + numel, span.stop)))

    def kernel(self, tile: Tile) -> Kernel:
        return self.parts[tile.part][1]

    def views(self, tile: Tile) -> list[Tensor]:
        """The operands' values where they rest. The caller has ordered itself after `hazards`."""
        return [slab.storage.view(tile.span, read_ahead=True) for slab, _ in self.operands]

    def nbytes(self, tile: Tile) -> int:
        """Those that its kernel reads, plus those that it writes."""
        per_element = sum(slab.dtype.itemsize * len(access) for slab, access in self.operands)
        return per_element * (tile.span.stop - tile.span.start)

    def hazards(self) -> list[Event]:
        events = (event for slab, access in self.operands for event in slab.hazards(Access.WRITE in access))
        return list(dict.fromkeys(events))

    def runs_until(self, event: Event) -> None:
        for slab, access in self.operands:
            if Access.WRITE in access:
                slab.written_until(event)
            else:
                slab.read_until(event, reader=event)


class Job(Event):
    """A sweep that background threads take tiles from. As an event, it is reached when every tile is done.

    `condition` guards it, and callers of `take` and `finish` hold that.
    """

    def __init__(self, sweep: Sweep, after: list[Event], condition: threading.Condition) -> None:
        self.reason = sweep.reason
        self.sweep = sweep
        self.after = after
        self.results: list[list[Any]] = [[] for _ in sweep.parts]  # what the kernels returned, by part
        self.core_bytes = 0  # moved by the cores, in `core_seconds` added up over their threads
        self.core_seconds = 0.0
        self._condition = condition
        self._untaken = deque((part, span) for part, (span, _) in enumerate(sweep.parts) if span)
        self._running = 0
        self._error: BaseException | None = None

    @property
    def has_tiles(self) -> bool:
        return bool(self._untaken)

    @property
    def would_stop_the_host(self) -> bool:
        return bool(self._untaken or self._running)

    def take(self, numel: int) -> Tile:
        self._running += 1
        part, span = self._untaken.popleft()
        if len(span) > numel:
            self._untaken.appendleft((part, span[numel:]))
        return Tile(part, slice(span.start, min(span.start + numel, span.stop)))

    def finish(self, error: BaseException | None) -> None:
        """Ends one tile. After an error, no more are handed out."""
        if error:
            self._error = self._error or error
            self._untaken.clear()
        self._running -= 1
        if not self.would_stop_the_host:
            # The slabs refer to this job, and a cycle would keep a deleted model's memory.
            self.sweep = Sweep((), ())
            self.after = []
            self._condition.notify_all()

    def wait(self) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self.would_stop_the_host)
        if self._error:
            raise self._error
