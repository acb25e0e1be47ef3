"""Whole weights for a while, to read or edit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardoffload import torch_private
from shardoffload.sharding.parameter import ShardedParameter


def sharded_slots(module: nn.Module) -> list[tuple[dict[str, Any], str, ShardedParameter]]:
    """Each place where a module holds a sharded parameter: a dict, a key, and the parameter."""
    return [
        (parameters, key, parameter)
        for parameters in map(torch_private.parameter_slots, module.modules())
        for key, parameter in parameters.items()
        if isinstance(parameter, ShardedParameter)
    ]


@contextmanager
def summoned(module: nn.Module) -> Iterator[None]:
    """Plain parameters stand in for the sharded ones. Rank 0's values are kept, unless the block raises."""
    slots = [slot for slot in sharded_slots(module) if slot[2].summoned is None]
    stand_ins: dict[ShardedParameter, nn.Parameter] = {}
    at_first = {parameter: (_writes_to(parameter), parameter.requires_grad) for _, _, parameter in slots}
    try:
        with torch.inference_mode(False):
            for parameters, key, parameter in slots:
                if parameter not in stand_ins:
                    stand_ins[parameter] = nn.Parameter(parameter.whole().cpu(), parameter.requires_grad)
                parameters[key] = parameter.summoned = stand_ins[parameter]
        yield
        for parameters, key, parameter in slots:
            if parameters[key] is not parameter.summoned:  # replaced rather than edited
                stand_ins[parameter] = parameters[key]
    finally:
        for parameters, key, parameter in slots:
            parameters[key], parameter.summoned = parameter, None
    if stepped := [each.piece.split.name for each, (writes, _) in at_first.items() if _writes_to(each) != writes]:
        raise RuntimeError(
            f"The shards of '{stepped[0]}' changed while it was summoned, so no edit to whole weights was kept. "
            "Step the optimizer and load checkpoints outside summon_full_params()."
        )
    _write_back(stand_ins)
    for parameter, (_, trainable) in at_first.items():
        if stand_ins[parameter].requires_grad != trainable:
            parameter.requires_grad = not trainable


def _writes_to(parameter: ShardedParameter) -> int:
    return torch_private.version(parameter.shard.weights.stamps[parameter.position])


@torch.no_grad()
def _write_back(stand_ins: dict[ShardedParameter, nn.Parameter]) -> None:
    if not stand_ins:
        return
    ranks = next(iter(stand_ins)).shard.ranks
    reshaped = [old.piece.split.name for old, new in stand_ins.items() if new is None or new.shape != old.shape]
    if reshaped := ranks.meet("leave summon_full_params()", reshaped, lambda mine, theirs: mine or theirs):
        raise RuntimeError(f"'{reshaped[0]}' changed shape, so no edit was kept. Resize a model before wrapping it.")
    for parameter, stand_in in stand_ins.items():
        values = stand_in.detach().to(parameter.device, parameter.dtype).contiguous()
        ranks.broadcast_from_first(values)
        local = values.view(-1)[parameter.span.start : parameter.span.stop]
        # Reading alone must not look like a write to a backward that is still to come.
        changed = not torch.equal(local, parameter.local()) or parameter.position in parameter.shard.weights.unfilled
        if ranks.meet("keep edited weights", changed, max):
            parameter.write_local(local)
