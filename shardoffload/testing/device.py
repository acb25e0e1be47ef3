"""The `Device` that stands in for a GPU."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from shardoffload.memory import Device, Event, Stream
from shardoffload.memory.cuda import AcceleratorEvent, AcceleratorStopwatch, AcceleratorStream
from shardoffload.memory.device import Stopwatch
from shardoffload.memory.pages import anonymous_pages, tensor_over
from shardoffload.plan import Rates
from shardoffload.testing.clock import Clock
from shardoffload.testing.late_stream import LateStream
from shardoffload.testing.sim import install, pinned, storage, streams, timing


class SimulatedDevice(Device):
    """Pass it as `device`. Compute runs on the CPU, but on buffers that count against `capacity` and start as NaN.

    By default the buffers are CPU tensors. Each copy completes up to `delay` seconds late, and no faster than
    `bandwidth` bytes per second, so a missing wait may show.

    With `strict=True` they are tensors of a second device type, "sim", which fails where a GPU would: on mixed
    devices, on activations that do not fit, and on any access that no stream or event has ordered. The type stays in
    the process for good. Each of its storages counts against the strict device that was made last before it.

    A strict device with a `clock` also keeps virtual time, and takes its `cores`, `rates` and `tile_elements` from it.
    """

    accelerator = True

    def __init__(
        self,
        capacity: int | None = None,
        *,
        strict: bool = False,
        clock: Clock | None = None,
        delay: float = 0.0,
        bandwidth: float | None = None,
        peer_access: bool = True,
        seed: int = 0,
    ) -> None:
        if strict and (delay or bandwidth):
            raise ValueError(
                "delay and bandwidth cannot be used with strict=True, where a copy takes no time and stays in flight "
                "until the host synchronizes on it. Leave them out."
            )
        if clock and not strict:
            raise ValueError("A clock needs strict=True, since only the strict device sees kernels and streams.")
        self.capacity = capacity
        self.strict = strict
        self.clock = clock
        self.rates = Rates(link=bandwidth) if bandwidth else Rates()
        self.peer_access = peer_access
        self.allocated = 0
        self.peak = 0
        self._recent_peak = 0  # It is the one that "auto" resets, which leaves `peak` to the user.
        self._bandwidth = bandwidth
        self._delay = delay
        self._random = random.Random(seed)
        self._lock = threading.RLock()
        if strict:
            storage.count_against(self)
            timing.report_to(timing.NO_CLOCK)  # Installing runs kernels, which are not the user's.
            install.install()
            self.torch_device = storage.device()
            self.pin = pinned.register
        if clock:
            timing.report_to(clock.timer)
            self.cores = clock.cores
            self.rates = clock.rates
            self.tile_elements = clock.tile_elements
        super().__init__()

    def reserve(self, nbytes: int) -> None:
        """Counts one allocation, or refuses it. Every allocation comes here, so a test can patch this to fail one."""
        with self._lock:
            if self.capacity is not None and self.allocated + nbytes > self.capacity:
                raise torch.OutOfMemoryError(
                    f"The simulated device holds {self.allocated} of {self.capacity} bytes, "
                    f"so {nbytes} more do not fit."
                )
            self.allocated += nbytes
            self.peak = max(self.peak, self.allocated)
            self._recent_peak = max(self._recent_peak, self.allocated)

    def release(self, nbytes: int) -> None:
        with self._lock:
            self.allocated -= nbytes

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self.strict:
            with torch.inference_mode(False):
                return torch.empty(numel, dtype=dtype, device=self.torch_device)
        nbytes = numel * dtype.itemsize
        self.reserve(nbytes)
        # Freed pages are unmapped, which is stricter than filling them with NaN.
        buffer = tensor_over(anonymous_pages(nbytes), numel, dtype, lambda: self.release(nbytes))
        buffer.view(torch.uint8).fill_(storage.NAN_BYTE)
        return buffer

    @contextmanager
    def counting(self, nbytes: int) -> Iterator[None]:
        unseen = 0 if self.strict else nbytes  # The strict device has counted these tensors since they were made.
        self.reserve(unseen)
        try:
            with super().counting(nbytes):
                yield
        finally:
            self.release(unseen)

    @contextmanager
    def one_kernel(self, nbytes: int) -> Iterator[None]:
        """On the clock, the operations inside are one fused kernel that moves `nbytes` of the device's memory."""
        with self.clock.timer.one_kernel(nbytes) if self.clock else nullcontext():
            yield

    def new_stream(self) -> Stream:
        return AcceleratorStream(self.torch_device) if self.strict else LateStream(self._copy_seconds)

    def record_event(self) -> Event:
        return AcceleratorEvent(streams.current_stream()) if self.strict else Event()

    def start_stopwatch(self) -> Stopwatch:
        return AcceleratorStopwatch(self.torch_device) if self.clock else Stopwatch()

    def peak_bytes(self) -> int:
        return self._recent_peak

    def reset_peak(self) -> None:
        self._recent_peak = self.allocated

    def _copy_seconds(self, nbytes: int) -> float:
        on_the_link = nbytes / self._bandwidth if self._bandwidth else 0.0
        return self._random.uniform(0, self._delay) + on_the_link
