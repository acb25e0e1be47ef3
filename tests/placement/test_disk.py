"""The disk tier keeps to its window, fails early, and leaves nothing behind."""

import os
import resource
import signal
from itertools import product
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shardoffload.errors import MemoryBudgetError, RankError
from shardoffload.memory.disk import Scratch
from shardoffload.memory.slabs import ALL, DiskStorage
from shardoffload.plan.costs import DISK_STRETCH
from shardoffload.sharding.build import shard_model
from tests.placement.training import matches_the_reference, tiny_model, train, wrap
from tests.ranks import Ranks, run_on_ranks

MIB = 2**20


def resident_bytes(folder):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(folder)))


def slabs_of(folder, count, nbytes, window):
    scratch = Scratch(folder, count * nbytes, window)
    return scratch, [DiskStorage(scratch, nbytes, torch.uint8) for _ in range(count)]


def test_only_the_window_is_resident_even_of_a_larger_slab(tmp_path):
    _, slabs = slabs_of(tmp_path, 2, 32 * MIB, window=24 * MIB)
    for turn, slab, start in product(range(3), slabs, range(0, 32 * MIB, 8 * MIB)):
        assert (slab.view(slice(start, start + 8 * MIB), read_ahead=True).add_(1) == turn + 1).all()
        assert resident_bytes(tmp_path) <= 24 * MIB


def in_stretches(folder, dtype):
    results = []
    for tier in ("cpu", "disk"):
        placement = {"optimizer": tier, "disk_path": folder}
        model, optimizer = wrap(tiny_model(width=730, blocks=1), "cpu", placement, compute_dtype=dtype)
        assert max(bucket.shard_size for bucket in model.layout.buckets) > DISK_STRETCH
        train(model, optimizer, range(2))
        results.append(model.full_state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_in_stretches_gives_the_same_bits(dtype, tmp_path):
    run_on_ranks(1, in_stretches, tmp_path, dtype)


def test_the_next_slab_is_read_before_it_is_asked_for(tmp_path):
    scratch, slabs = slabs_of(tmp_path, 8, 2 * MIB, window=8 * MIB)
    for slab in [*slabs, *slabs[:2]]:
        slab.view(ALL, read_ahead=True).fill_(1)
    scratch.window._thread.submit(int).result()
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    assert slabs[2]._extent.blocks[0] in scratch.window._resident
    assert slabs[2].view(ALL, read_ahead=False).all()
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == faults


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["add", "read", "overwrite", "replace"])), max_size=20))
def test_slabs_keep_their_values_in_any_order_of_use(tmp_path_factory, actions):
    scratch, slabs = slabs_of(tmp_path_factory.getbasetemp(), 5, 5000, window=12_000)
    expected = [0] * len(slabs)
    for at, action in actions:
        if action == "add":
            slabs[at].view(ALL, read_ahead=False).add_(1)
        elif action == "overwrite":
            slabs[at].discard()
            slabs[at].view(ALL, read_ahead=False).fill_(100)
        elif action == "replace":
            slabs[at] = DiskStorage(scratch, 5000, torch.uint8)
        expected[at] = {"add": expected[at] + 1, "overwrite": 100, "replace": 0, "read": expected[at]}[action]
        assert (slabs[at].view(ALL, read_ahead=True) == expected[at]).all()
    assert [slab.view(ALL, read_ahead=False).unique().tolist() for slab in slabs] == [[each] for each in expected]


def scratch_files(folder, pid="self"):
    return [each for each in Path(f"/proc/{pid}/fd").iterdir() if os.path.realpath(each).startswith(str(folder))]


def with_hooks(folder):
    model, optimizer = wrap(tiny_model(), "cpu", {"grads": "disk", "disk_path": folder})
    next(model.parameters()).register_hook(lambda gradient: gradient)  # Each backward then needs another slab.
    sizes = []
    for step in range(4):
        train(model, optimizer, [step])
        sizes.append(scratch_files(folder)[0].stat().st_size)
    assert sizes[1] == sizes[-1]


def test_space_is_reused(tmp_path):
    run_on_ranks(1, with_hooks, tmp_path)


def with_a_full_disk(folder):
    """A limit on the size of files makes the reservation fail as a full disk does, on one rank."""
    module, before = tiny_model(), resource.getrlimit(resource.RLIMIT_FSIZE)
    placement = {"optimizer": "disk", "disk_path": folder}

    def shard_under_the_limit(*arguments):  # Any earlier, and it would hit the file in which these ranks meet.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]) if dist.get_rank() == 1 else before)
        try:
            return shard_model(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with (
        patch("shardoffload.sharding.module.shard_model", shard_under_the_limit),
        pytest.raises((MemoryBudgetError, RankError), match=r"Each rank needs .* Free some space"),
    ):
        wrap(module, "cpu", placement)
    matches_the_reference("cpu", placement, module=module)


def test_a_full_disk_is_an_error_at_the_start_on_every_rank(tmp_path):
    run_on_ranks(2, with_a_full_disk, tmp_path)


def test_a_disk_path_that_is_no_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"disk_path=.*file is not a folder"):
        wrap(tiny_model(), "cpu", {"disk_path": tmp_path / "file"})


_kept = []


def trains_on_disk(folder):
    _kept.extend(wrap(tiny_model(), "cpu", {"optimizer": "disk", "disk_path": folder}))
    train(*_kept, steps=[0])


def test_a_killed_job_leaves_no_file(tmp_path):
    ranks = Ranks(2)
    try:
        ranks.start(trains_on_disk, tmp_path)
        ranks.results()
        for process in ranks.processes:
            assert {file.stat().st_nlink for file in scratch_files(tmp_path, process.pid)} == {0}
            os.kill(process.pid, signal.SIGKILL)
    finally:
        ranks.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("bytes_per_second", "is_zeroed"), [(1e8, True), (5e9, False)])
def test_only_a_slow_disk_is_spared_reading_what_will_be_overwritten(bytes_per_second, is_zeroed, tmp_path):
    scratch, (slab,) = slabs_of(tmp_path, 1, MIB, window=MIB)
    scratch.window._bytes_read = bytes_per_second
    scratch.window._seconds_reading = 1
    assert slab.discard() == is_zeroed
