"""Host work that runs beside an accelerator, and the waits for it."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from shardoffload.memory.host import stay_on
from shardoffload.meter import Meter, Wait


class Backlog:
    """One thread that does jobs in order. Each job spreads over the rank's cores by itself."""

    def __init__(self, meter: Meter, cores: frozenset[int]) -> None:
        self.meter = meter
        self._thread = ThreadPoolExecutor(1, "shardoffload-host", initializer=stay_on, initargs=(cores,))
        self._recent: deque[Future] = deque(maxlen=2)

    def submit(self, job: Callable[[], object]) -> Future:
        self._recent.append(future := self._thread.submit(job))
        return future

    def wait(self, job: Future | None, reason: Wait) -> None:
        """A job that failed raises here, each time, since the shard it left is not to be trusted."""
        if job and (not job.done() or job.exception()):
            with self.meter.waiting(reason):
                job.result()

    def catch_up(self) -> None:
        """Leaves at most one job to do, which bounds the buffers that jobs hold."""
        if len(self._recent) > 1:
            self.wait(self._recent[0], "copy")
