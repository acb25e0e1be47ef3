"""What a model is made of, apart from its values."""

from collections.abc import Mapping
from operator import is_
from typing import Any

from torch import Tensor, nn

from shardoffload import torch_private


class Structure:
    """A model's modules and parameters as they are now. Comparing takes a tenth as long as walking it again."""

    def __init__(self, model: nn.Module) -> None:
        getters = torch_private.parameter_slots, torch_private.child_slots
        self._holders = [get(module) for module in model.modules() for get in getters]
        self._then = self._now()

    def is_unchanged(self) -> bool:
        return len(now := self._now()) == len(self._then) and all(map(is_, now, self._then))

    def _now(self) -> list[Any]:
        return [part for holder in self._holders for named in holder.items() for part in named]


def replace_buffers(model: nn.Module, replacements: Mapping[Tensor, Tensor]) -> None:
    """A buffer that several modules share stays shared."""
    for owner in model.modules() if replacements else ():
        for key, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, key, replacements.get(buffer, buffer))
