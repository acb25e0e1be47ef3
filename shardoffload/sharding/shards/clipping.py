"""The norm of a model's gradient, from what backward already summed."""

import math
from collections.abc import Iterable, Sequence

from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.norms import global_norm


def gradient_norm(shards: Sequence[Shard], order: float, purpose: str) -> float:
    """The same on every rank. A tied weight is in one bucket, and so counts once."""
    gradients = [shard.gradient for shard in shards if shard.gradient.present]
    power = 1 if order == math.inf else order
    parts = [gradient.norm_part(order) * abs(gradient.scale) ** power for gradient in gradients]
    return global_norm(shards[0].ranks, purpose, parts, order)


def clip(shards: Sequence[Shard], max_norm: float, order: float) -> float:
    if order <= 0 or max_norm < 0:
        raise ValueError(f"Clipping needs max_norm >= 0 and norm_type > 0, not {max_norm} and {order}.")
    norm = gradient_norm(shards, order, f"clip gradients to {max_norm:.6g} in the {order:g}-norm")
    factor = max_norm / (norm + 1e-6)  # as in torch.nn.utils.clip_grad_norm_
    if factor < 1 or math.isnan(norm):
        for shard in shards:
            shard.gradient.scale *= factor if shard.gradient.present else 1
    return norm


def first_non_finite(members: Iterable[tuple[Shard, int]]) -> str | None:
    """The name of a parameter whose gradient is not finite on this rank, not counting the pending scale."""
    for shard, position in members:
        if not shard.gradient.values()[shard.splits[position].in_shard].isfinite().all():
            return shard.splits[position].name
    return None
