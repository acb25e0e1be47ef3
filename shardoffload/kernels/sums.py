"""Adding up gradients, and the sums of squares that their norm is made from.

Note [Sums of squares]
Processors add in different orders. So squares are summed in float64, and the norm is rounded to the masters' dtype
before it is used. For float32, the order then shows in the norm's last bit in about one step of 10^8.
"""

import torch
from torch import Tensor

from shardoffload.kernels.forms import compiled_form

_TILE = 2**22  # elements that separate operations widen at a time


def sum_of_squares(flat: Tensor) -> Tensor:
    """A float64 scalar on the CPU. From a device, it is there once the current stream has reached this point."""
    form = compiled_form(flat)
    return _to_host(form.sum_of_squares(flat) if form else _sum_of_squares(flat))


def land(addend: Tensor, total: Tensor, accumulate: bool) -> Tensor:
    """Adds or copies a gradient to `total`, which may be wider, and returns the `sum_of_squares` of the result."""
    form = compiled_form(total, addend)
    if form:
        return _to_host(form.land(addend, total, accumulate))
    if accumulate:
        total.add_(addend)
    else:
        total.copy_(addend)
    return _to_host(_sum_of_squares(total))


def _sum_of_squares(flat: Tensor) -> Tensor:
    wide = torch.promote_types(flat.dtype, torch.float64)
    first, *others = (torch.linalg.vector_norm(tile, dtype=wide).square_() for tile in flat.split(_TILE))
    return sum(others, first)


def _to_host(scalar: Tensor) -> Tensor:
    return scalar.to("cpu", non_blocking=True)
