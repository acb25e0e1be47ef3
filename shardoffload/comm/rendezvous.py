"""How the ranks that a launcher started find each other, before there is a process group.

torchrun keeps its store when it restarts the ranks, and a quick rank would read a slow one's old address
from it. Restart counts differ between hosts, so rank 0 numbers the attempt and hands the number to each
rank under a key that is new.
"""

import json
import os
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardoffload import launchers
from shardoffload.errors import RankError
from shardoffload.launchers import Launch

_POLL_SECONDS = 0.01


def fresh_store(launch: Launch, timeout: timedelta) -> dist.Store:
    """A store that all the launch's ranks have reached, and that holds nothing from before a restart."""
    host, port = launchers.meeting_point(launch)
    # torch's rendezvous reads these, and the choice of a network interface goes by the first.
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    try:
        kept, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=timeout))
        store = dist.PrefixStore(f"shardoffload{launchers.job_name(launch)}", kept)
        if launch.rank == 0:
            attempt = _announce_attempt(store, launch.size, timeout)
        else:
            attempt = int(store.get(f"answer/{store.add('tickets', 1)}"))
            store.add(f"answered/{attempt}", 1)
    except dist.DistError as error:
        raise RankError(
            f"{launch}, but rank {launch.rank} could not meet the others at {host}:{port} ({error}). Each of them "
            "must wrap a model. If that is not rank 0's host, or the port is taken, set MASTER_ADDR or MASTER_PORT. "
            f"{launchers.IF_INDEPENDENT}"
        ) from error
    return dist.PrefixStore(f"attempt/{attempt}", store)


def gather_through(store: dist.Store, launch: Launch, value: Any) -> list[Any]:
    """Every rank's JSON value, in rank order. Each fresh store serves one call."""
    # Keys go by order of arrival, so that two processes with one rank are found out and not waited for.
    store.set(f"arrival/{store.add('arrivals', 1)}", json.dumps([launch.rank, value]))
    arrivals = store.multi_get([f"arrival/{number + 1}" for number in range(launch.size)])
    values = dict(json.loads(bytes(each)) for each in arrivals)
    if missing := [rank for rank in range(launch.size) if rank not in values]:
        raise ValueError(
            f"{launch}, but none has {launch.launcher.rank}={missing[0]}, and two have the same. Give each its own."
        )
    return [values[rank] for rank in range(launch.size)]


def _announce_attempt(store: dist.Store, size: int, timeout: timedelta) -> int:
    attempt = store.add("attempts", 1)
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (present := 1 + store.add(f"answered/{attempt}", 0)) < size:
        if time.monotonic() > deadline:
            raise RankError(f"Only {present} of {size} ranks started within {timeout}. See the others' logs.")
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer/{ticket}", str(attempt))
            answered = ticket
        time.sleep(_POLL_SECONDS)
    return attempt
