"""What can be told about a call of a model from its arguments and the model's switches, before it runs."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn


def tokens_in(inputs: Sequence[Tensor]) -> int:
    """How many positions a model computes for: one for each id, or for each row of features."""
    regular = [each for each in inputs if each.ndim and not each.is_nested]
    ids = [each.numel() for each in regular if not each.is_floating_point() and each.ndim <= 2]
    rows = [math.prod(each.shape[:-1]) for each in regular if each.is_floating_point() and each.ndim <= 3]
    return max([*ids, *rows, 1])


def counts_in(keywords: Mapping[str, Any]) -> list[int]:
    """The numbers that say how much a method such as `generate` will produce."""
    given = {**getattr(keywords.get("generation_config"), "__dict__", {}), **keywords}
    numbers = {name: value for name, value in given.items() if isinstance(value, int)}
    length = max(numbers.get("max_new_tokens", 1), numbers.get("max_length", 1))
    copies = max(numbers.get("num_beams", 1), numbers.get("num_return_sequences", 1))
    return [length * copies]


def switches(modules: Iterable[nn.Module], parameters: Iterable[Tensor]) -> Hashable:
    """What decides how much a forward keeps for backward: trainable weights, training mode, and checkpointing."""
    flags = (
        bool(value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, bool) and (name == "training" or name.endswith("checkpointing"))
    )
    return bytes(flags), bytes(parameter.requires_grad for parameter in parameters)
