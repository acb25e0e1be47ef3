"""Refuses a forward that would quietly compute on the wrong weights."""

from torch import nn

from shardoffload.offload.structure import Structure
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.summon import sharded_slots


class Readiness:
    def __init__(self, module: nn.Module, shards: list[Shard]) -> None:
        self._module = module
        self._shards = shards
        self._slots = sharded_slots(module)
        self._passed_with: Structure | None = None

    def check(self) -> None:
        if not (self._passed_with and self._passed_with.is_unchanged()):
            self._require_own_parameters()
            self._require_values()
            self._passed_with = Structure(self._module)

    def _require_own_parameters(self) -> None:
        if any(parameter.summoned is not None for _, _, parameter in self._slots):
            raise RuntimeError("Call the model outside summon_full_params(). Forward and generate() do not need it.")
        sharded = {parameter for _, _, parameter in self._slots}
        strangers = [each.piece.split.name for holder, key, each in self._slots if holder.get(key) is not each]
        strangers += [name for name, each in self._module.named_parameters() if each not in sharded]
        if strangers:
            raise RuntimeError(
                f"'{strangers[0]}' was added or replaced after wrapping, so the ranks would not train it together. Add "
                "adapters, resize embeddings and tie weights before wrapping, and change values with load_state_dict()."
            )

    def _require_values(self) -> None:
        empty = [shard.splits[position].name for shard in self._shards for position in sorted(shard.weights.unfilled)]
        empty += [name for name, buffer in self._module.named_buffers() if buffer.is_meta]
        if empty:
            raise RuntimeError(
                f"{len(empty)} tensors, such as {empty[:3]}, were built on the meta device and have no values. Load "
                "them with load_checkpoint() or load_state_dict(), assign the buffers, or use from_pretrained()."
            )
