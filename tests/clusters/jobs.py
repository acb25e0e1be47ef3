"""Fresh processes with a launcher's variables and no process group, as a launcher leaves them."""

import os
import socket
import time
import traceback
from datetime import timedelta

import torch

from shardoffload import ShardedOffloadModel
from tests.ranks import CONTEXT

DEADLINE_SECONDS = 90
TIMEOUT = timedelta(seconds=60)

_PREFIXES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_", "PMI", "MPI_", "GLOO_")


def without_launcher():
    return {name: value for name, value in os.environ.items() if not name.startswith((*_PREFIXES, "SHARDOFFLOAD_"))}


def parse(variables):
    return dict(each.split("=") for each in variables.split())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def srun(size, rank):
    return (
        f"SLURM_JOB_ID={os.getpid()} SLURM_NTASKS={size} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS={size} "
        f"SLURM_STEP_NODELIST=localhost SLURM_PROCID={rank} SLURM_LOCALID={rank}"
    )


def open_mpi(size, rank, on_this_host=None):
    return (
        f"OMPI_COMM_WORLD_SIZE={size} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_LOCAL_RANK={rank} "
        f"OMPI_COMM_WORLD_LOCAL_SIZE={on_this_host or size}"
    )


def mpich(size, rank):
    return f"PMI_SIZE={size} PMI_RANK={rank} MPI_LOCALRANKID={rank} MPI_LOCALNRANKS={size}"


def by_hand(ranks):
    meeting = f"WORLD_SIZE={len(ranks)} MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    return [f"{meeting} RANK={rank} LOCAL_RANK={rank}" for rank in ranks]


def _run(variables, connection, function, arguments):
    environment = without_launcher() | parse(variables)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        connection.send(function(*arguments))
    except Exception:
        connection.send(traceback.format_exc())
    connection.poll(DEADLINE_SECONDS)  # Rank 0's store must outlive the other ranks' use of it.


def launch(environments, function, *arguments):
    """What `function` returns in a process for each string of variables, or else its traceback."""
    connections = []
    processes = []
    try:
        for variables in environments:
            ours, theirs = CONTEXT.Pipe()
            processes.append(CONTEXT.Process(target=_run, args=(variables, theirs, function, arguments)))
            processes[-1].start()
            theirs.close()
            connections.append(ours)
        deadline = time.monotonic() + DEADLINE_SECONDS
        for connection in connections:
            assert connection.poll(deadline - time.monotonic()), "a process missed the deadline"
        return [connection.recv() for connection in connections]
    finally:
        for process in processes:
            process.kill()
            process.join()


def mean_of_ranks(timeout=TIMEOUT, **keywords):
    """The gradient when each rank's loss gives its own number, which shows who trained together."""
    model = ShardedOffloadModel(torch.nn.Linear(4, 1, bias=False), device="cpu", timeout=timeout, **keywords)
    model(torch.full([4], float(model.ranks.rank))).sum().backward()
    return model.module.weight.grad.mean().item()
