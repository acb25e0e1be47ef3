"""The norm of a model's gradient, from what backward already summed."""

import math
from collections.abc import Iterable, Sequence

import torch

from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.norms import global_norm


def gradient_norm(shards: Sequence[Shard], order: float, purpose: str) -> float:
    """The same on every rank. A tied weight is in one bucket, and so counts once."""
    parts = [shard.gradient.norm_part(order) for shard in shards if shard.gradient.present]
    norm = global_norm(shards[0].ranks, purpose, parts, order)
    if shards[0].beside_accelerator and all(shard.weights.master.dtype.itemsize <= 4 for shard in shards):
        return torch.tensor(norm, dtype=torch.float32, device="cpu").item()  # See Note [Sums of squares].
    return norm


def clip(shards: Sequence[Shard], max_norm: float, order: float) -> float:
    if order <= 0 or max_norm < 0:
        raise ValueError(f"Clipping needs max_norm >= 0 and norm_type > 0, not {max_norm} and {order}.")
    norm = gradient_norm(shards, order, f"clip gradients to {max_norm:.6g} in the {order:g}-norm")
    factor = max_norm / (norm + 1e-6)  # as in torch.nn.utils.clip_grad_norm_
    if factor < 1 or math.isnan(norm):
        for shard in shards:
            shard.gradient.multiply(factor)
    return norm


def first_non_finite(members: Iterable[tuple[Shard, int]]) -> str | None:
    """The name of a parameter whose gradient is not finite on this rank, not counting the pending scale."""
    for shard, position in members:
        if not shard.gradient.slab().read()[shard.splits[position].in_shard].isfinite().all():
            return shard.splits[position].name
    return None
