"""Reduces one case's rounds to a row of figures for each system."""

from dataclasses import dataclass
from math import inf, isfinite
from statistics import median

from benchmarks.cases import Case
from benchmarks.job import Failure, Measurement, Outcome
from benchmarks.systems import FLOOR, SYSTEMS

# Relative. Systems sum in different orders, and in bf16 they also round at different places.
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 2e-2}
# Rounding differences grow as training goes on, while a wrong update shows at once.
COMPARED_STEPS = 6


@dataclass(frozen=True)
class Row:
    system: str
    seconds: float  # the median over rounds of each round's median step
    fastest_round: float
    slowest_round: float
    peak_pss: int  # memory figures are the worst round's
    pss_drift: int
    peak_device_memory: int | None
    loss_gap: float | None  # None when there is nothing to compare with


@dataclass(frozen=True)
class Comparison:
    name: str
    case: Case
    rows: dict[str, Row]
    failures: dict[str, Failure]

    def with_role(self, role: str) -> list[Row]:
        return [row for row in self.rows.values() if SYSTEMS[row.system].role == role]

    def loss_disagrees(self, row: Row) -> bool:
        return row.loss_gap is not None and row.loss_gap > LOSS_TOLERANCE[self.case.dtype]

    @property
    def sound(self) -> bool:
        """Peers may fail or stray; the floor and our own systems may not."""
        wrong = [system for system, failure in self.failures.items() if not failure.refused]
        wrong += [row.system for row in self.rows.values() if self.loss_disagrees(row)]
        return not any(SYSTEMS[system].role in ("floor", "ours") for system in wrong)


def compare(name: str, case: Case, outcomes: dict[str, list[Outcome]]) -> Comparison:
    failures = {
        system: outcome for system, rounds in outcomes.items() for outcome in rounds if isinstance(outcome, Failure)
    }
    measured = {
        system: [outcome for outcome in rounds if isinstance(outcome, Measurement)]
        for system, rounds in outcomes.items()
        if system not in failures
    }
    rows = {system: _row(system, rounds, _loss_gap(system, case, measured)) for system, rounds in measured.items()}
    return Comparison(name, case, rows, failures)


def _row(system: str, rounds: list[Measurement], loss_gap: float | None) -> Row:
    seconds = [median(run.step_seconds) for run in rounds]
    device_peaks = [run.peak_device_memory for run in rounds if run.peak_device_memory is not None]
    return Row(
        system=system,
        seconds=median(seconds),
        fastest_round=min(seconds),
        slowest_round=max(seconds),
        peak_pss=max(run.peak_pss for run in rounds),
        pss_drift=max(run.pss_drift for run in rounds),
        peak_device_memory=max(device_peaks, default=None),
        loss_gap=loss_gap,
    )


def _loss_gap(system: str, case: Case, measured: dict[str, list[Measurement]]) -> float | None:
    """The largest relative distance from the median loss of the peers, or of whatever else ran."""
    others = [other for other in measured if other != system]
    if case.task == "train" and system != FLOOR:  # The floor never updates: only its first loss counts.
        others = [other for other in others if other != FLOOR]
    # Our variants share code, so they must not outvote the peers.
    others = [other for other in others if SYSTEMS[other].role != "ours"] or others
    if not others:
        return None
    steps = 1 if case.task == "train" and system == FLOOR else COMPARED_STEPS
    curves = [measured[other][0].losses[:steps] for other in others]
    expected = [median(losses) for losses in zip(*curves, strict=True)]
    gaps = [
        abs(loss - wanted) / max(abs(wanted), 1e-12)
        for run in measured[system]
        for loss, wanted in zip(run.losses[:steps], expected, strict=True)
    ]
    return max(gaps) if all(map(isfinite, gaps)) else inf
