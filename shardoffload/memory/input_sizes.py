"""How large the inputs of each kind of call have been, and how much more memory a larger one may need."""

import math
from collections.abc import Hashable, Sequence

from torch import Tensor

Size = tuple[int, ...]  # measures that the memory of a call grows no faster than


def size_of(inputs: Sequence[Tensor], counts: Sequence[int]) -> Size:
    """Each input is measured apart, so that a large image does not hide a text that grows.

    Attention's scores grow with the square of a length, which is squared here if it may be one.
    """
    measures = [count**2 for count in counts]
    for tensor in inputs:
        longest = 1 if tensor.is_nested else max(tensor.shape, default=1)
        measures += [tensor.numel() ** 2, tensor.numel() * longest]
    return tuple(measures)


class InputSizes:
    """The largest of each measure, for each kind of call."""

    def __init__(self) -> None:
        self._largest: dict[tuple[Hashable, int], Size] = {}

    def note(self, kind: Hashable, size: Size) -> float:
        """Returns at most how many times the memory of the earlier calls this one needs."""
        key = kind, len(size)
        largest = self._largest.get(key)
        self._largest[key] = tuple(map(max, size, largest or size))
        if largest is None:
            return math.inf
        return max([1, *(now / max(before, 1) for now, before in zip(size, largest, strict=True))])
