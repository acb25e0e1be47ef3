"""A long run holds no more at its end than after its start, and a deleted model holds nothing."""

import gc
import operator
import os
import threading
import time
import weakref
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import shardoffload
from shardoffload.comm import watchdog
from shardoffload.memory import host
from tests.ranks import run_on_ranks
from tests.reference import HOST_SETUPS, TinyModel, call_model, wrap_with_reference


def holdings():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, len(gc.get_objects()), threading.active_count(), process.num_fds()


def trains_evaluates_and_saves(setup, steps, folder):
    model, _ = wrap_with_reference(TinyModel(width=64), setup)
    optimizer = shardoffload.AdamW(model.parameters())
    readings = []
    for step in range(1, steps + 1):
        call_model(model, step, dist.get_rank()).backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % (steps // 10) == 0:
            with torch.no_grad(), model.join():
                for batch in range(1 + dist.get_rank()):
                    call_model(model, batch, 0)
            shardoffload.save_checkpoint(folder, model, optimizer)
            readings.append(holdings())
    (memory, objects, *_), (memory_at_end, objects_at_end, *_) = readings[2], readings[-1]
    assert memory_at_end - memory < 2 * 2**20
    assert objects_at_end - objects < steps // 2  # One object leaked in each step would show.
    # Threads end in their own time, a save's and an earlier test's alike. One handle leaked in each save would show.
    _, _, threads, files = zip(*readings, strict=True)
    assert min(threads[-3:]) <= min(threads[2:5]), threads
    assert min(files[-3:]) <= min(files[2:5]), files


@pytest.mark.parametrize("setup", ["shared-memory", "process-group", "simulated"])
@pytest.mark.parametrize("steps", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_threads_and_files_stay_flat(setup, steps, tmp_path):
    run_on_ranks(2, trains_evaluates_and_saves, setup, steps, tmp_path / "checkpoint")


def builds_and_deletes(setup):
    def use_a_model():
        model, _ = wrap_with_reference(TinyModel(), setup)
        optimizer = shardoffload.AdamW(model.parameters())
        call_model(model, 0, 0).backward()
        optimizer.step()
        model.blocks[0].last_loss = call_model(model, 0, 0)  # A cycle through the graph, if the graph leads back.
        return weakref.ref(model.module.head.weight.shard)

    def settled_handles():
        for _ in range(100):  # Worker threads notice in their own time that nobody holds them.
            gc.collect()
            if not any("-host" in each.name or "-stream" in each.name for each in threading.enumerate()):
                return holdings()[2:]
            time.sleep(0.05)
        raise AssertionError(threading.enumerate())

    use_a_model()
    before = settled_handles()
    shard = use_a_model()
    assert settled_handles() == before
    assert shard() is None


@pytest.mark.parametrize("setup", HOST_SETUPS)
def test_a_deleted_model_lets_go_of_everything(setup):
    run_on_ranks(2, builds_and_deletes, setup)


def keeps_freed_memory(setup, environment, expected):
    with mock.patch.dict(os.environ, environment), mock.patch.object(host, "libc", wraps=host.libc) as libc:
        wrap_with_reference(TinyModel(), setup)
    assert libc.mallopt.called == expected
    if expected:
        activations = [torch.ones(2**22) for _ in range(12)]
        resident = psutil.Process().memory_info().rss
        del activations
        assert psutil.Process().memory_info().rss > resident - 2**24


@pytest.mark.parametrize(
    ("setup", "environment", "expected"),
    [("shared-memory", {}, True), ("shared-memory", {"MALLOC_ARENA_MAX": "2"}, False), ("simulated", {}, False)],
)
def test_only_cpu_ranks_with_an_untuned_allocator_keep_freed_memory(setup, environment, expected):
    run_on_ranks(1, keeps_freed_memory, setup, environment, expected)


def settled_holdings(limit=None):
    """Threads and descriptors, once they are down to `limit`. A neighbour hangs up in its own time."""
    process = psutil.Process()
    deadline = time.monotonic() + 20
    while True:
        gc.collect()
        found = process.num_threads(), process.num_fds()
        if limit is None or all(map(operator.le, found, limit)) or time.monotonic() > deadline:
            return found
        time.sleep(0.05)


def train_on(group, **keywords):
    model = shardoffload.ShardedOffloadModel(torch.nn.Linear(4, 4), process_group=group, **keywords)
    model(torch.ones(4)).sum().backward()
    return model


def makes_and_destroys_groups(count, **keywords):
    def use_a_group():
        group = dist.new_group()
        train_on(group, **keywords)
        dist.barrier()
        dist.destroy_process_group(group)

    with mock.patch.object(watchdog.Watchdog, "fail", autospec=True) as fail:
        lasting = train_on(None)
        use_a_group()
        before = settled_holdings()
        for _ in range(count):
            use_a_group()
        after = settled_holdings(before)
        lasting(torch.ones(4)).sum().backward()
    assert all(map(operator.le, after, before)), (before, after)
    assert not fail.called


def test_destroyed_groups_leave_no_threads_or_files_and_raise_no_alarm():
    run_on_ranks(2, makes_and_destroys_groups, 50)


@pytest.mark.parametrize("count", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_the_groups_that_shard_size_makes_go_with_their_parent(count):
    run_on_ranks(4, makes_and_destroys_groups, count, shard_size=2)


def outlives_a_failed_group():
    group = dist.new_group()
    kept = train_on(group)
    dog = kept.ranks.sequencer._tree.watchdog
    with mock.patch.object(watchdog.threading, "Timer"), mock.patch.object(os, "_exit") as leave:
        dist.barrier()
        dog.fail("A rank was stuck.")
        dog._stop_process()
        assert leave.call_count == 1
        dist.destroy_process_group(group)
        dog._stop_process()
        assert leave.call_count == 1
    train_on(None)
    with pytest.raises(shardoffload.RankError, match="process group has been destroyed"):
        kept(torch.ones(4))


def test_a_destroyed_groups_failure_stops_no_process_and_its_model_says_so():
    run_on_ranks(2, outlives_a_failed_group)


def wraps_saves_loads_and_exports(folder):
    def use_a_model():
        model = train_on(None)
        for background in (False, True):
            shardoffload.save_checkpoint(folder / "run", model, background=background)
            shardoffload.load_checkpoint(folder / "run", model)
        model.export(folder / "export")

    def mapped_files():
        return sum(each.path.startswith(("/memfd", str(folder))) for each in psutil.Process().memory_maps(False))

    use_a_model()
    before = settled_holdings()
    mapped = mapped_files()
    for _ in range(10):
        use_a_model()
    assert all(map(operator.le, settled_holdings(before), before))
    assert mapped_files() <= mapped


def test_saving_loading_and_exporting_leave_no_threads_files_or_mappings(tmp_path):
    run_on_ranks(2, wraps_saves_loads_and_exports, tmp_path)
