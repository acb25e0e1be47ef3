"""Before any optimizer steps sharded parameters, the ranks check that they are about to take the same step."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardoffload.errors import RankError
from shardoffload.sharding import ShardedParameter

# These choose how an optimizer runs on this machine, not what it computes.
_NOT_COMPARED = {"params", "param_names", "foreach", "fused"}


@register_optimizer_step_pre_hook
def _require_the_same_step(optimizer: Optimizer, *_: Any) -> None:
    sharded = _sharded_in(optimizer)
    if not sharded:
        return
    if any(engine.active for engine in {each.engine for each in sharded}):
        raise RuntimeError(
            "The optimizer was stepped inside a forward or backward of its model, where weights are temporary copies. "
            "Step it afterwards, or from register_post_accumulate_grad_hook."
        )
    settings = {
        f"{key} of group {number}": _as_text(value)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in _NOT_COMPARED
    }
    settings["number of gradients"] = str(sum(each.position in each.shard.gradient.present for each in sharded))
    for ranks in dict.fromkeys(each.shard.ranks for each in sharded):
        first, *others = ranks.meet("step the optimizer", [settings], _first_two_that_differ)
        if others:
            key = next(key for key in (*first, *others[0]) if first.get(key) != others[0].get(key))
            raise RankError(
                f"The ranks would take different steps: the {key} is {first.get(key)} on one and "
                f"{others[0].get(key)} on another. Nothing was updated. Give schedulers such as ReduceLROnPlateau the "
                "mean of all ranks' losses, and change settings and gradients on every rank."
            )
        ranks.sequencer.stepping = True


@register_optimizer_step_post_hook
def _end_the_step(optimizer: Optimizer, *_: Any) -> None:
    for ranks in {each.shard.ranks for each in _sharded_in(optimizer)}:
        ranks.sequencer.stepping = False


def _sharded_in(optimizer: Optimizer) -> list[ShardedParameter]:
    return [each for group in optimizer.param_groups for each in group["params"] if type(each) is ShardedParameter]


def _as_text(value: Any) -> str:
    """Numbers to six digits, since hosts may round differently. Other objects may print their address."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    if isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1):
        return f"{float(value):.6g}"
    return value if isinstance(value, str) else type(value).__name__


def _first_two_that_differ(mine: list[dict], theirs: list[dict]) -> list[dict]:
    return [*mine, *(each for each in theirs if each != mine[0])][:2]
