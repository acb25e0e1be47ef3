"""A stand-in for a GPU, so that device code is tested on any machine."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from shardoffload.memory import Device, Event, Stream
from shardoffload.memory.pages import anonymous_pages, tensor_over

_NAN_IN_EVERY_FLOAT_DTYPE = 0xFF


class SimulatedDevice(Device):
    """Pass it as `device`. Compute runs on the CPU, but on buffers that behave like a device's.

    They count against `capacity` and hold NaN until written. Each copy completes up to `delay`
    seconds late, and no faster than `bandwidth` bytes per second, so a missing wait shows.
    """

    accelerator = True

    def __init__(
        self,
        capacity: int | None = None,
        *,
        delay: float = 0.0,
        bandwidth: float | None = None,
        peer_access: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.capacity = capacity
        self.link_bandwidth = bandwidth or 0.0
        self.peer_access = peer_access
        self.allocated = self.peak = 0
        self._lock = threading.RLock()
        generator = random.Random(seed)
        self._duration = lambda nbytes: generator.uniform(0, delay) + (nbytes / bandwidth if bandwidth else 0)

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if self.capacity is not None and self.allocated + nbytes > self.capacity:
            raise torch.OutOfMemoryError(
                f"The simulated device holds {self.allocated} of {self.capacity} bytes, so {nbytes} more do not fit."
            )
        self._count(nbytes)
        # Freed pages are unmapped, which is stricter than filling them with NaN.
        buffer = tensor_over(anonymous_pages(nbytes), numel, dtype, lambda: self._count(-nbytes))
        buffer.view(torch.uint8).fill_(_NAN_IN_EVERY_FLOAT_DTYPE)
        return buffer

    def new_stream(self) -> Stream:
        return _SimulatedStream(self._duration)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.allocated += nbytes
            self.peak = max(self.peak, self.allocated)


class _SimulatedEvent(Event):
    def __init__(self, reached: Future) -> None:
        self._reached = reached

    def wait(self) -> None:
        self.synchronize()  # Compute runs on the host's thread.

    def synchronize(self) -> None:
        self._reached.result()


class _SimulatedStream(Stream):
    def __init__(self, duration: Callable[[int], float]) -> None:
        self._duration = duration
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shardoffload-simulated-stream")
        self._copies: list[Future] = []

    def copy(self, destination: Tensor, source: Tensor) -> None:
        seconds, operands = self._duration(source.nbytes), [destination.detach(), source.detach()]

        def late_copy() -> None:
            time.sleep(seconds)
            operands.pop(0).copy_(operands.pop())  # Both are let go before anyone sees the copy finish.

        self._copies.append(self._thread.submit(late_copy))

    def run(self, work: Callable[[], object]) -> None:
        self.record_event().synchronize()
        work()

    def record_event(self) -> Event:
        copies, self._copies = self._copies, []
        return _SimulatedEvent(self._thread.submit(lambda: [copy.result() for copy in copies]))
