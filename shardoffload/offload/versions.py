"""Tells which of a bucket's weights have been written."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardoffload import torch_private


class VersionCounters:
    """The version counters of one bucket's members, each in the form of a tensor that shares it.

    Every copy of a weight shares `of_weights`, so that backward notices a write as it does on a plain model. A write
    through `.data` is one that backward must not notice, so it is counted apart.
    """

    def __init__(self, of_weights: Sequence[Tensor]) -> None:
        self.of_weights = of_weights
        self._of_data: dict[int, Tensor] = {}

    def of_data(self, position: int) -> Tensor:
        if position not in self._of_data:
            with torch.inference_mode(False):
                self._of_data[position] = torch.empty(0, device="cpu")
        return self._of_data[position]

    def read(self) -> list[int]:
        """How often each member has been written, in either way."""
        counts = list(map(torch_private.version, self.of_weights))
        for position, counter in self._of_data.items():
            counts[position] += torch_private.version(counter)
        return counts
