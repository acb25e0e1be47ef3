"""Device memory: the host bytes behind each sim storage, and the rules of CUDA's caching allocator."""

import ctypes
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from shardoffload.testing.sim import order, private, streams
from shardoffload.testing.sim.pinned import NAN_BYTE

NAME = "sim"


class Counter(Protocol):
    """Counts the device's bytes, and may refuse more."""

    allocated: int
    peak: int
    capacity: int | None

    def reserve(self, nbytes: int) -> None: ...
    def release(self, nbytes: int) -> None: ...
    def reset_peak(self) -> None: ...


counter: Counter  # New allocations count against it. Each stays with the counter that it was made under.


def count_against(new_counter: Counter) -> None:
    global counter
    counter = new_counter


@cache
def device() -> torch.device:
    return torch.device(NAME, 0)


class Allocation:
    """Owns the host bytes of one sim storage, their count and their history. It dies with that storage.

    The caching allocator reuses memory in the order of the stream that allocated it. So a fresh allocation counts as
    a write by that stream, whose queued kernels may still be using the memory, and a free is a race unless that stream
    has waited for every other stream's last use.
    """

    __slots__ = ("_clock", "_counter", "_typed", "history", "host", "nbytes", "recorded_streams")

    def __init__(self, host: Tensor, operation: str) -> None:
        self.nbytes = 0
        self.host = host.untyped_storage()
        self.history = order.History(f"a storage made by {operation}")
        self.recorded_streams: tuple[order.Clock, ...] = ()
        self._typed = {host.dtype: host}
        self._counter = counter
        self._clock = streams.current_stream().clock
        self.grow(self.host.nbytes(), operation)

    def grow(self, nbytes: int, operation: str) -> None:
        """Counts the storage at a larger size. For a moment both sizes count, as they do when a GPU moves it."""
        if nbytes <= self.nbytes:
            return
        self._counter.reserve(nbytes)
        old_nbytes = self.nbytes
        self.nbytes = nbytes
        if old_nbytes:
            self._counter.release(old_nbytes)
        clock = streams.current_stream().clock
        with order.lock:
            clock.issued += 1
            added = order.byte_range(old_nbytes, nbytes - old_nbytes)
            self.history.record(clock, f"the allocation in {operation}", added, True)

    def as_dtype(self, dtype: torch.dtype) -> Tensor:
        """Some CPU tensor on the bytes, from which `as_strided` makes any other."""
        typed = self._typed.get(dtype)
        if typed is None:
            typed = torch.empty(0, dtype=dtype, device="cpu").set_(self.host)
            self._typed[dtype] = typed
        return typed

    def new_storage(self) -> torch.UntypedStorage:
        storage = private.storage_at(self.host.data_ptr(), device(), self.nbytes)
        storage.allocation = self  # torch keeps this Python object for as long as any tensor uses the storage.
        return storage

    @private.never_trace
    def __del__(self) -> None:
        if not self.nbytes:
            return
        self._counter.release(self.nbytes)
        with order.lock:
            for access in self.history.unordered_before(self._clock):
                if access.clock not in self.recorded_streams:
                    order.defer(
                        f"Before this point, {self.history.description} was freed, so {self._clock.name} may reuse "
                        f"its memory, but that is not ordered after {access}. The stream that allocated it must wait "
                        "before the free, or record_stream must be called."
                    )
                    return


def allocation_of(tensor: Tensor) -> Allocation:
    storage: Any = tensor.untyped_storage()
    try:
        return storage.allocation
    except AttributeError:
        raise RuntimeError(f"A {type(tensor).__name__} with no memory reached a kernel of the device.") from None


def host_alias(tensor: Tensor, writes: bool, uses: list[order.Use]) -> Tensor:
    """A CPU tensor on the bytes of a sim tensor. The access is added to `uses`, which the caller must issue."""
    allocation = allocation_of(tensor)
    dtype = tensor.dtype
    shape = tensor.shape
    stride = tensor.stride()
    offset = int(tensor.storage_offset())
    if 0 not in shape:
        uses.append((allocation.history, (offset * dtype.itemsize, shape, stride, dtype.itemsize), writes))
    alias = allocation.as_dtype(dtype).as_strided(shape, stride, offset)
    if dtype.is_complex and tensor.is_conj():
        alias = alias.conj()
    return private.negated_view(alias) if tensor.is_neg() else alias


def adopt(host: Tensor, operation: str) -> Tensor:
    """Makes a sim tensor of a CPU tensor that nothing else refers to. No bytes are copied."""
    if host.dtype.is_complex:
        host = host.resolve_conj()
    storage = Allocation(host, operation).new_storage()
    blank = private.blank_tensor(host.dtype)
    return private.set_storage(blank, storage, host.storage_offset(), host.shape, host.stride())


def adopt_unwritten(host: Tensor, operation: str) -> Tensor:
    tensor = adopt(host, operation)
    fill_with_nan(host.untyped_storage())
    return tensor


def fill_with_nan(host: torch.UntypedStorage, start: int = 0) -> None:
    ctypes.memset(host.data_ptr() + start, NAN_BYTE, host.nbytes() - start)


def take_geometry(tensor: Tensor, alias: Tensor, operation: str) -> None:
    """Gives a sim tensor the shape of its host alias, which a kernel has resized and may have moved to more memory."""
    allocation = allocation_of(tensor)
    storage = tensor.untyped_storage()
    if allocation.host.nbytes() > storage.nbytes():
        allocation.grow(allocation.host.nbytes(), operation)
        storage = allocation.new_storage()  # Older views keep the old storage, which leads to the same allocation.
    private.set_storage(tensor, storage, alias.storage_offset(), alias.shape, alias.stride())


def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    allocation = allocation_of(tensor)
    clock = streams.clock_of(stream)
    if clock not in allocation.recorded_streams:
        allocation.recorded_streams += (clock,)
