"""The compute device, as the rest of the library sees it. These base classes are the CPU.

Note [Streams and events]
Copies and collectives run on side streams, beside the current stream, which we call compute. Three rules order them:

1. A side stream calls `wait_for_compute` before it touches a device buffer, even a fresh one. The allocator hands
   out memory that compute's queued kernels may still be using.
2. Compute calls `wait` on a buffer's last event before it uses the buffer, and before it drops it.
3. The host calls `synchronize` on that event before it reads, writes or drops a host buffer.

A `Slab` applies rules 2 and 3 to lasting state, and `Transfers` applies them to passing buffers.
"""

import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from shardoffload.memory.cores import Cores
from shardoffload.memory.pages import Pin, Pool
from shardoffload.meter import Wait
from shardoffload.plan.costs import TILE_ELEMENTS
from shardoffload.plan.rates import Rates


class Event:
    """A point in a stream's work, or the end of a background job."""

    reason: Wait = "copy"  # what the time that is spent waiting for it counts as

    @property
    def would_stop_the_host(self) -> bool:
        """Whether even `wait` would. Only unfinished work on the host's own threads does that."""
        return False

    def wait(self) -> None:
        """Later work on the current stream happens after this point. The host need not stop."""

    def synchronize(self) -> None:
        """The host stops until this point is reached."""


class Stopwatch:
    """Times the compute that is issued between its creation and `stop`, without stopping the host."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._stopped = self._started

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def seconds(self) -> float:
        """Waits until that compute is done."""
        return self._stopped - self._started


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
    """Allocates the memory that compute runs on, makes its streams and events, and says what it is capable of."""

    accelerator = False  # whether it has memory of its own
    peer_access = True  # whether it has a direct link to the host's other devices
    capacity: int | None = None
    copies_beside_the_host = True  # False if host memory is not to be pinned, so that each copy stops the host
    cores = Cores()
    rates = Rates()  # by its specification, as far as that is known
    tile_elements = TILE_ELEMENTS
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

    def record_event(self) -> Event:
        """The end of the compute that has been issued so far."""
        return Event()

    def start_stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def one_kernel(self, nbytes: int) -> AbstractContextManager:
        """Marks operations that a GPU runs as one kernel, which moves `nbytes`. Only a simulated clock cares."""
        return nullcontext()

    # An accelerator's memory as a whole, the program's own tensors included

    @property
    def identity(self) -> Hashable:
        """Equal for objects that stand for the same memory."""
        return self

    def usable_bytes(self) -> int | None:
        """What this process holds or could still get, if that has a limit."""
        return self.capacity

    def peak_bytes(self) -> int:
        """The most that has been allocated at once since `reset_peak`."""
        return 0

    def reset_peak(self) -> None:
        """Starts a new measurement."""

    def empty_cache(self) -> None:
        """Gives up cached blocks. A lasting tensor that was cut from a large one would keep the rest of it split."""

    def _count_buffer(self, nbytes: int) -> None:
        self._buffer_bytes += nbytes
        self.buffer_peak = max(self.buffer_peak, self._buffer_bytes)
