"""Keeps the tensors that are saved for backward on the host."""

import weakref
from collections import OrderedDict
from functools import cache
from typing import Self

from torch import Tensor

from shardoffload import torch_private
from shardoffload.buckets import DeviceLike
from shardoffload.memory import Device, Event, Transfers
from shardoffload.memory.pages import Pool
from shardoffload.offload.backward import however_backward_ends
from shardoffload.offload.plain_tensors import is_plain_on, shared_device
from shardoffload.offload.saved import SavedTensorHooks, Unpack

_SMALLEST_BYTES = 2**12  # Below this, a copy's fixed cost buys next to no memory.
_AHEAD = 3  # copies in flight beside compute, in each direction
_ON_DEVICE = 2 * _AHEAD + 1  # in backward: those ahead, and the last few, which neighbouring nodes share


class SavedTensorOffloadContext(SavedTensorHooks):
    """Tensors saved for backward go to the CPU, and come back ahead of their use.

    Weights and tiny tensors are not copied, a tensor saved twice is copied once, and an in-place change
    is still detected. `device` is the one to take tensors from. Default: any GPU.
    """

    def __init__(self, *, device: Device | DeviceLike = None) -> None:
        super().__init__()
        self._only = None if device is None else _store_on(device)
        self._used: set[_Store] = set()

    def __enter__(self) -> Self:  # type: ignore[override]
        super().__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        while self._used:
            self._used.pop().downloads.let_go()

    def stow(self, tensor: Tensor) -> Unpack | None:
        store = self._only or (_store_on(tensor.device) if tensor.is_cuda else None)
        only_bytes = not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
        if not (store and is_plain_on(store.device, tensor) and only_bytes and tensor.nbytes >= _SMALLEST_BYTES):
            return None
        self._used.add(store)
        span = _span_to_copy(tensor)
        copy = store.put(tensor, span)
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - span.start
        return lambda: store.get(copy).as_strided(*geometry)


class _HostCopy:
    def __init__(self, values: Tensor, before: "weakref.ref[_HostCopy] | None") -> None:
        self.values = values
        self.before = before  # what was saved just before, and so is likely to be needed next


class _Store:
    """One device's saved tensors. A single stream orders all its copies, so the host never waits for one."""

    def __init__(self, device: Device) -> None:
        self.device, self.downloads = device, Transfers(device)
        self._pool = Pool(device.pin)
        self._copies: weakref.WeakValueDictionary[tuple, _HostCopy] = weakref.WeakValueDictionary()
        self._latest: weakref.ref[_HostCopy] | None = None
        self._returned: OrderedDict[_HostCopy, tuple[Tensor, Event]] = OrderedDict()

    def put(self, tensor: Tensor, span: range) -> _HostCopy:
        storage = weakref.ref(tensor.untyped_storage())  # Once dead, it equals no other.
        key = storage, tensor.dtype, span, torch_private.version(tensor)
        if (copy := self._copies.get(key)) is None:
            step = 1 << max(len(span).bit_length() - 3, 0)  # Few sizes, so that varying batches reuse buffers.
            values = self._pool.empty(-(-len(span) // step) * step, tensor.dtype)[: len(span)]
            self.downloads.download([values], [tensor.as_strided((len(span),), (1,), span.start)], keep=_AHEAD)
            self._copies[key] = copy = _HostCopy(values, self._latest)
            self._latest = weakref.ref(copy)
        return copy

    def get(self, copy: _HostCopy) -> Tensor:
        self.downloads.let_go()
        in_backward = torch_private.in_backward()
        if in_backward and not self._returned:
            however_backward_ends(self._drop)
        try:
            buffer, arrived = self._bring(copy)
            self._prefetch_those_before(copy)
            arrived.wait()
        finally:
            if not in_backward:
                self._drop()
        return buffer

    def _prefetch_those_before(self, copy: _HostCopy) -> None:
        for _ in range(_AHEAD):
            earlier = copy.before and copy.before()
            if not earlier:
                return
            self._bring(earlier)
            copy = earlier

    def _bring(self, copy: _HostCopy) -> tuple[Tensor, Event]:
        if copy not in self._returned:
            self._drop(keep=_ON_DEVICE - 1)
            stream, buffer = self.downloads.stream, self.device.empty(copy.values.numel(), copy.values.dtype)
            stream.wait_for_compute()
            stream.copy(buffer, copy.values)
            self._returned[copy] = buffer, stream.record_event()
        self._returned.move_to_end(copy)
        return self._returned[copy]

    def _drop(self, keep: int = 0) -> None:
        while len(self._returned) > keep:
            _buffer, arrived = self._returned.popitem(last=False)[1]
            arrived.wait()


def _store_on(device: Device | DeviceLike) -> _Store:
    return _Store(device) if isinstance(device, Device) else _shared_store(shared_device(device))


@cache
def _shared_store(device: Device) -> _Store:
    """Pinning is slow, so a context that is built for each step reuses the last one's buffers."""
    return _Store(device)


def _span_to_copy(tensor: Tensor) -> range:
    """What the tensor spans, or its whole storage if that is not much more, so that sibling views share a copy."""
    start, whole = int(tensor.storage_offset()), tensor.untyped_storage().nbytes() // tensor.itemsize
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = range(start, start + reach + 1)
    return range(whole) if 2 * len(span) > whole else span
