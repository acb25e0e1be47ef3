"""One rank of a launch. Its argument is the directory that holds the jobs and receives the outcome."""

import gc
import os
import pickle
import sys
import time
from contextlib import suppress
from copy import deepcopy
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.job import Failure, Job, Measurement, Outcome
from benchmarks.launch import JOB_FILE, OUTCOME_FILE
from benchmarks.memory import peak_pss_during, summed_pss
from benchmarks.models import build_batches, build_model
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import BaseRunner, Setting, Unsupported


def join_ranks(job: Job) -> torch.device:
    if job.device != "cuda":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl")  # Offloaded gradients' norms are reduced on the host.
    return device


def run_jobs(jobs: list[Job], device: torch.device, directory: Path) -> list[Outcome]:
    """The jobs differ only in their system."""
    setting = Setting(jobs[0].case, device, simulate_device=jobs[0].device == "simulated", scratch=directory)
    model, runners, outcomes = build_model(setting.case, device), {}, {}
    for job in jobs:
        try:
            runners[job] = SYSTEMS[job.system].start(model if job is jobs[-1] else deepcopy(model), setting)
        except Unsupported as error:
            outcomes[job] = Failure(str(error), refused=True)
    del model
    outcomes.update(zip(runners, measure(list(runners.values()), jobs[0], device), strict=True))
    return [outcomes[job] for job in jobs]


def measure(runners: list[BaseRunner], job: Job, device: torch.device) -> list[Measurement]:
    """The systems take turns step by step."""
    on_gpu = device.type == "cuda"
    observers = dist.new_group(backend="gloo")  # Keeps our own messages out of the systems' way.

    def from_all_ranks(value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=observers)
        return values

    def time_when_all_are_done() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        dist.barrier(observers)
        return time.perf_counter()

    total_steps = job.warm_up_steps + job.steps + job.memory_steps
    batches = iter(build_batches(job.case, total_steps, dist.get_rank(), device))
    losses: list[float] = []

    def run(steps: int) -> list[float]:
        # Steps are timed end to end with no gaps, so work that one leaves running is paid for by the next.
        times = [time_when_all_are_done()]
        for batch in islice(batches, steps):
            for runner in runners:
                losses.append(runner.step(batch).item())
                times.append(time_when_all_are_done())
        return [end - start for start, end in pairwise(times)]

    pids = from_all_ranks(os.getpid())
    watched = pids if dist.get_rank() == 0 and job.memory_steps else []  # One reader is enough.

    gc.collect()  # What wrapping left behind is not the cost of a step.
    run(job.warm_up_steps)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    pss_before = summed_pss(watched)
    step_seconds = run(job.steps)
    pss_drift = summed_pss(watched) - pss_before
    peak_pss = peak_pss_during(lambda: run(job.memory_steps), watched)
    peak_device_memory = max(from_all_ranks(torch.cuda.max_memory_allocated())) if on_gpu else None

    mean_losses = [fmean(of_step) for of_step in zip(*from_all_ranks(losses), strict=True)]
    turns = [slice(turn, None, len(runners)) for turn in range(len(runners))]
    return [Measurement(step_seconds[own], mean_losses[own], peak_pss, pss_drift, peak_device_memory) for own in turns]


def publish(outcome: list[Outcome] | Failure, directory: Path) -> None:
    """The first outcome stands: once one rank has failed, the others only report losing it."""
    draft = directory / f"draft-{os.getpid()}"
    draft.write_bytes(pickle.dumps(outcome))
    with suppress(FileExistsError):
        os.link(draft, directory / OUTCOME_FILE)


def main(directory: Path) -> None:
    try:
        jobs = pickle.loads((directory / JOB_FILE).read_bytes())
        device = join_ranks(jobs[0])
        outcomes = run_jobs(jobs, device, directory)
    except Exception as error:
        publish(Failure(f"{type(error).__name__}: {error}"), directory)
        raise
    if dist.get_rank() == 0:
        publish(outcomes, directory)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
