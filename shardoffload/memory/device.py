"""The compute device, as the rest of the library sees it. These base classes are the CPU.

Note [Lanes and events]
Copies and collectives run on lanes, beside compute. A lane does not know what compute is doing until
it is told to `follow`, and nobody knows what a lane has done until they wait for an event from `mark`.
Device buffers belong to compute, so compute waits for a buffer's last event before dropping it.
Host buffers are read, written or dropped only after `synchronize` on theirs.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from shardoffload.memory.pages import Pin, Pool


class Event:
    """A point in a lane's work."""

    def wait(self) -> None:
        """Later compute happens after this point. The host need not stop."""

    def synchronize(self) -> None:
        """The host stops until this point is reached."""


class Lane:
    """A queue of work that runs beside compute."""

    def follow(self) -> None:
        """Later work on this lane happens after the compute issued so far."""

    def copy(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source)

    def run(self, work: Callable[[], object]) -> None:
        """Issues kernels or a collective on this lane, from the calling thread."""
        work()

    def mark(self) -> Event:
        return Event()


class Device:
    accelerator = False  # whether it has memory of its own
    peer_access = True  # whether it has a direct link to the host's other devices
    capacity: int | None = None
    link_bandwidth = 0.0  # bytes per second from the host by its specification, if known
    near_cores: frozenset[int] = frozenset()  # those of its NUMA node, if known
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

    def lane(self) -> Lane:
        return Lane()

    def synchronize(self) -> None:
        """The host stops until compute is idle."""

    def _count_buffer(self, nbytes: int) -> None:
        self._buffer_bytes += nbytes
        self.buffer_peak = max(self.buffer_peak, self._buffer_bytes)
