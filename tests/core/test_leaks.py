"""A long run holds no more at its end than after its start, and a deleted model holds nothing."""

import gc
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
    (memory, objects, *handles), (memory_at_end, objects_at_end, *handles_at_end) = readings[2], readings[-1]
    assert memory_at_end - memory < 2 * 2**20
    assert objects_at_end - objects < steps // 2  # One object leaked in each step would show.
    assert handles_at_end == handles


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
