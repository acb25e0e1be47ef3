"""Checks that all ranks write a sharded tensor alike. Each stores only its own range, so nothing else would show it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardoffload.comm import Ranks
from shardoffload.errors import RankError
from shardoffload.offload import tensors_in
from shardoffload.sharding.tensors.piece import Piece

_SAMPLES = 64
# Hosts with different processors may round differently. These are shares of a tensor's largest sample.
_TOLERANCE = 1e-4
_16_BIT_TOLERANCE = 2**-5


def require_same_operands(piece: Piece, operands: Sequence[Tensor]) -> None:
    """Compares the plain tensors among the operands of a write to a piece, before it is made."""
    plain = [each for each in operands if each.ndim and type(each) in (Tensor, nn.Parameter)]
    if not plain:
        return
    if engine := piece.split.engine():
        engine.notice_backward()
    require_same_tensors(piece.split.ranks, f"{piece.home.holds or 'a tensor made from'} '{piece.split.name}'", plain)


def require_same_tensors(ranks: Ranks, destination: str, tensors: Sequence[Tensor]) -> None:
    """Compares a sample of each tensor. Every rank must call it."""
    if ranks.size == 1:
        return
    tolerances = [_16_BIT_TOLERANCE if each.itemsize == 2 else _TOLERANCE for each in tensors]

    def if_alike(mine: Any, theirs: Any) -> Any:
        if mine is None or theirs is None or len(mine) != len(theirs):
            return None
        return mine if all(map(_are_close, mine, theirs, tolerances)) else None

    if ranks.meet(f"write to {destination}", list(map(_sample, tensors)), if_alike) is None:
        raise RankError(
            f"The ranks would write different values to {destination}, so none did. Give them the same tensors or "
            "the same random seed, or edit weights inside summon_full_params(), which keeps rank 0's."
        )


def require_same_write(piece: Piece, arguments: Sequence[Any], part: tuple = ()) -> None:
    """Compares a write's tensors, its numbers and the `part` that it goes to, before it is made.

    Meeting for each write would slow a step down. So for a gradient, or inside an optimizer, whose settings have
    been compared, the numbers are left to the ranks' next meeting.
    """
    ranks, holds = piece.split.ranks, piece.home.holds
    if ranks.size == 1:
        return
    if holds:
        numbers = " ".join(f"{float(each):.5g}" for each in _numbers_in(arguments))
        ranks.sequencer.note_write(f"{holds} '{piece.split.name}'", f"{numbers} {part}")
    require_same_operands(piece, tensors_in(arguments))
    if piece.home.is_compared_at_once and ranks.sequencer.has_unchecked_writes and not ranks.sequencer.stepping:
        ranks.meet("change a weight")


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
