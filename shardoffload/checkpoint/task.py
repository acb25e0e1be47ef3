"""Work whose every step succeeds on all ranks, or raises the same error on all of them."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from shardoffload.comm import Ranks
from shardoffload.errors import CheckpointError
from shardoffload.sharding.agreement import together


@dataclass(frozen=True)
class Task:
    ranks: Ranks
    purpose: str
    path: str | os.PathLike[str]

    def step(self) -> AbstractContextManager[None]:
        """A block that no rank leaves until all know that it succeeded everywhere."""
        return together(self.ranks, self.purpose, self.error)

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        return self.ranks.gather(self.purpose, value)

    def error(self, reasons: str) -> CheckpointError:
        return CheckpointError(f"Could not {self.purpose} ({self.path}). {reasons}")
