"""One rank of a launch. Its argument is the directory that holds the jobs and receives the outcome."""

import gc
import os
import pickle
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.job import Failure, Job, Measurement
from benchmarks.launch import JOB_FILE, OUTCOME_FILE
from benchmarks.memory import peak_pss_during, summed_pss
from benchmarks.models import build_batches, build_model
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import Setting


def join_ranks(job: Job) -> torch.device:
    if job.device != "cuda":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl")  # Offloaded gradients' norms are reduced on the host.
    return device


def measure(job: Job, device: torch.device, directory: Path) -> Measurement:
    gc.collect()  # An earlier job's model
    on_gpu = device.type == "cuda"
    observers = dist.new_group(backend="gloo")  # Keeps our own messages out of the system's way.

    def from_all_ranks(value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=observers)
        return values

    def time_when_all_are_done() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        dist.barrier(observers)
        return time.perf_counter()

    setting = Setting(job.case, device, simulate_device=job.device == "simulated", scratch=directory)
    runner = SYSTEMS[job.system].start(build_model(job.case, device), setting)
    total_steps = job.warm_up_steps + job.steps + job.memory_steps
    batches = iter(build_batches(job.case, total_steps, dist.get_rank(), device))
    losses: list[float] = []

    def run(steps: int) -> list[float]:
        # Steps are timed end to end with no gaps, so work that one leaves running is paid for by the next.
        times = [time_when_all_are_done()]
        for _ in range(steps):
            losses.append(runner.step(next(batches)).item())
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

    return Measurement(
        step_seconds=step_seconds,
        losses=[fmean(of_step) for of_step in zip(*from_all_ranks(losses), strict=True)],
        peak_pss=peak_pss,
        pss_drift=pss_drift,
        peak_device_memory=max(from_all_ranks(torch.cuda.max_memory_allocated())) if on_gpu else None,
    )


def publish(outcome: list[Measurement] | Failure, directory: Path) -> None:
    """The first outcome stands: once one rank has failed, the others only report losing it."""
    draft = directory / f"draft-{os.getpid()}"
    draft.write_bytes(pickle.dumps(outcome))
    with suppress(FileExistsError):
        os.link(draft, directory / OUTCOME_FILE)


def main(directory: Path) -> None:
    try:
        jobs = pickle.loads((directory / JOB_FILE).read_bytes())
        device = join_ranks(jobs[0])
        measurements = [measure(job, device, directory) for job in jobs]
    except Exception as error:
        publish(Failure(f"{type(error).__name__}: {error}"), directory)
        raise
    if dist.get_rank() == 0:
        publish(measurements, directory)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
