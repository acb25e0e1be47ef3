"""Times shardoffload beside the floor and its peers, on real ranks, and prints them side by side.

Exits with 1 if the floor or one of our systems fails, or if its losses differ from the peers'.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.cases import CASES, CASES_BY_DEVICE, Case
from benchmarks.job import Failure, Job, Outcome
from benchmarks.launch import launch
from benchmarks.report import case_table, summary_table
from benchmarks.results import compare
from benchmarks.systems import CONTENDERS, SYSTEMS

RECORDED_PACKAGES = {"shardoffload", "torch", "transformers", "deepspeed", "fairscale"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog=f"Cases: {', '.join(CASES)}. Systems: {', '.join(SYSTEMS)}.",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--case", nargs="+", action="extend", choices=CASES, metavar="NAME", help="default: device's first"
    )
    which.add_argument("--all", action="store_true", help="every case meant for the device")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, metavar="NAME", help="default: the case's")
    parser.add_argument("--device", choices=CASES_BY_DEVICE, default="cpu", help="default: %(default)s")
    parser.add_argument("--ranks", type=positive, help="default: the case's")
    parser.add_argument("--rounds", type=positive, default=3, help="runs per system (default: %(default)s)")
    parser.add_argument("--steps", type=positive, default=6, help="timed per run (default: %(default)s)")
    parser.add_argument(
        "--interleave", action="store_true", help="alternate single steps in one set of processes, and skip memory"
    )
    parser.add_argument("--timeout", type=positive, default=1200, help="seconds a run (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    parser.add_argument("--verbose", action="store_true", help="show the ranks' output")
    arguments = parser.parse_args(argv)
    if arguments.interleave and arguments.device != "cpu":
        parser.error("--interleave is for the CPU: beside a device, one system's update would run in another's step.")
    return arguments


def chosen_cases(arguments: argparse.Namespace) -> dict[str, Case]:
    for_device = list(CASES_BY_DEVICE[arguments.device])
    names = arguments.case or (for_device if arguments.all else for_device[:1])
    return {name: replace(CASES[name], ranks=arguments.ranks or CASES[name].ranks) for name in names}


def run_rounds(name: str, case: Case, arguments: argparse.Namespace) -> dict[str, list[Outcome]]:
    """Systems take turns within each round, so a slow spell of the machine does not fall on one alone."""
    usual = CONTENDERS if arguments.interleave else [system for system in SYSTEMS if SYSTEMS[system].usual]
    systems = arguments.systems or list(case.only_systems) or [*usual, *case.extra_systems]
    outcomes: dict[str, list[Outcome]] = {system: [] for system in systems}
    for number in range(1, arguments.rounds + 1):
        sound = [system for system in systems if not any(isinstance(each, Failure) for each in outcomes[system])]
        warm_up = Job.warm_up_steps + (arguments.device != "cpu")  # Ours tunes its schedule from two steps' timings.
        jobs = [Job(case, system, arguments.device, arguments.steps, warm_up) for system in sound]
        interleaved = [replace(job, memory_steps=0) for job in jobs]
        for together in [interleaved] if arguments.interleave and jobs else [[job] for job in jobs]:
            for job, outcome in zip(together, launch(together, arguments.timeout, arguments.verbose), strict=True):
                outcomes[job.system].append(outcome)
                status = "failed" if isinstance(outcome, Failure) else f"{median(outcome.step_seconds):.3f} s"
                print(f"{name}, round {number}/{arguments.rounds}, {job.system}: {status}", file=sys.stderr)
    return outcomes


def describe_machine() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "versions": {found.name: found.version for found in distributions() if found.name in RECORDED_PACKAGES},
    }


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    record: dict[str, Any] = {"machine": describe_machine(), "device": arguments.device, "cases": {}}

    def save_record() -> None:
        if arguments.json:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text(json.dumps(record, indent=2, default=asdict) + "\n")

    save_record()  # A path that cannot be written should fail now, not after the first case.
    comparisons = []
    for name, case in chosen_cases(arguments).items():
        outcomes = run_rounds(name, case, arguments)
        comparison = compare(name, case, outcomes)
        comparisons.append(comparison)
        print(f"\n{case_table(comparison)}\n", flush=True)
        record["cases"][name] = {"case": case, "rows": comparison.rows, "rounds": outcomes}
        save_record()
    if summary := summary_table(comparisons):
        print(f"Worst ratio to the floor first\n\n{summary}")
    return 0 if all(comparison.sound for comparison in comparisons) else 1


if __name__ == "__main__":
    sys.exit(main())
