"""Norms of tensors that are spread over ranks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from shardoffload.comm import Ranks

_CPU_CHUNK = 2**18  # One fp32 sum over millions of elements is off in the third digit.


def sum_of_powers(flat: Tensor, power: float = 2) -> Tensor:
    """As a float64 scalar on the tensor's device, so that nobody has to wait for it yet."""
    dtype = torch.promote_types(flat.dtype, torch.float32)
    if not flat.is_cpu:
        return torch.linalg.vector_norm(flat, power, dtype=dtype).double() ** power
    chunks = (chunk.to(dtype) for chunk in flat.split(_CPU_CHUNK))
    sums = (chunk.dot(chunk) if power == 2 else chunk.abs().pow_(power).sum() for chunk in chunks)
    return torch.tensor(sum(map(float, sums)), dtype=torch.float64)


def local_norm_part(flat: Tensor, order: float) -> float:
    """What one piece contributes to a norm of positive `order`."""
    if not flat.numel():
        return 0.0
    return float(torch.linalg.vector_norm(flat, order) if order == math.inf else sum_of_powers(flat, order))


def global_norm(ranks: Ranks, purpose: str, parts: Iterable[float], order: float) -> float:
    if order == math.inf:
        return ranks.maximum(purpose, torch.tensor([0.0, *parts], dtype=torch.float64).max().item())
    return ranks.sum_over_shards(purpose, [sum(parts)])[0] ** (1 / order)
