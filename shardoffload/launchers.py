"""Reads from the environment how this process was started, and where its fellow ranks meet.

It promises that a process which is one of several never passes for a single rank: the result is a whole
description, or a `ValueError` that names the variables at fault. docs/clusters.md lists the rules.
"""

import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass

import psutil

INDEPENDENT = "SHARDOFFLOAD_INDEPENDENT"
IF_INDEPENDENT = f"If the processes are meant to train on their own, set {INDEPENDENT}=1."

_TORCHRUN_PORT = 29500
_DERIVED_PORTS = range(20000, 29000)  # below torchrun's ports, and below those that Linux hands out by itself
_LAST_ORDINARY_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell above it.


@dataclass(frozen=True)
class Launcher:
    """A program that starts several processes, and the variables in which it tells each one its place."""

    name: str
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""


_TORCHRUN = Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SRUN = Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
# These start their daemons with srun, so the ranks inherit Slurm variables that describe the daemons.
_MPI_LAUNCHERS = [
    Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Launcher(
        "mpirun_rsh",
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
    ),
]
# srun may set the PMI variables too, so these count only outside its steps.
_OTHER_LAUNCHERS = [
    Launcher("flux run", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    Launcher("a PMI launcher", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
]
_RANKS_WITHOUT_A_SIZE = ["PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"]


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    launcher: Launcher
    rank: int
    size: int

    def __str__(self) -> str:
        return f"{self.launcher.name} started {self.size} processes ({self.launcher.size}={self.size})"


def read_launch() -> Launch | None:
    """The job that this process must join, or `None` if it is a single rank."""
    if _is_independent():
        return None
    rank = _number("RANK")
    size = _number("WORLD_SIZE")
    launch: Launch | None
    if rank is not None and size is not None:
        launch = _read(_TORCHRUN)
        # A launcher may start a torchrun on each host, but values that a script exported must cover all its tasks.
        if not started_by_torchrun() and (tasks := _read_tasks()) and tasks.size > size:
            raise _contradiction(tasks, "WORLD_SIZE")
    elif launch := _read_tasks():
        for name, value, expected in ("RANK", rank, launch.rank), ("WORLD_SIZE", size, launch.size):
            if value not in (None, expected):
                raise _contradiction(launch, name)
    else:
        _refuse_partial_variables()
    return launch if launch and launch.size > 1 else None


def require_all_processes_used(framework: str, used: int, remedy: str) -> None:
    """Refuses a framework that makes the process group itself, and knows of fewer processes than were started."""
    if _is_independent():
        return
    size = _number("WORLD_SIZE") or 1
    tasks = None if started_by_torchrun() else _read_tasks()
    if tasks and tasks.size > used:
        started = str(tasks)
    elif size > used:
        started = f"{size} processes were started (WORLD_SIZE={size})"
    else:
        return
    raise ValueError(
        f"{started}, but {framework} counts {used}, so they would not train together. {remedy} {IF_INDEPENDENT}"
    )


def local_rank() -> int | None:
    """This process's number on its host, if its launcher gives one. Independent processes have one too."""
    if (number := _number("LOCAL_RANK")) is not None:
        return number
    launcher = _find_task_launcher()
    return _number(launcher.local_rank) if launcher else None


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def started_as_task() -> bool:
    """Whether srun, mpirun or the like started this process, with no torchrun in between."""
    return not started_by_torchrun() and _find_task_launcher() is not None


def meeting_point(launch: Launch) -> tuple[str, int]:
    """The host and port of rank 0's store. `MASTER_ADDR` and `MASTER_PORT` win over what is derived."""
    host = os.environ.get("MASTER_ADDR")
    port = _number("MASTER_PORT")
    if port is not None and not 0 < port < 2**16:
        raise ValueError(f"MASTER_PORT={port} is not a port. Choose one from 1 to 65535, such as {_TORCHRUN_PORT}.")
    if launch.launcher is _SRUN:
        host = host or _first_host_of_step()
        port = port or _port_for(job_name(launch))
    elif launch.launcher is not _TORCHRUN:
        if _number(launch.launcher.local_size) == launch.size:
            host = host or "localhost"
            port = port or _port_for(_launching_process(launch.launcher))
        elif host:
            port = port or _TORCHRUN_PORT
    if not host or not port:
        missing = " and ".join(name for name, value in [("MASTER_ADDR", host), ("MASTER_PORT", port)] if not value)
        raise ValueError(
            f"{launch}, but they cannot find each other without {missing}. Give every process rank 0's host in "
            f"MASTER_ADDR and a free port in MASTER_PORT, or start them with torchrun. {IF_INDEPENDENT}"
        )
    return host, port


def job_name(launch: Launch) -> str:
    """Tells Slurm's steps apart, should two of them come to the same port. Empty under other launchers."""
    if launch.launcher is not _SRUN:
        return ""
    return f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"


def _is_independent() -> bool:
    value = os.environ.get(INDEPENDENT, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{INDEPENDENT}={value!r} is not understood. Set it to 1, or leave it unset.")
    return value == "1"


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text or (name == "LOCAL_RANK" and text == "-1"):  # transformers' way to say that there is none
        return None
    if not text.isdecimal():
        raise ValueError(f"{name}={text!r} is not a whole number. Correct it, or unset it.")
    return int(text)


def _read(launcher: Launcher) -> Launch:
    rank = _number(launcher.rank)
    size = _number(launcher.size)
    if rank is None:
        raise _incomplete(launcher.size, launcher.rank)
    if size is None:
        raise _incomplete(launcher.rank, launcher.size)
    if rank >= size:
        raise ValueError(f"{launcher.rank}={rank} must be less than {launcher.size}={size}. Correct one of them.")
    return Launch(launcher, rank, size)


def _read_tasks() -> Launch | None:
    """The processes that a launcher other than torchrun started."""
    launcher = _find_task_launcher()
    if launcher is _SRUN and _is_slurm_shell():
        return None
    return _read(launcher) if launcher else None


def _find_task_launcher() -> Launcher | None:
    for launcher in _MPI_LAUNCHERS:
        if os.environ.get(launcher.local_rank) and os.environ.get(launcher.rank):
            return launcher
    # A batch script has SLURM_NTASKS and a SLURM_PROCID of 0 as well, but only srun sets the step's variables.
    if os.environ.get(_SRUN.size) or _number(_SRUN.rank):
        return _SRUN
    others = [*_OTHER_LAUNCHERS, *_MPI_LAUNCHERS]
    return next((each for each in others if os.environ.get(each.rank) or os.environ.get(each.size)), None)


def _is_slurm_shell() -> bool:
    """Whether the step is a shell that someone types into, so that no other task runs this command."""
    if (_number("SLURM_STEP_ID") or 0) > _LAST_ORDINARY_STEP:
        return True
    task = _number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" in os.environ and task:
        with suppress(psutil.Error):
            # `srun --pty bash -l` has only options, where `srun --pty python train.py` has something to run.
            return all(argument.startswith("-") for argument in psutil.Process(task).cmdline()[1:])
    return False


def _refuse_partial_variables() -> None:
    """Raises if some variable speaks of other processes, although no launcher's are complete."""
    if _number("WORLD_SIZE") not in (None, 1):
        raise _incomplete("WORLD_SIZE", "RANK")
    if _number("RANK") is not None:
        raise _incomplete("RANK", "WORLD_SIZE")
    if _number("LOCAL_RANK"):
        raise _incomplete("LOCAL_RANK", "RANK")
    if _find_task_launcher() is None:
        for name in _RANKS_WITHOUT_A_SIZE:
            if os.environ.get(name):
                raise _incomplete(name, "RANK")


def _incomplete(present: str, missing: str) -> ValueError:
    return ValueError(
        f"{present}={os.environ.get(present)} says that a launcher started this process, but {missing} is not set. "
        f"Start the script with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. {IF_INDEPENDENT}"
    )


def _contradiction(tasks: Launch, name: str) -> ValueError:
    return ValueError(
        f"{tasks} and this one is number {tasks.rank}, but {name}={os.environ[name]}. Unset {name}, or export the "
        f"right value in each process. {IF_INDEPENDENT}"
    )


def _first_host_of_step() -> str | None:
    """Slurm compresses its lists, so that `gpu[07-09,12],head` starts with `gpu07`."""
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "localhost"
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    return hosts.split(",")[0] or None


def _launching_process(launcher: Launcher) -> str:
    """The id of the nearest ancestor that is no rank itself, which all ranks on this host have in common."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):  # Another user's process is no rank of ours either.
            if launcher.local_rank in ancestor.environ():
                continue
        return str(ancestor.pid)
    return ""


def _port_for(job: str) -> int | None:
    """A port that the ranks of one job agree on, and that the host's other jobs are unlikely to have."""
    return _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)] if job else None
