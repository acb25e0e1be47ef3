"""What the ranks do as a group, apart from training."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from tqdm import tqdm

from finetuning import JobError
from shardoffload.comm import join_ranks


class Job:
    """Talks over the model's own control channel, so a dead or stuck rank is named here too."""

    def __init__(self, timeout: timedelta, device: Any = None) -> None:
        _, group = join_ranks(device, group=None, timeout=timeout)  # The model will find the same GPU current.
        self.rank, self.ranks = group.rank, group.size
        self.gather: Callable[[str, Any], list[Any]] = group.gather
        self.report_progress: Callable[[], None] = group.report_progress

    def say(self, message: str) -> None:
        if self.rank == 0:
            tqdm.write(message)  # Above the progress bar, if there is one.
            sys.stdout.flush()

    def sum(self, value: float) -> float:
        return sum(self.gather("add up the loss", value))

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        """A JobError or OSError on any rank is a JobError on all. Only one host may lack a file."""
        problem = None
        try:
            yield
        except JobError as error:
            problem = str(error)
        except OSError as error:
            problem = f"Cannot {purpose}: {error}"
        problems = self.gather(purpose, problem)
        for rank, problem in enumerate(problems):
            if problem:
                raise JobError(problem if len(set(problems)) == 1 else f"On rank {rank}: {problem}")

    def on_first_rank(self, purpose: str, action: Callable[[], Any]) -> Any:
        """Every rank waits for `action`, and gets its result or its error."""
        with self.together(purpose):
            result = action() if self.rank == 0 else None
        return self.gather(purpose, result)[0]


class StopSignals:
    """Holds back SIGTERM and SIGUSR1, so that the ranks can finish their step and save."""

    def __init__(self, job: Job, enabled: bool) -> None:
        self._job = job
        self._numbers = (signal.SIGTERM, signal.SIGUSR1) if enabled else ()
        self._received = 0

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._note) for number in self._numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def received_by_any_rank(self) -> int:
        """The signal's number, or 0."""
        return max(self._job.gather("check for signals", self._received))

    def _note(self, number: int, frame: object) -> None:
        self._received = number
