"""The kernels as loops for one of the host's threads, which Numba compiles on first use.

NumPy has no bfloat16 and Numba no float16, so those go in as their bits: bfloat16 as uint16, and float16 as int16.
An argument that is `None` removes the branches that use it when the loop is compiled.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from torch import Tensor

_BITS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_BFLOAT16_NAN = 0x7FC0


def adamw(
    gradient: Tensor,
    master: Tensor,
    moments: list[Tensor],
    recast: Tensor | None,
    commit: bool,
    coefficients: Sequence[float],
) -> None:
    means, squares, *largest = map(_as_array, moments)
    _adamw(
        _as_array(gradient),
        _as_array(master),
        means,
        squares,
        largest[0] if largest else None,
        None if recast is None else _as_array(recast),
        commit or None,
        tuple(map(np.float32, coefficients)),
    )


def land(addend: Tensor, total: Tensor, accumulate: bool) -> Tensor:
    return _as_scalar(_land(_as_array(addend), _as_array(total), accumulate or None))


def sum_of_squares(flat: Tensor) -> Tensor:
    return _as_scalar(_sum_of_squares(_as_array(flat)))


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.view(_BITS.get(tensor.dtype, tensor.dtype)).numpy()


def _as_scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


@numba.njit(nogil=True, error_model="numpy")
def _adamw(
    gradient: Any, master: Any, means: Any, squares: Any, largest: Any, recast: Any, commit: Any, coefficients: Any
) -> None:
    scale, decay, mean_rate, beta2, square_rate, correction, eps, step_size = coefficients
    for at in range(len(master)):
        slope = _widen(gradient[at]) * scale
        mean = means[at] + mean_rate * (slope - means[at])
        square = squares[at] * beta2 + square_rate * slope * slope
        if commit is not None:
            means[at] = mean
            squares[at] = square
        if largest is not None:
            square = np.maximum(largest[at], square)
            if commit is not None:
                largest[at] = square
        weight = master[at] * decay - step_size * mean / (np.sqrt(square) / correction + eps)
        if commit is not None:
            master[at] = weight
        if recast is not None:
            recast[at] = _narrow(weight, recast)


# Reassociating lets the sum of squares use vectors. An element's own addition has no other order.
@numba.njit(nogil=True, fastmath={"reassoc"})
def _land(addend: Any, total: Any, accumulate: Any) -> float:
    squares = 0.0
    for at in range(len(total)):
        value = _widen(addend[at])
        if accumulate is not None:
            value += _widen(total[at])
        total[at] = _narrow(value, total)
        squares += np.float64(value) * np.float64(value)
    return squares


@numba.njit(nogil=True, fastmath={"reassoc"})
def _sum_of_squares(flat: Any) -> float:
    squares = 0.0
    for at in range(len(flat)):
        value = np.float64(_widen(flat[at]))
        squares += value * value
    return squares


# Conversions between float32 and what an array stores. Numba chooses among their versions by type.


def _widen(stored: Any) -> Any: ...


def _narrow(value: Any, array: Any) -> Any: ...


@overload(_widen)
def _widening(stored: Any) -> Any:
    def from_bfloat16(stored: Any) -> Any:
        return np.uint32(np.uint32(stored) << 16).view(np.float32)

    def from_float16(stored: Any) -> Any:
        return _extend_half(stored)  # type: ignore[call-arg]

    def unchanged(stored: Any) -> Any:
        return stored

    return {types.uint16: from_bfloat16, types.int16: from_float16}.get(stored, unchanged)


@overload(_narrow)
def _narrowing(value: Any, array: Any) -> Any:
    def to_bfloat16(value: Any, array: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        to_nearest_even = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return to_nearest_even if value == value else _BFLOAT16_NAN

    def to_float16(value: Any, array: Any) -> Any:
        return _truncate_to_half(value)  # type: ignore[call-arg]

    def unchanged(value: Any, array: Any) -> Any:
        return value

    return {types.uint16: to_bfloat16, types.int16: to_float16}.get(array.dtype, unchanged)


@intrinsic
def _extend_half(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), generate


@intrinsic
def _truncate_to_half(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.int16(types.float32), generate
