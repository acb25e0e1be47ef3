"""Restarted ranks share torchrun's store with the attempts before them."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch.distributed as dist

from shardoffload import RankError
from shardoffload.comm.rendezvous import fresh_store
from shardoffload.launchers import Launch, Launcher


def start(kept, ranks, size, seconds=30):
    launches = [Launch(Launcher("torchrun", "RANK", "WORLD_SIZE"), rank, size) for rank in ranks]
    with (
        patch.dict(os.environ, MASTER_ADDR="localhost", MASTER_PORT="29500"),
        patch.object(dist, "rendezvous", lambda _, rank, size, timeout: iter([(kept, rank, size)])),
        ThreadPoolExecutor(size) as threads,
    ):
        return list(threads.map(fresh_store, launches, [timedelta(seconds=seconds)] * len(ranks)))


def test_each_attempt_shares_a_store_without_the_earlier_keys():
    kept = dist.HashStore()
    for ranks in ([0, 1, 2], [2, 1, 0], [1, 0], [3, 0, 2, 1]):
        stores = start(kept, ranks, len(ranks))
        assert [store.add("arrivals", 1) for store in stores] == list(range(1, len(ranks) + 1))


def test_an_attempt_that_a_rank_missed_is_named_and_does_not_confuse_the_next():
    kept = dist.HashStore()
    with pytest.raises(RankError, match="Only 1 of 2 ranks started"):
        start(kept, [0], size=2, seconds=0.05)
    assert [store.add("arrivals", 1) for store in start(kept, [1, 0], size=2)] == [1, 2]
