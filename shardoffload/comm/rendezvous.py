"""A store for creating the process group that holds nothing from before a restart.

torchrun keeps its store when it restarts the ranks, and a quick rank would read a slow one's old address
from it. Restart counts differ between hosts, so rank 0 numbers the attempt and hands the number to each
rank under a key that is new.
"""

import time
from datetime import timedelta

import torch.distributed as dist

from shardoffload.errors import RankError

_POLL_SECONDS = 0.01


def fresh_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The store, this rank and the number of ranks, from torchrun's environment."""
    kept, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore("shardoffload", kept)
    if rank == 0:
        attempt = _announce_attempt(store, size, timeout)
    else:
        attempt = int(store.get(f"answer/{store.add('tickets', 1)}"))
        store.add(f"answered/{attempt}", 1)
    return dist.PrefixStore(f"attempt/{attempt}", store), rank, size


def _announce_attempt(store: dist.Store, size: int, timeout: timedelta) -> int:
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (present := 1 + store.add(f"answered/{attempt}", 0)) < size:
        if time.monotonic() > deadline:
            raise RankError(f"Only {present} of {size} ranks started within {timeout}. See the others' logs.")
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer/{ticket}", str(attempt))
            answered = ticket
        time.sleep(_POLL_SECONDS)
    return attempt
