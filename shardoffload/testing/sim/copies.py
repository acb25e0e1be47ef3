"""Copies between the host and the device, which stop the host exactly where CUDA's do.

| Host memory | Blocking | `non_blocking=True` |
|---|---|---|
| Pageable | Synchronizes the stream | An upload reads its source at once. A download synchronizes the stream |
| Pinned | Synchronizes the stream | Stays in flight until the host synchronizes on it |
"""

from typing import Any

import torch
from torch import Tensor

from shardoffload.testing.sim import order, pinned, storage, streams, timing

_NAME = "aten::copy_"


def copy_(destination: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):  # C++ wrapped a number.
        return destination.fill_(source)
    if destination.device == source.device:
        uses: list[order.Use] = []
        host_source = storage.host_alias(source, False, uses)
        host_destination = storage.host_alias(destination, True, uses)
        order.issue(streams.current_stream().clock, _NAME, uses)
        host_destination.copy_(host_source)
        streams.time_kernel(_NAME, [host_destination, host_source], host_destination)
    elif not destination.is_cpu and not source.is_cpu:
        raise RuntimeError(f"Cannot copy from {source.device} to {destination.device}. Copy through the CPU.")
    elif destination.numel() == 0:
        source.expand_as(destination)  # It raises if the shapes do not match.
    elif _same_dense_layout(destination, source):
        _transfer(destination, source, non_blocking)
    else:
        _transfer_through_temporaries(destination, source, non_blocking)
    return destination


def to_copy(tensor: Tensor, *, non_blocking: bool = False, pin_memory: bool | None = None, **options: Any) -> Tensor:
    """The kernel behind `Tensor.to`. As with CUDA, a non-blocking download gets a pinned destination."""
    target = options.pop("device", None) or tensor.device
    if target.type == "cpu" and (non_blocking or pin_memory):
        result = pinned.empty_like(torch.empty_like(tensor, device="meta", **options))
    elif target.type == storage.NAME:
        result = storage.adopt(torch.empty_like(tensor, device="cpu", **options), "aten::_to_copy")
    else:
        result = torch.empty_like(tensor, device=target, **options)
    return result if result.is_meta else copy_(result, tensor, non_blocking)


def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    return pinned.empty_like(torch.empty_like(tensor, device="meta")).copy_(tensor)


def is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return pinned.find(tensor) is not None


def _same_dense_layout(first: Tensor, second: Tensor) -> bool:
    """Whether copying a run of bytes is enough."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.is_conj() != second.is_conj() or first.is_neg() != second.is_neg():
        return False
    if first.is_contiguous() and second.is_contiguous():
        return True
    in_memory_order = sorted(range(first.ndim), key=first.stride, reverse=True)
    return first.permute(in_memory_order).is_contiguous() and second.permute(in_memory_order).is_contiguous()


def _transfer_through_temporaries(destination: Tensor, source: Tensor, non_blocking: bool) -> None:
    """The source's side converts and packs, and the destination's unpacks. A temporary on the host is pageable."""
    packed = source.to(destination.dtype).expand_as(destination).contiguous().resolve_conj().resolve_neg()
    if _same_dense_layout(destination, packed):
        _transfer(destination, packed, non_blocking)
    else:
        arrived = torch.empty_like(packed, device=destination.device)
        _transfer(arrived, packed, non_blocking)
        destination.copy_(arrived)


def _transfer(destination: Tensor, source: Tensor, non_blocking: bool) -> None:
    downloads = destination.is_cpu
    host = destination if downloads else source
    uses: list[order.Use] = []
    alias = storage.host_alias(source if downloads else destination, not downloads, uses)
    stream = streams.current_stream()
    timer = timing.timer()
    pinned_range = pinned.find(host)
    if not pinned_range and not downloads:
        timer.stage(host.nbytes)
    with order.lock:
        if pinned_range:
            start = host.data_ptr() - pinned_range.address
            if host.data_ptr() + host.nbytes > pinned_range.end:
                raise RuntimeError("A copy's host memory must be pinned as one range, or not at all.")
            uses.append((pinned_range.history, order.byte_range(start, host.nbytes), downloads))
        order.issue(stream.clock, f"{_NAME} to the {'host' if downloads else 'device'}", uses)
        timer.transfer(stream.stream_id, host.nbytes, downloads)
        if pinned_range and non_blocking:
            if downloads:
                pinned_range.download(stream.clock, start, _bytes_of(alias).clone().numpy())
            else:
                values = pinned_range.upload(stream.clock, start, start + host.nbytes)
                _bytes_of(alias).copy_(torch.from_numpy(values))
            return
    if downloads or not non_blocking:
        stream.synchronize()
    if downloads:
        destination.copy_(alias)
    else:
        alias.copy_(source)
    if not pinned_range and downloads:
        timer.stage(host.nbytes)


def _bytes_of(dense: Tensor) -> Tensor:
    flat = torch.empty(0, dtype=torch.uint8, device="cpu")
    return flat.set_(dense.untyped_storage(), dense.storage_offset() * dense.itemsize, (dense.nbytes,), (1,))
