"""Where a step's time and bytes go."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from humanfriendly import format_size
from tabulate import tabulate

from shardoffload import torch_private

Wait = Literal["gather", "reduce", "copy", "update", "agree"]
Route = Literal["sent", "to_device", "to_host"]


@dataclass(frozen=True)
class StepSummary:
    """One rank's time in seconds, as the host saw it, and its traffic in bytes."""

    seconds: dict[str, float]
    bytes: dict[str, int]

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        times = [(name, f"{seconds:.3f} s", f"{seconds / total:.0%}") for name, seconds in self.seconds.items()]
        traffic = [(name, format_size(count, binary=True), "") for name, count in self.bytes.items()]
        return tabulate(times + traffic, tablefmt="plain", colalign=("left", "right", "right"))


class Meter:
    """Adds up the time that training waits for the library. Whatever is left is compute."""

    def __init__(self) -> None:
        self._open = threading.local()
        self._restart()

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self.traffic: Counter[Route] = Counter()

    @contextmanager
    def waiting(self, reason: Wait) -> Iterator[None]:
        """Charges the block's time to `reason`, less what inner blocks charge to theirs."""
        outer = getattr(self._open, "reason", None)
        self._open.reason = reason
        start = time.perf_counter()
        named = torch.profiler.record_function if torch_private.profiling() else nullcontext
        try:
            with named(f"shardoffload::{reason}"):
                yield
        finally:
            elapsed = time.perf_counter() - start
            self._seconds[reason] += elapsed
            self._open.reason = outer
            if outer:
                self._seconds[outer] -= elapsed

    def read(self) -> StepSummary:
        """Everything since the last reading."""
        waits = {reason: self._seconds[reason] for reason in get_args(Wait)}
        compute = time.perf_counter() - self._started - sum(waits.values())
        traffic = {route: self.traffic[route] for route in get_args(Route)}
        self._restart()
        return StepSummary({"compute": compute, **waits}, traffic)
