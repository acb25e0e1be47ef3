"""Shares out the work of `torch.optim.Muon`, which every rank would otherwise repeat on the host.

Orthogonalizing needs a whole matrix, and costs far more than the rest of the step. So each matrix gets
one owner, which does it on its compute device. The momentum and the weights are updated as shards.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload import torch_private
from shardoffload.sharding import ShardedParameter, ShardedTensor
from shardoffload.sharding.tensors.owners import transform_on_owners


class _Matrix(NamedTuple):
    weight: ShardedParameter
    gradient: Tensor
    momentum: Tensor


@register_optimizer_step_pre_hook
def _take_over_sharded_matrices(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if type(optimizer) is torch.optim.Muon:  # A subclass may do other arithmetic.
        torch_private.divert_muon(optimizer, ShardedParameter, _step)


def deal(costs: Sequence[int], owners: int) -> Iterator[list[list[int]]]:
    """Rounds in which each owner gets a hand of indices. No hand costs more than its round's dearest item."""
    waiting = sorted(range(len(costs)), key=costs.__getitem__)
    while waiting:
        hands: list[list[int]] = [[] for _ in range(owners)]
        dearest = costs[waiting[-1]]
        for hand in hands:
            room = dearest
            while waiting and costs[waiting[-1]] <= room:
                hand.append(waiting.pop())
                room -= costs[hand[-1]]
        yield hands


def _step(group: dict[str, Any], diverted: list[tuple[Any, Tensor, Tensor]]) -> None:
    def orthogonalize(whole: Tensor) -> Tensor:
        return torch_private.orthogonalize(whole, group["ns_coefficients"], group["ns_steps"], group["eps"])

    for ranks in dict.fromkeys(weight.shard.ranks for weight, _, _ in diverted):
        matrices = [_Matrix(*each) for each in diverted if each[0].shard.ranks is ranks]
        for hands in deal([each.weight.numel() * min(each.weight.shape) for each in matrices], ranks.shard_size):
            updates = {index: _next_direction(matrices[index], group) for hand in hands for index in hand}
            transform_on_owners(ranks, [[updates[index] for index in hand] for hand in hands], orthogonalize)
            for index, update in updates.items():
                _descend(matrices[index].weight, update, group)


def _next_direction(matrix: _Matrix, group: dict[str, Any]) -> ShardedTensor:
    """In bfloat16, as orthogonalizing would cast it anyway."""
    matrix.momentum.lerp_(matrix.gradient, 1 - group["momentum"])
    direction = matrix.gradient.lerp(matrix.momentum, group["momentum"]) if group["nesterov"] else matrix.momentum
    like_its_weight: Any = matrix.gradient.bfloat16()  # A momentum from before wrapping is whole.
    return like_its_weight.copy_(direction)


def _descend(weight: Tensor, update: Tensor, group: dict[str, Any]) -> None:
    lr = float(group["lr"])
    weight.mul_(1 - lr * group["weight_decay"])
    weight.add_(update, alpha=-torch_private.muon_learning_rate(lr, group["adjust_lr_fn"], weight.shape))
