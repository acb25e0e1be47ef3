"""The object that users hold."""

from contextlib import AbstractContextManager
from dataclasses import replace

from shardoffload.memory import Device
from shardoffload.plan.rates import Rates
from shardoffload.testing.clock.cores import ClockedCores
from shardoffload.testing.clock.hardware import Hardware, Resource
from shardoffload.testing.clock.host_operations import HostOperations
from shardoffload.testing.clock.streams import Overheads, StreamTimer
from shardoffload.testing.clock.threads import Scheduler


class Clock:
    """Owns one simulated machine's virtual time. Give it to one `SimulatedDevice(strict=True, clock=...)`.

    The thread that makes it is its main thread. Any other must be started by `device.cores.start_thread`.

    Args:
        rates: those of the machine.
        shrink: how many times smaller the model's widths, vocabulary and sequences are than those to be timed. Its
            matrices then have 1/shrink**2 of the bytes and their products 1/shrink**3 of the flops. `self.rates` and
            `self.tile_elements` are cut to match, so seconds are those of the full size.
        overheads: the fixed costs of an operation. Default: `Overheads()`.
    """

    def __init__(self, rates: Rates, *, shrink: int = 1, overheads: Overheads | None = None) -> None:
        if shrink < 1:
            raise ValueError(f"Clock(shrink={shrink}) must be at least 1: it divides the model's widths.")
        self.rates = _shrunk(rates, shrink)
        self.tile_elements = max(Device.tile_elements // shrink**2, 1)
        self._hardware = Hardware(self.rates)
        self._scheduler = Scheduler(self._hardware)
        self.timer = StreamTimer(self.rates, overheads or Overheads(), self._hardware, self._scheduler)
        self.cores = ClockedCores(rates.threads, self._hardware, self._scheduler, self.timer)

    def now(self) -> float:
        """The calling thread's time in seconds. As with a GPU, synchronize first to include what is still queued."""
        return self.cores.now()

    def busy_seconds(self) -> dict[str, float]:
        """For how long each of "compute", "upload", "download" and "cores" has had any work so far."""
        self._scheduler.catch_up()
        busy = self._hardware.busy_seconds
        return {resource.value: seconds for resource, seconds in busy.items() if resource is not Resource.DELAY}

    def charging_host_operations(self) -> AbstractContextManager:
        """Inside, this thread's torch operations on CPU tensors take the time that all cores need for their bytes."""
        return HostOperations(lambda nbytes: self._scheduler.move(nbytes, self.rates.threads))


def _shrunk(rates: Rates, shrink: int) -> Rates:
    area = shrink**2
    return replace(
        rates,
        flops=rates.flops / shrink**3,
        device_bandwidth=rates.device_bandwidth / area,
        link=rates.link / area,
        host_bandwidth=rates.host_bandwidth / area,
        thread_bandwidth=rates.thread_bandwidth / area,
        network=rates.network / area,
        disk=rates.disk / area,
    )
