"""The streams of a `SimulatedDevice` that is not strict: threads that copy late, so that a missing wait may show."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from shardoffload.memory import Event, Stream


class LateEvent(Event):
    def __init__(self, reached: Future) -> None:
        self._reached = reached

    def wait(self) -> None:
        self.synchronize()  # Compute runs on the host's thread.

    def synchronize(self) -> None:
        self._reached.result()


class LateStream(Stream):
    """Copies in order on a thread of its own, and sleeps for `duration(nbytes)` seconds before each copy."""

    def __init__(self, duration: Callable[[int], float]) -> None:
        self._duration = duration
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shardoffload-simulated-stream")
        self._copies: list[Future] = []

    def copy(self, destination: Tensor, source: Tensor) -> None:
        seconds = self._duration(source.nbytes)
        operands = [destination.detach(), source.detach()]

        def late_copy() -> None:
            time.sleep(seconds)
            operands.pop(0).copy_(operands.pop())  # Both are let go before anyone sees the copy finish.

        self._copies.append(self._thread.submit(late_copy))

    def run(self, work: Callable[[], object]) -> None:
        self.record_event().synchronize()
        work()

    def record_event(self) -> Event:
        copies = self._copies
        self._copies = []
        return LateEvent(self._thread.submit(lambda: [copy.result() for copy in copies]))
