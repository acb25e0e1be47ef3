"""The compute device, as the rest of the library sees it. These base classes are the CPU.

Note [Streams and events]
Copies and collectives run on side streams, beside the current stream, which we call compute. Three rules order them:

1. A side stream calls `wait_for_compute` before it touches a device buffer, even a fresh one. The allocator hands
   out memory that compute's queued kernels may still be using.
2. Compute calls `wait` on a buffer's last event before it uses the buffer, and before it drops it.
3. The host calls `synchronize` on that event before it reads, writes or drops a host buffer.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardoffload.memory.cores import Cores
from shardoffload.memory.pages import Pin, Pool
from shardoffload.plan.rates import Rates


class Event:
    """A point in a stream's work."""

    def wait(self) -> None:
        """Later compute happens after this point. The host need not stop."""

    def synchronize(self) -> None:
        """The host stops until this point is reached."""


class Stream:
    """A queue of work that runs beside compute."""

    def wait_for_compute(self) -> None:
        """Later work on this stream happens after the compute issued so far."""

    def copy(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source)

    def run(self, work: Callable[[], object]) -> None:
        """Issues kernels or a collective on this stream, from the calling thread."""
        work()

    def record_event(self) -> Event:
        return Event()


class Device:
    accelerator = False  # whether it has memory of its own
    peer_access = True  # whether it has a direct link to the host's other devices
    capacity: int | None = None
    link_bandwidth = 0.0  # bytes per second from the host by its specification, if known
    near_cores: frozenset[int] = frozenset()  # those of its NUMA node, if known
    cores = Cores()
    rates = Rates()  # by its specification, as far as that is known
    tile_elements = 2**22  # of each tensor, that an update copies or computes at a time
    pin: Pin | None = None
    torch_device = torch.device("cpu")

    def __init__(self) -> None:
        self.host_pool = Pool(self.pin)
        self.buffer_peak = self._buffer_bytes = 0  # of an accelerator's passing buffers

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor on the device, with a storage of its own."""
        return self.host_pool.empty(numel, dtype)

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocates a passing buffer."""
        buffer = self.allocate(numel, dtype)
        if self.accelerator:
            self._count_buffer(buffer.nbytes)
            weakref.finalize(buffer.untyped_storage(), self._count_buffer, -buffer.nbytes).atexit = False
        return buffer

    @contextmanager
    def counting(self, nbytes: int) -> Iterator[None]:
        """Counts tensors that autograd has allocated as passing buffers, for as long as the library holds them."""
        self._count_buffer(nbytes)
        try:
            yield
        finally:
            self._count_buffer(-nbytes)

    def new_stream(self) -> Stream:
        return Stream()

    def _count_buffer(self, nbytes: int) -> None:
        self._buffer_bytes += nbytes
        self.buffer_peak = max(self.buffer_peak, self._buffer_bytes)
