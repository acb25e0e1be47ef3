"""Work on whole tensors that is shared out among the ranks, instead of repeated by each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardoffload.comm import Ranks
from shardoffload.sharding.tensors.tensor import ShardedTensor


def transform_on_owners(
    ranks: Ranks, hands: Sequence[Sequence[ShardedTensor]], transform: Callable[[Tensor], Tensor]
) -> None:
    """Sets each tensor in `hands[n]` to `transform` of it, as computed on the device of shard rank `n`."""
    tensors, mine = [tensor for hand in hands for tensor in hand], hands[ranks.shard_rank]
    held = torch.cat([tensor.local().to(ranks.device) for tensor in tensors])  # They may rest on different tiers.
    held_for_owner = [sum(len(tensor.span) for tensor in hand) for hand in hands]
    lengths = [[len(tensor.piece.split.span_on(rank)) for tensor in mine] for rank in range(ranks.shard_size)]
    owned_from_rank = list(map(sum, lengths))

    owned = ranks.all_to_all(f"share out '{tensors[0].piece.split.name}'", held, held_for_owner, owned_from_rank)
    by_rank = map(Tensor.split, owned.split(owned_from_rank), lengths) if mine else ()
    for tensor, pieces in zip(mine, zip(*by_rank, strict=True), strict=True):
        result = transform(torch.cat(pieces).view(tensor.shape))
        for piece, values in zip(pieces, result.reshape(-1).split(list(map(len, pieces))), strict=True):
            piece.copy_(values)
    held = ranks.all_to_all("collect what was shared out", owned, owned_from_rank, held_for_owner)

    for tensor, values in zip(tensors, held.split([len(tensor.span) for tensor in tensors]), strict=True):
        tensor.write_local(values)
