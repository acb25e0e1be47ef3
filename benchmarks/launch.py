"""Runs jobs on fresh ranks under torchrun, and turns any way they can end into outcomes."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.job import Failure, Job, Outcome

JOB_FILE = "job.pickle"
OUTCOME_FILE = "outcome.pickle"

REPOSITORY = Path(__file__).resolve().parent.parent
POLL_SECONDS = 0.2
MEMORY_RESERVE_BYTES = 2**30
# Systems that share a process share malloc, so this keeps ours from changing its settings for the others.
_SHARED_ALLOCATOR = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "")}


def launch(jobs: list[Job], timeout_seconds: float, verbose: bool = False) -> list[Outcome]:
    """Jobs of one case that are launched together share their processes, unless one of them fails."""
    outcome = _launch_together(jobs, timeout_seconds, verbose)
    if not isinstance(outcome, Failure):
        return list(outcome)
    return [outcome] if len(jobs) == 1 else [launch([job], timeout_seconds, verbose)[0] for job in jobs]


def _launch_together(jobs: list[Job], timeout_seconds: float, verbose: bool) -> list[Outcome] | Failure:
    with tempfile.TemporaryDirectory(prefix="shardoffload-benchmark-") as name:
        directory = Path(name)
        (directory / JOB_FILE).write_bytes(pickle.dumps(jobs))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        output = sys.stderr if verbose else subprocess.DEVNULL
        process = subprocess.Popen(
            [*torchrun, f"--nproc-per-node={jobs[0].case.ranks}", "-m", "benchmarks.worker", name],
            cwd=REPOSITORY,
            env=_environment(jobs[0]) | (_SHARED_ALLOCATOR if len(jobs) > 1 else {}),
            stdout=output,
            stderr=output,
        )
        try:
            if failure := _supervise(process, timeout_seconds):
                return failure
        finally:
            process.terminate()  # torchrun passes it on to the ranks.
            process.wait()
        if not (directory / OUTCOME_FILE).exists():
            return Failure("a rank died without a Python error; --verbose shows its output")
        return pickle.loads((directory / OUTCOME_FILE).read_bytes())


def _environment(job: Job) -> dict[str, str]:
    # torchrun's default of one thread would starve every system's host optimizer on a larger machine.
    threads = max(1, len(os.sched_getaffinity(0)) // job.case.ranks)
    # DeepSpeed looks for ninja on the PATH, and the virtual environment need not be activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    # It would also take a GPU that it finds, even in a CPU run.
    hidden_gpus = {} if job.device == "cuda" else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return {"OMP_NUM_THREADS": str(threads), **os.environ, "PATH": path, **hidden_gpus}


def _supervise(process: subprocess.Popen[bytes], timeout_seconds: float) -> Failure | None:
    """Waits for the job to end, or says why it must be stopped."""
    deadline = time.monotonic() + timeout_seconds
    while process.poll() is None:
        if time.monotonic() > deadline:
            return Failure(f"not finished after {timeout_seconds:g} s; --timeout allows more")
        # Some cases are too large for some systems, and the out-of-memory killer may pick a bystander.
        if psutil.virtual_memory().available < MEMORY_RESERVE_BYTES:
            return Failure("out of host memory")
        time.sleep(POLL_SECONDS)
    return None
