"""The kernels for CUDA, in Triton. They run on the current stream.

Triton reads annotations as types, so its kernels annotate only the arguments that are fixed when they are compiled.
"""
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048  # elements for each program
# See Note [The same bits on any processor]. The second option keeps subnormal numbers.
_EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def adamw(
    gradient: Tensor,
    master: Tensor,
    moments: list[Tensor],
    recast: Tensor | None,
    commit: bool,
    coefficients: Sequence[float],
) -> None:
    means, squares, *largest = moments
    tensors = (gradient, master, means, squares, largest[0] if largest else None, recast)
    with torch.cuda.device(master.device):
        _adamw[_grid(master)](*tensors, len(master), *map(float, coefficients), commit, _BLOCK, **_EXACT)


def land(addend: Tensor, total: Tensor | None, accumulate: bool) -> Tensor:
    sums = addend.new_empty(_grid(addend), dtype=torch.float64)
    with torch.cuda.device(addend.device):
        _land[_grid(addend)](addend, total, sums, len(addend), accumulate, _BLOCK, **_EXACT)
    return sums.sum()


def sum_of_squares(flat: Tensor) -> Tensor:
    return land(flat, None, accumulate=False)


def _grid(flat: Tensor) -> tuple[int]:
    return (-(-len(flat) // _BLOCK),)


@triton.jit
def _adamw(
    gradient,
    master,
    means,
    squares,
    largest,
    recast,
    numel,
    scale,
    decay,
    mean_rate,
    beta2,
    square_rate,
    correction,
    eps,
    step_size,
    commit: tl.constexpr,
    block: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < numel
    slope = tl.load(gradient + at, inside).to(tl.float32) * scale
    mean = tl.load(means + at, inside)
    mean = mean + mean_rate * (slope - mean)
    square = tl.load(squares + at, inside) * beta2 + square_rate * slope * slope
    if commit:
        tl.store(means + at, mean, inside)
        tl.store(squares + at, square, inside)
    if largest is not None:
        square = tl.maximum(tl.load(largest + at, inside), square, propagate_nan=tl.PropagateNan.ALL)
        if commit:
            tl.store(largest + at, square, inside)
    denominator = tl.div_rn(tl.sqrt_rn(square), correction) + eps
    weight = tl.load(master + at, inside) * decay - tl.div_rn(step_size * mean, denominator)
    if commit:
        tl.store(master + at, weight, inside)
    if recast is not None:
        tl.store(recast + at, weight.to(recast.dtype.element_ty), inside)


@triton.jit
def _land(addend, total, sums, numel, accumulate: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < numel
    value = tl.load(addend + at, inside, other=0.0).to(tl.float32)
    if accumulate:
        value += tl.load(total + at, inside, other=0.0).to(tl.float32)
    if total is not None:
        tl.store(total + at, value.to(total.dtype.element_ty), inside)
    wide = value.to(tl.float64)
    tl.store(sums + tl.program_id(0), tl.sum(wide * wide))
