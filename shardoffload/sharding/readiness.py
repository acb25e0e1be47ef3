"""Refuses a forward that would quietly compute on the wrong weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

from shardoffload.sharding.shard import Shard
from shardoffload.sharding.summon import sharded_slots


class _Registrations:
    """Counts changes to any module's structure, so that an unchanged model is not walked every step."""

    count = 0

    @classmethod
    def note(cls, *_: Any) -> None:
        cls.count += 1


torch_modules.register_module_parameter_registration_hook(_Registrations.note)
torch_modules.register_module_module_registration_hook(_Registrations.note)


class Readiness:
    def __init__(self, module: nn.Module, shards: list[Shard]) -> None:
        self._module = module
        self._shards = shards
        self._slots = sharded_slots(module)
        self._checked_at = -1
        self._summoned = 0

    @contextmanager
    def summoning(self) -> Iterator[None]:
        self._summoned += 1
        try:
            yield
        finally:
            self._summoned -= 1

    def check(self) -> None:
        if self._summoned:
            raise RuntimeError("Call the model outside summon_full_params(). Forward and generate() do not need it.")
        for parameters, key, parameter in self._slots:
            if parameters.get(key) is not parameter:  # as by torch.func.functional_call, which no hook sees
                raise _not_ours(parameter.piece.split.name)
        if self._checked_at == _Registrations.count:
            return
        sharded = {parameter for shard in self._shards for parameter in shard.parameters}
        for name, each in self._module.named_parameters():
            if each not in sharded:
                raise _not_ours(name)
        empty = [shard.splits[position].name for shard in self._shards for position in sorted(shard.weights.unfilled)]
        empty += [name for name, buffer in self._module.named_buffers() if buffer.is_meta]
        if empty:
            raise RuntimeError(
                f"{len(empty)} tensors, such as {empty[:3]}, were built on the meta device and have no values. Load "
                "them with load_checkpoint() or load_state_dict(), assign the buffers, or use from_pretrained()."
            )
        self._checked_at = _Registrations.count


def _not_ours(name: str) -> RuntimeError:
    return RuntimeError(
        f"'{name}' was added or replaced after wrapping, so the ranks would not train it together. Add adapters, "
        "resize embeddings and tie weights before wrapping, and change values with load_state_dict()."
    )
