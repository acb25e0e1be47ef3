"""Sends small tensors between ranks together, because a message costs more than their bytes do."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from shardoffload.buckets import as_bytes

BATCH_BYTES = 2**20

T = TypeVar("T")


def in_batches(items: Iterable[T], nbytes: Callable[[T], int]) -> list[list[T]]:
    """Runs of neighbours that fit in `BATCH_BYTES`. An item that is larger goes alone."""
    batches: list[list[T]] = []
    room = 0
    for item in items:
        size = nbytes(item)
        if not batches or size > room:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(item)
        room -= size
    return batches


def broadcast_batch(broadcast: Callable[[Tensor], None], tensors: list[Tensor], sending: bool) -> None:
    """One broadcast for all of these contiguous tensors."""
    parts = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
    if len(parts) == 1:
        broadcast(parts[0])
    elif parts and sending:
        broadcast(torch.cat([part.to(parts[0].device) for part in parts]))
    elif parts:
        sizes = [part.numel() for part in parts]
        broadcast(packed := parts[0].new_empty(sum(sizes)))
        for part, received in zip(parts, packed.split(sizes), strict=True):
            part.copy_(received)
