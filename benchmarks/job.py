"""What the launcher asks of the ranks, and what comes back."""

from dataclasses import dataclass

from benchmarks.cases import Case, Device


@dataclass(frozen=True)
class Job:
    case: Case
    system: str
    device: Device
    steps: int  # the timed ones
    warm_up_steps: int = 2  # The first allocates optimizer state, and some systems re-plan in the second.
    memory_steps: int = 2


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    losses: list[float]  # the mean over ranks, from the first warm-up step on
    peak_pss: int  # bytes, summed over ranks
    pss_drift: int  # bytes gained between the start and the end of the timed steps
    peak_device_memory: int | None  # bytes allocated on the fullest GPU


@dataclass(frozen=True)
class Failure:
    reason: str
    refused: bool = False  # The system said that the case is beyond it, which is no fault.


Outcome = Measurement | Failure
