"""The mixed-precision host update as one loop, compiled by Numba on first use."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**20  # elements that a thread takes at a time, so that a busy core holds nobody up
_BFLOAT16_NAN = 0x7FC0


def adamw_to_bfloat16(
    master: Tensor, gradient: Tensor, moments: list[Tensor], recast: Tensor, *coefficients: float
) -> None:
    """NumPy has no bfloat16, so those tensors go in as their bits."""
    tensors = (master, gradient, *moments, recast)
    arrays = [(each.view(torch.uint16) if each.itemsize == 2 else each).numpy() for each in tensors]
    scalars = tuple(map(np.float32, coefficients))
    chunk = min(_CHUNK, len(master) // torch.get_num_threads() + 1)

    def update_from(start: int) -> None:
        _loop(*(each[start : start + chunk] for each in arrays), *scalars)

    list(_workers(torch.get_num_threads(), os.getpid()).map(update_from, range(0, len(master), chunk)))


@cache
def _workers(count: int, _process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(count, thread_name_prefix="shardoffload-update")


# Without fast-math, an element's result does not depend on which vector or thread it falls in.
@numba.njit(nogil=True, error_model="numpy")
def _loop(  # type: ignore[no-untyped-def]
    master, gradient, means, squares, recast, scale, decay, mean_rate, beta2, square_rate, correction, eps, step_size
):
    for at in range(len(master)):
        if isinstance(gradient[at], np.float32):
            slope = gradient[at] * scale
        else:
            slope = np.uint32(np.uint32(gradient[at]) << 16).view(np.float32) * scale
        means[at] = mean = means[at] + mean_rate * (slope - means[at])
        squares[at] = square = squares[at] * beta2 + square_rate * slope * slope
        master[at] = weight = master[at] * decay - step_size * mean / (np.sqrt(square) / correction + eps)
        bits = np.float32(weight).view(np.uint32)
        to_nearest_even = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        recast[at] = to_nearest_even if weight == weight else _BFLOAT16_NAN
