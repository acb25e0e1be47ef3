"""Whole weights for a while, to read or edit."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload import torch_private
from shardoffload.buckets import digest
from shardoffload.sharding.copies import copies_on_every_rank, gathering_batches, shape_of
from shardoffload.sharding.parameter import ShardedParameter
from shardoffload.sharding.tensors.batches import broadcast_batch

# Stand-ins that something still holds though their block has ended, by id.
_dismissed: WeakValueDictionary[int, Any] = WeakValueDictionary()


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
    at_first = {parameter: (_writes_to(parameter), parameter.requires_grad) for _, _, parameter in slots}
    stand_ins: dict[ShardedParameter, nn.Parameter] = {}
    with torch.inference_mode(False):
        for batch in gathering_batches(at_first):
            for parameter, values in zip(batch, copies_on_every_rank(batch), strict=True):
                stand_ins[parameter] = nn.Parameter(values, at_first[parameter][1])
    # A write through `.data` or NumPy leaves no other trace, and a second copy to compare with may not fit.
    digests = {each: digest(stand_in) for each, stand_in in stand_ins.items() if each.shard.ranks.rank == 0}
    try:
        for parameters, key, parameter in slots:
            parameters[key] = parameter.summoned = stand_ins[parameter]
        yield
        for parameters, key, parameter in slots:
            if parameters[key] is not parameter.summoned:  # replaced rather than edited
                stand_ins[parameter] = parameters[key]
    finally:
        _dismissed.update((id(each.summoned), each.summoned) for each in at_first)
        for parameters, key, parameter in slots:
            parameters[key], parameter.summoned = parameter, None
    if stepped := [each.piece.split.name for each, (writes, _) in at_first.items() if _writes_to(each) != writes]:
        raise RuntimeError(
            f"The shards of '{stepped[0]}' changed while it was summoned, so no edit to whole weights was kept. "
            "Step the optimizer and load checkpoints outside summon_full_params()."
        )
    _write_back(stand_ins, digests)
    for parameter, (_, trainable) in at_first.items():
        if stand_ins[parameter].requires_grad != trainable:
            parameter.requires_grad = not trainable


def _writes_to(parameter: ShardedParameter) -> int:
    return torch_private.version(parameter.shard.weights.versions.of_weights[parameter.position])


def _write_back(stand_ins: dict[ShardedParameter, nn.Parameter], digests: dict[ShardedParameter, int]) -> None:
    """Only what rank 0 changed, since reading must not look like a write to a backward that is still to come."""
    if not stand_ins:
        return
    ranks = next(iter(stand_ins)).shard.ranks
    reshaped = [old.piece.split.name for old, new in stand_ins.items() if new is None or new.shape != shape_of(old)]
    if reshaped := ranks.meet("leave summon_full_params()", reshaped, lambda mine, theirs: mine or theirs):
        raise RuntimeError(f"'{reshaped[0]}' changed shape, so no edit was kept. Resize a model before wrapping it.")

    def values(parameter: ShardedParameter) -> Tensor:
        return stand_ins[parameter].detach().to("cpu", parameter.shard.weights.master.dtype).contiguous()

    def is_new(parameter: ShardedParameter) -> bool:
        unfilled = parameter.position in parameter.shard.weights.unfilled
        return unfilled or digest(values(parameter)) != digests[parameter]

    changed = ranks.meet("keep edited weights", [is_new(each) for each in digests])  # Rank 0's list.
    for batch in gathering_batches(compress(stand_ins, changed)):
        wholes = [values(each).to(each.shard.weights.master.device) for each in batch]
        broadcast_batch(ranks.broadcast_from_first, wholes, sending=ranks.rank == 0)
        for parameter, whole in zip(batch, wholes, strict=True):
            span = parameter.piece.split.span
            parameter.piece.store(whole.view(-1)[span.start : span.stop])


@register_optimizer_step_pre_hook
def _refuse_dismissed_stand_ins(optimizer: Optimizer, *_: Any) -> None:
    """One that has a gradient has become part of some plain model, and may be trained there."""
    held = (each for group in optimizer.param_groups for each in group["params"])
    if _dismissed and any(id(each) in _dismissed and each.requires_grad and each.grad is None for each in held):
        raise RuntimeError(
            "This optimizer was built inside summon_full_params(), so it holds copies that the model no longer "
            "uses, and would train nothing. Build it outside."
        )
