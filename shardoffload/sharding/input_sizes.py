"""How large a model's inputs have been, and how much more memory a larger one may need."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class _Size(NamedTuple):
    elements: int
    longest_dimension: int
    largest_count: int  # such as `max_new_tokens`


class InputSizes:
    """The largest input that each kind of call has had. Training, evaluating and generating are different kinds."""

    def __init__(self) -> None:
        self._largest: dict[Hashable, _Size] = {}

    def growth(self, kind: Hashable, inputs: Sequence[Tensor], counts: Sequence[int]) -> float:
        """Notes the call, and returns at most how many times the memory of the earlier ones it needs."""
        shapes = [each.shape for each in inputs if not each.is_nested]
        longest = max((length for shape in shapes for length in shape), default=0)
        size = _Size(sum(each.numel() for each in inputs), longest, max(counts, default=0))
        largest = self._largest.get(kind)
        self._largest[kind] = _Size(*map(max, size, largest or size))
        if largest is None:
            return math.inf
        ratio = max(now / max(before, 1) for now, before in zip(size, largest, strict=True))
        return max(ratio, 1) ** 2  # Attention's scores grow with the square of the length.


def counts_in(keywords: dict[str, Any]) -> list[int]:
    """The numbers that say how much a method such as `generate` will produce."""
    settings = vars(keywords["generation_config"]) if keywords.get("generation_config") else {}
    given = settings | keywords
    lengths = [given.get(name) or 1 for name in ("max_new_tokens", "max_length")]
    copies = [given.get(name) or 1 for name in ("num_beams", "num_return_sequences")]
    return [int(max(lengths) * max(copies))]


def tokens_in(inputs: Sequence[Tensor]) -> int:
    """How many positions a model computes for: one for each id, or for each row of features."""
    regular = [each for each in inputs if each.ndim and not each.is_nested]
    ids = [each.numel() for each in regular if not each.is_floating_point() and each.ndim <= 2]
    rows = [math.prod(each.shape[:-1]) for each in regular if each.is_floating_point() and each.ndim <= 3]
    return max([*ids, *rows, 1])
