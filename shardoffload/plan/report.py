"""Bytes held, as users see them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from humanfriendly import format_size
from tabulate import tabulate

from shardoffload.plan.placement import Kind, Tier


@dataclass(frozen=True)
class MemoryReport:
    """One rank's bytes by `(tier, kind)`. Gradients and optimizer state are held from their first use.

    `device_memory` and `activation_memory` are the budget that "auto" has chosen, if it has.
    """

    planned: Mapping[tuple[Tier, Kind], int]
    held: Mapping[tuple[Tier, Kind], int]
    device_memory: int | None = None
    activation_memory: int | None = None

    def __str__(self) -> str:
        keys = [(tier, kind) for tier in get_args(Tier) for kind in get_args(Kind)]
        rows = [(*key, self.planned.get(key, 0), self.held.get(key, 0)) for key in keys]
        rows.append(("total", "", sum(self.planned.values()), sum(self.held.values())))
        table = tabulate(
            [(tier, kind, *(format_size(n, binary=True) for n in sizes)) for tier, kind, *sizes in rows if any(sizes)],
            headers=("tier", "kind", "planned", "held"),
            colalign=("left", "left", "right", "right"),
        )
        if self.device_memory is None:
            return table
        return f"{table}\nauto chose device_memory={self.device_memory}, activation_memory={self.activation_memory}"
