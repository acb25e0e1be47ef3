"""The numbers that describe a gradient."""

import math

import numpy as np
import torch
from torch import Tensor

from shardoffload.gradients.pieces import local, sum_over_pieces
from shardoffload.plan import master_dtype
from shardoffload.sharding import ShardedTensor
from shardoffload.sharding.tensors.norms import sum_of_powers

STATISTICS = ("norm", "max", "min", "mean", "median", "abs_mean", "abs_max", "abs_median")

_CHUNK = 2**18  # One fp32 sum over millions of elements is off in the third digit.
_SAMPLE = 4096
_MARGIN = 96  # three standard deviations of where the median falls in the sample


def norm(gradient: Tensor) -> Tensor | float:
    """The whole gradient's. A plain one's stays on its GPU, so that backward need not wait for it."""
    squares = sum_of_powers(_real_and_flat(gradient))
    if not squares.is_cpu and not isinstance(gradient, ShardedTensor):
        return squares.sqrt()
    return math.sqrt(sum_over_pieces(gradient, "norm", [float(squares)])[0])


def cosine(first: Tensor, second: Tensor) -> float:
    """Of two dense gradients on the host. Zero if either is zero."""
    a, b = _real_and_flat(first), _real_and_flat(second)
    product, *squares = sum_over_pieces(first, "cosine", [_dot(a, b), _dot(a, a), _dot(b, b)])
    if not all(squares):
        return 0.0
    return float(np.clip(product / squares[0] * math.sqrt(squares[0] / squares[1]), -1, 1))


def _real_and_flat(gradient: Tensor) -> Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else local(gradient).detach()
    return (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)


def _dot(first: Tensor, second: Tensor) -> float:
    chunks = zip(first.split(_CHUNK), second.split(_CHUNK), strict=True)
    return sum(float(a.double().dot(b.double())) for a, b in chunks)  # Squares can leave float32's range.


def describe(scratch: Tensor) -> dict[str, float]:
    """The eight statistics of a whole tensor on the host, which is overwritten."""
    flat = scratch.reshape(-1).to(master_dtype(scratch.dtype))
    low, high = map(float, flat.aminmax()) if len(flat) else (math.nan, math.nan)
    if math.isnan(low):
        return dict.fromkeys(STATISTICS, math.nan)
    middle = (len(flat) - 1) // 2
    signed = float(norm(flat)), high, low, float(flat.mean()), select(flat.numpy(), middle)
    unsigned = float(flat.abs_().mean()), max(abs(low), abs(high)), select(flat.numpy(), middle)
    return dict(zip(STATISTICS, signed + unsigned, strict=True))


def select(values: np.ndarray, rank: int) -> float:
    """Exactly `sorted(values)[rank]`, after Floyd and Rivest.

    Two values from a sample nearly always bracket the answer, so one vectorised pass leaves a twentieth of
    the rest. The bounds themselves are counted and not kept, so a gradient full of zeros is no slower.
    On one of those, `np.partition` takes a hundred times as long.
    """
    while (count := len(values)) > 4 * _SAMPLE:
        low, high = _bracket(values, rank)
        above_low, below_high = values > low, values < high
        up_to_low = count - _count(above_low)
        if rank < up_to_low:
            kept = values < low
            if rank >= _count(kept):
                return float(low)
        elif rank >= _count(below_high):
            kept = values > high
            rank -= count - _count(kept)
            if rank < 0:
                return float(high)
        else:
            kept = np.logical_and(above_low, below_high, out=above_low)
            rank -= up_to_low
        values = values.compress(kept)
    return float(np.sort(values)[rank])


def _bracket(values: np.ndarray, rank: int) -> tuple[np.floating, np.floating]:
    sample = np.sort(values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)])
    expected = rank * _SAMPLE // len(values)
    return sample[max(expected - _MARGIN, 0)], sample[min(expected + _MARGIN, _SAMPLE - 1)]


def _count(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))
