"""Checks that all ranks write a sharded tensor alike. Each stores only its own range, so nothing else would show it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardoffload.errors import RankError
from shardoffload.sharding.tensors.piece import Piece

_SAMPLES = 256
# Hosts with different processors may round differently. These are shares of a tensor's largest sample.
_TOLERANCE = 1e-4
_16_BIT_TOLERANCE = 2**-5


def require_same_tensors(piece: Piece, operands: Sequence[Tensor]) -> None:
    """Compares a sample of the plain tensors that are about to be written to a piece. Every rank must call it."""
    ranks = piece.split.ranks
    if ranks.size == 1 or not operands:
        return
    if engine := piece.split.engine():
        engine.notice_backward()
    tolerances = [_16_BIT_TOLERANCE if each.itemsize == 2 else _TOLERANCE for each in operands]

    def if_alike(mine: Any, theirs: Any) -> Any:
        alike = mine and theirs and len(mine) == len(theirs) and all(map(_are_close, mine, theirs, tolerances))
        return mine if alike else None

    if not ranks.meet(f"write to '{piece.split.name}'", list(map(_sample, operands)), if_alike):
        raise RankError(
            f"The ranks would write different values to {piece.home.holds or 'a tensor made from'} "
            f"'{piece.split.name}', so none did. Give them the same tensor or the same random seed, or edit weights "
            "inside summon_full_params(), which keeps rank 0's."
        )


def note_write(piece: Piece, arguments: Sequence[Any]) -> None:
    """Has the ranks' next meeting compare the numbers, such as a learning rate, that a write was made with."""
    if piece.home.holds and piece.split.ranks.size > 1:
        numbers = " ".join(f"{float(each):.5g}" for each in _numbers_in(arguments))
        piece.split.ranks.sequencer.note_write(f"{piece.home.holds} '{piece.split.name}'", numbers)


def _numbers_in(arguments: Sequence[Any]) -> list[Any]:
    flat = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
    return [each for each in flat if isinstance(each, int | float) or (type(each) is Tensor and not each.ndim)]


def _sample(tensor: Tensor) -> list[float]:
    """Evenly spaced elements. An odd step keeps them from falling in one column."""
    flat = tensor.detach().to_dense().reshape(-1)
    return flat[:: len(flat) // _SAMPLES | 1].to("cpu", torch.float64).nan_to_num(1e300, 1e301, -1e301).tolist()


def _are_close(mine: list[float], theirs: list[float], tolerance: float) -> bool:
    largest = max((abs(each) for each in mine if abs(each) < 1e300), default=0.0)
    close = (math.isclose(a, b, rel_tol=0, abs_tol=tolerance * largest) for a, b in zip(mine, theirs, strict=False))
    return len(mine) == len(theirs) and all(close)
