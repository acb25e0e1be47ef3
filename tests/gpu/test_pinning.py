"""Pinning with CUDA's real runtime. Each check runs in a fresh process, since it provokes errors or forks."""

import gc
import mmap
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from shardoffload import ForwardBackwardOffloadHookContext, MemoryBudgetError, ShardedOffloadModel, torch_private
from shardoffload.comm import backends
from shardoffload.memory import pages
from shardoffload.memory.pinning import pin_for_cuda

GPU = torch.device("cuda", 0)
REGION = 256 * mmap.PAGESIZE

pin = partial(pin_for_cuda, device=GPU)


def a_failure_leaves_no_error_behind():
    values = torch.zeros(8, device=GPU)
    host = torch.frombuffer(pages.anonymous_pages(REGION), dtype=torch.uint8)
    unpin = pin(host)
    with pytest.raises(MemoryBudgetError, match="pin_memory=False"):
        pin(host)  # CUDA refuses to register a range twice.
    assert values.add_(1).sum().item() == 8
    unpin()
    model = ShardedOffloadModel(nn.Linear(8, 8), pin_memory=False)
    model(values).sum().backward()


def each_region_of_a_range_in_pieces_can_be_copied():
    mapping = pages.anonymous_pages(5 * REGION)
    with patch.object(pages, "MOST_BYTES_PINNED_AT_ONCE", 2 * REGION):
        unpin = pages.pinned(mapping, pin, [REGION] * 5)
    host = torch.frombuffer(mapping, dtype=torch.uint8).fill_(3)
    for region in host.split(REGION):
        assert is_pinned(region)
        region.copy_(region.to(GPU, non_blocking=True) + 1, non_blocking=True)
    unpin()
    assert (host == 4).all()
    assert not any(map(is_pinned, host.split(REGION)))


def a_failed_piece_undoes_the_earlier_ones():
    mapping = pages.anonymous_pages(3 * REGION)
    first, second, last = torch.frombuffer(mapping, dtype=torch.uint8).split(REGION)
    unpin_last = pin(last)
    with patch.object(pages, "MOST_BYTES_PINNED_AT_ONCE", REGION), pytest.raises(MemoryBudgetError):
        pages.pinned(mapping, pin, [REGION] * 3)
    assert [is_pinned(each) for each in (first, second, last)] == [False, False, True]
    unpin_last()


def is_pinned(part):
    """torch asks about the start of a storage, so the part gets one of its own."""
    return torch.from_numpy(part.numpy()).is_pinned()


class WhatWorkersSee(Dataset):
    def __init__(self, weight):
        self.weight = weight

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.weight.min().item(), psutil.Process().memory_full_info().uss


def workers_read_pinned_weights_and_have_no_copy():
    model = nn.Linear(2**14, 2**14, bias=False).requires_grad_(False)  # 1 GiB
    model.weight.fill_(1)
    with ForwardBackwardOffloadHookContext(model, device=GPU):
        assert model(torch.ones(2**14))[0].item() == 2**14
        gc.collect()
        assert model.weight.is_pinned()
        loader = DataLoader(WhatWorkersSee(model.weight), None, num_workers=2, multiprocessing_context="fork")
        for least, own_bytes in loader:
            assert least == 1
            assert own_bytes < model.weight.nbytes / 2
        model.weight.fill_(2)  # The GPU still reads the pages that this process writes.
        assert model(torch.ones(2**14))[0].item() == 2**15


def a_nccl_group_of_our_own_runs_every_collective():
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=GPU)
    store = dist.group.WORLD.get_group_store()
    group = torch_private.new_group_of_members("ours", [0], backends.NCCL, store, timedelta(seconds=60))
    names = ["broadcast", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    backends.use_collectives(group, names, backends.allocate_first_messages(1, GPU))
    offer = backends.make_offer(GPU)
    assert backends.choose_backend([offer], rank=0) == backends.NCCL
    assert backends.choose_backend([offer, offer], rank=0) == backends.GLOO
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check",
    [
        a_failure_leaves_no_error_behind,
        each_region_of_a_range_in_pieces_can_be_copied,
        a_failed_piece_undoes_the_earlier_ones,
        workers_read_pinned_weights_and_have_no_copy,
        a_nccl_group_of_our_own_runs_every_collective,
    ],
)
def test_in_a_fresh_process(check):
    script = f"from {__name__} import {check.__name__} as check; check()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=240)
