"""Turns what the device type reports into tasks, each after its launch and after its stream's previous one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardoffload.plan.rates import Rates
from shardoffload.testing.clock.hardware import Hardware, Resource, Task
from shardoffload.testing.clock.kernel_cost import kernel_seconds
from shardoffload.testing.clock.threads import HostThread, Scheduler
from shardoffload.testing.sim.timing import KernelCall, Timer

_POLL_SECONDS = 10e-6  # A query that fails must take some time, or a loop that polls would never end.


@dataclass(frozen=True)
class Overheads:
    """Seconds that an operation costs whatever its size. So they are the same for a twin as for the full model."""

    launch: float = 10e-6  # of the thread that issues a kernel or a copy
    kernel: float = 5e-6  # of the device, which is partly idle as each kernel starts and ends


class StreamTimer(Timer):
    """Owns the last task of each stream, which is also the marker that an event records."""

    def __init__(self, rates: Rates, overheads: Overheads, hardware: Hardware, scheduler: Scheduler) -> None:
        self._rates = rates
        self._overheads = overheads
        self._hardware = hardware
        self._scheduler = scheduler
        self._last_tasks: dict[int, Task] = {}
        # The threads inside `one_kernel`, with that kernel's bytes until it is queued.
        self._fusing: dict[HostThread, int | None] = {}

    @contextmanager
    def one_kernel(self, nbytes: int) -> Iterator[None]:
        """The first kernel inside moves `nbytes`, on whichever stream it is given to. The others cost nothing."""
        thread = self._scheduler.current()
        if thread in self._fusing:
            yield  # The outer one covers it.
            return
        self._fusing[thread] = nbytes
        try:
            yield
        finally:
            del self._fusing[thread]

    def launch(self, stream: int, call: KernelCall) -> None:
        thread = self._scheduler.current()
        if thread not in self._fusing:
            self._queue(stream, Resource.COMPUTE, self._overheads.kernel + kernel_seconds(call, self._rates))
            return
        nbytes = self._fusing[thread]
        if nbytes is not None:
            self._fusing[thread] = None
            self._queue(stream, Resource.COMPUTE, self._overheads.kernel + nbytes / self._rates.device_bandwidth)

    def transfer(self, stream: int, nbytes: int, downloads: bool) -> None:
        self._queue(stream, Resource.DOWNLOAD if downloads else Resource.UPLOAD, nbytes)

    def stage(self, nbytes: int) -> None:
        self._scheduler.move(2 * nbytes)  # Each byte is read and written.

    def record(self, stream: int, timed: bool) -> Task | None:
        if timed:  # An idle stream reaches it now, and not when its last task ended.
            self._queue(stream, Resource.DELAY, self._overheads.kernel)
        return self._last_tasks.get(stream)

    def time_of(self, marker: Task) -> float:
        return marker.ended_at

    def wait(self, stream: int, marker: Task | None) -> None:
        if marker is not None and not marker.done:
            self._last_tasks[stream] = self._hardware.join([self._last_tasks.get(stream), marker])

    def query(self, marker: Task | None) -> bool:
        self._scheduler.catch_up()
        if marker is None or marker.done:
            return True
        self._scheduler.launch(_POLL_SECONDS)
        return False

    def synchronize(self, marker: Task | None) -> None:
        self._scheduler.wait_for(marker)

    def synchronize_streams(self) -> None:
        self._scheduler.wait_for(self._hardware.join(self._last_tasks.values()))

    def _queue(self, stream: int, resource: Resource, work: float) -> None:
        launch = self._scheduler.launch(self._overheads.launch)
        self._last_tasks[stream] = self._hardware.add(resource, work, [self._last_tasks.get(stream), launch])
