"""Training gives plain PyTorch's losses, norms and weights."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from tests.ranks import run_on_ranks
from tests.reference import (
    HOST_SETUPS,
    TinyModel,
    assert_same_gradients,
    assert_same_weights,
    backward_on_both,
    call_model,
    sgd,
    tokens_for,
    train_both,
    wrap_with_reference,
)

ADAM = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}
OPTIMIZERS = {
    "sgd": (sgd, sgd),
    "stock-adamw": (partial(torch.optim.AdamW, **ADAM),) * 2,
    "our-adamw": (partial(shardoffload.AdamW, **ADAM), partial(torch.optim.AdamW, **ADAM)),
}
everywhere = pytest.mark.parametrize("setup", HOST_SETUPS)


def trains_like_the_reference(setup, optimizer, clip):
    ours, theirs = OPTIMIZERS[optimizer]
    train_both(*wrap_with_reference(TinyModel(), setup), optimizer=ours, reference_optimizer=theirs, clip=clip)


@everywhere
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(("optimizer", "clip"), [("sgd", None), ("stock-adamw", 0.5), ("our-adamw", 0.5)])
def test_training_matches(size, setup, optimizer, clip):
    run_on_ranks(size, trains_like_the_reference, setup, optimizer, clip)


def accumulates(setup, set_to_none):
    model, reference = wrap_with_reference(TinyModel(), setup)
    optimizers = [sgd(model.parameters()), sgd(reference.parameters())]
    for step in range(3):
        with model.no_sync():
            backward_on_both(model, reference, 2 * step)
        # A clip between micro-batches must not scale the later one.
        model.clip_grad_norm_(0.3)
        nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        backward_on_both(model, reference, 2 * step + 1)
        assert_same_gradients(model, reference)
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            optimizer.step()
            (each if step % 2 else optimizer).zero_grad(set_to_none)
    assert_same_weights(model, reference)


@everywhere
@pytest.mark.parametrize("set_to_none", [True, False])
def test_micro_batches_add_up_and_nothing_carries_over(setup, set_to_none):
    run_on_ranks(2, accumulates, setup, set_to_none)


def with_frozen_weights(setup):
    module = TinyModel()
    module.blocks[1].requires_grad_(False)
    module.blocks[0].up.requires_grad_(False)
    model, reference = wrap_with_reference(module, setup)
    ours, theirs = OPTIMIZERS["our-adamw"]
    train_both(model, reference, optimizer=ours, reference_optimizer=theirs, clip=0.5)
    assert torch.equal(module.blocks[1].up.weight.whole(), reference.blocks[1].up.weight)


@everywhere
def test_frozen_weights_pass_gradients_on_and_never_change(setup):
    run_on_ranks(3, with_frozen_weights, setup)


def in_bfloat16(setup, micro_batches):
    model, masters = wrap_with_reference(TinyModel(), setup, compute_dtype=torch.bfloat16)
    # Each update is far below bf16's resolution, so only an fp32 master can add them up.
    optimizer = shardoffload.AdamW(model.parameters(), lr=1e-5, weight_decay=0)
    expected = torch.optim.AdamW(masters.parameters(), lr=1e-5, weight_decay=0)
    for step in range(3):
        computing = copy.deepcopy(masters).bfloat16()
        gradients = []
        for batch in range(step * micro_batches, (step + 1) * micro_batches):
            loss = model(tokens_for(batch, dist.get_rank()))
            loss.backward()
            assert torch.equal(loss, call_model(computing, batch, dist.get_rank()))
            for rank in range(2):
                gradients.append(torch.autograd.grad(call_model(computing, batch, rank), computing.parameters()))
        for ours, master, *parts in zip(model.parameters(), masters.parameters(), *gradients, strict=True):
            exact, master.grad = sum(part.float() for part in parts) / 2, ours.grad.whole()
            largest = max(part.abs().max().item() for part in parts)
            torch.testing.assert_close(master.grad, exact, rtol=0, atol=micro_batches * largest * 2**-8)
        for each in (optimizer, expected):
            each.step()
            each.zero_grad()
        assert_same_weights(model, masters, rtol=0, atol=2e-7)
        masters.load_state_dict({name: each.whole() for name, each in model.state_dict().items()})


@everywhere
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_bfloat16_compute_with_fp32_masters(setup, micro_batches):
    run_on_ranks(2, in_bfloat16, setup, micro_batches)


def same_bits_twice(setup):
    def run():
        torch.manual_seed(0)
        model, _ = wrap_with_reference(TinyModel(), setup)
        optimizer = shardoffload.AdamW(model.parameters(), lr=0.01)
        for step in range(4):
            call_model(model, step, dist.get_rank()).backward()
            model.clip_grad_norm_(0.5)
            optimizer.step()
            optimizer.zero_grad()
        return model.full_state_dict()

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


@everywhere
def test_a_run_repeats_bit_for_bit(setup):
    run_on_ranks(3, same_bits_twice, setup)


def starts_from_rank_zero():
    reference = TinyModel()
    reference.register_buffer("table", torch.randn(5))
    with torch.device("meta" if dist.get_rank() == 1 else "cpu"):
        torch.manual_seed(dist.get_rank())
        module = TinyModel()
        module.register_buffer("table", torch.randn(5))
    model = shardoffload.ShardedOffloadModel(module, device="cpu")
    assert torch.equal(module.table, reference.table)
    train_both(model, reference)


def test_all_ranks_start_from_rank_zeros_model():
    run_on_ranks(3, starts_from_rank_zero)


def with_large_buckets(setup):
    # In fp32 the reference's own norm of this many elements is off in the fifth digit.
    train_both(*wrap_with_reference(TinyModel(width=801, blocks=1).double(), setup), steps=1, clip=0.5)


@pytest.mark.parametrize("setup", ["shared-memory", "process-group"])
def test_buckets_larger_than_a_mailbox(setup):
    run_on_ranks(2, with_large_buckets, setup)


def test_plain_python_is_one_rank():
    reference = TinyModel()
    model = shardoffload.ShardedOffloadModel(copy.deepcopy(reference), device="cpu")
    for each, optimizer in ((model, shardoffload.AdamW), (reference, torch.optim.AdamW)):
        stepper = optimizer(each.parameters(), **ADAM)
        call_model(each, 0, 0).backward()
        stepper.step()
    assert not dist.is_initialized()
    torch.testing.assert_close(model.full_state_dict(), reference.state_dict())
