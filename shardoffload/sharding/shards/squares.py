"""The sums of squares that are taken while a gradient lands, so that its norm costs no pass of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shardoffload.memory import Event
from shardoffload.meter import Meter


@dataclass
class SquareSums:
    """Those of a whole shard, or of each of its members. They may still be on their way."""

    terms: Sequence[Sequence[Tensor]]  # for each range, scalars on the host that add up to its sum
    ready: Sequence[Event] = ()

    def of_range(self, number: int, meter: Meter) -> float:
        """Waits for the sums, but not for the gradient's own copy to the host."""
        for event in self.ready:
            with meter.waiting("copy"):
                event.synchronize()
        self.ready = ()
        return math.fsum(map(float, self.terms[number]))  # `fsum` gives the same in whatever order tiles ended.

    def total(self, meter: Meter) -> float:
        return math.fsum(self.of_range(number, meter) for number in range(len(self.terms)))
