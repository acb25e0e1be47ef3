"""The queue of copies in flight."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardoffload.memory.device import Device, Event


class _Held(NamedTuple):
    buffers: Sequence[Tensor]
    until: Event
    on_host: bool


class Transfers:
    """A side stream, and the passing buffers that its copies are still using, oldest first.

    A buffer is dropped only after rule 2 or 3 of Note [Streams and events] has been applied to it. Callers bound the
    memory in flight with `let_go`.
    """

    def __init__(self, device: Device) -> None:
        self.stream = device.new_stream()
        self._held: deque[_Held] = deque()

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, buffers: Sequence[Tensor], on_host: bool = False, until: Event | None = None) -> Event:
        """Keeps the buffers until the stream's work so far is done, or until another event. Returns that event."""
        event = until or self.stream.record_event()
        self._held.append(_Held(buffers, event, on_host))
        return event

    def let_go(self, keep: int = 0) -> None:
        """Drops all but the last `keep` entries."""
        while len(self._held) > keep:
            if self._held[0].on_host:
                self._held[0].until.synchronize()
            else:
                self._held[0].until.wait()
            self._held.popleft()

    def download(self, destinations: Sequence[Tensor], sources: Sequence[Tensor], keep: int) -> Event:
        """Starts copying compute's results to the host, and holds the sources of the last `keep` downloads."""
        self.stream.wait_for_compute()
        try:
            for destination, source in zip(destinations, sources, strict=True):
                self.stream.copy(destination, source)
        finally:  # A copy that needs a temporary may run out of memory while the earlier ones are running.
            copied = self.hold(sources)
        self.let_go(keep)
        return copied
