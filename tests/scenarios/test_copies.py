"""Averages and copies of a model, and what is left when it goes."""

import copy
import gc
import threading
import weakref
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import shardoffload
from shardoffload.sharding.tensors.piece import Piece
from tests.reference import (
    TinyModel,
    assert_same_weights,
    call_model,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks


def never_gathering():
    return mock.patch.object(Piece, "gather", side_effect=AssertionError("gathered a whole tensor"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@everywhere
def test_an_average_in_a_second_model_updates_shard_by_shard(setup, mode):
    module = TinyModel()
    averages = wrap_with_reference(copy.deepcopy(module).requires_grad_(False), setup)
    models = wrap_with_reference(module, setup)
    for step in range(2):
        train_both(*models, steps=1)
        for average, model in zip(averages, models, strict=True):
            with mode(), never_gathering():
                for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    mean.mul_(0.9).add_(parameter.to(mean.dtype), alpha=0.1)
                torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)([*average.parameters()], [*model.parameters()], None)
        torch.testing.assert_close(*(call_model(average, step, dist.get_rank()) for average in averages))
    assert_same_weights(*averages)


@everywhere
def test_an_average_in_a_dict_is_swapped_in_to_evaluate(setup):
    models = wrap_with_reference(TinyModel(), setup)
    averages = [copy.deepcopy(model.state_dict()) for model in models]
    train_both(*models, steps=1)
    with never_gathering():
        kept = [{name: each.clone() for name, each in model.state_dict().items()} for model in models]
        for average, model in zip(averages, models, strict=True):
            for name, weight in model.state_dict().items():
                average[name] = 0.9 * average[name] + 0.1 * weight
            model.load_state_dict(average)
    torch.testing.assert_close(*(call_model(model, 0, dist.get_rank()) for model in models))
    assert_same_weights(*models)
    for model, state in zip(models, kept, strict=True):
        model.load_state_dict(state)
    train_both(*models, steps=1)


@everywhere
def test_a_deep_copy_is_a_clear_error_and_its_remedy_works(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    for copied in (model, model.module, model.blocks[0]):
        with pytest.raises(RuntimeError, match=r"second\.load_state_dict\(first\.state_dict\(\)\)"):
            copy.deepcopy(copied)
    second, _ = wrap_with_reference(TinyModel(), setup)
    second.load_state_dict(model.state_dict())
    train_both(second, copy.deepcopy(reference), steps=1)
    assert_same_weights(model, reference)


def resources():
    gc.collect()
    process = psutil.Process()
    tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
    return {"tensors": tensors, "threads": threading.active_count(), "files": process.num_fds()}


@everywhere
def test_memory_is_flat_after_warm_up(setup, tmp_path):
    model, _ = wrap_with_reference(TinyModel(blocks=2), setup)
    optimizer, readings = shardoffload.AdamW(model.parameters()), []
    for step in range(6):
        call_model(model, step, dist.get_rank()).backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad(), model.join():
            model(tokens_for(step, 0))
        shardoffload.save_checkpoint(tmp_path, model, optimizer)
        if step in (2, 5):
            held = {key: count for key, count in model.memory_report().held.items() if key != ("cpu", "buffers")}
            readings.append(resources() | held)
    # An earlier test's model, with its threads, may still be on its way out at the first reading.
    first, last = readings
    assert all(count <= first.get(key, 0) for key, count in last.items()), readings


@everywhere
def test_deleting_a_model_releases_everything(setup):
    def train():
        model, reference = wrap_with_reference(TinyModel(), setup)
        model.head.weight.register_hook(lambda gradient: gradient)
        train_both(model, reference, optimizer=shardoffload.AdamW, reference_optimizer=torch.optim.AdamW, steps=0)
        (call_model(model, 0, 0) + model.head.weight.sum()).backward()
        shardoffload.AdamW(model.parameters()).step()
        call_model(model, 1, 0)
        return weakref.ref(model.module), set(threading.enumerate())

    train()  # The first model of a process group starts its watchdog.
    before = set(threading.enumerate())
    tensors, files = resources()["tensors"], resources()["files"]
    module, during = train()
    gc.collect()
    assert module() is None
    for thread in during - before:
        thread.join(10)
        assert not thread.is_alive()
    assert (resources()["tensors"], resources()["files"]) == (tensors, files)


@on_ranks(2)
def test_a_wrapped_module_outlives_its_wrapper():
    model, reference = wrap_with_reference(module := TinyModel(), "process-group")
    del model
    gc.collect()
    torch.testing.assert_close(call_model(module, 0, 0), call_model(reference, 0, 0))
