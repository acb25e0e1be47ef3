"""Work whose every step succeeds on all ranks, or raises the same error on all of them."""

import gc
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardoffload.comm import Ranks
from shardoffload.errors import CheckpointError, RankError

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Task:
    ranks: Ranks
    purpose: str
    path: str | os.PathLike[str]

    def step(self, work: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Runs `work` on each rank, and returns all the results. They must be JSON."""
        outcome, cause = attempt(work, *arguments)
        if isinstance(cause, RankError):
            raise cause
        return self.results(self.ranks.gather(self.purpose, outcome), cause)

    def results(self, outcomes: list[Outcome], cause: Exception | None = None) -> list[Any]:
        failed = defaultdict(list)
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                failed[outcome["error"]].append(f"rank {rank} on {outcome['host']}")
        if failed:
            reasons = "\n".join(f"{reason} [{', '.join(places)}]" for reason, places in failed.items())
            raise CheckpointError(f"Could not {self.purpose} ({self.path}). {reasons}") from cause
        return [outcome["result"] for outcome in outcomes]


def attempt(work: Callable[..., Any], *arguments: Any) -> tuple[Outcome, Exception | None]:
    try:
        return {"result": work(*arguments)}, None
    except Exception as error:
        reason = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        return {"error": reason, "host": socket.gethostname()}, error


@contextmanager
def collector_paused() -> Iterator[None]:
    """A manifest's short-lived objects would set off a full collection, which takes longer than a snapshot."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
