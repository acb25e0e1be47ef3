"""Adapters and frozen weights."""

import pytest
import torch
import torch.distributed as dist

import shardoffload
from shardoffload.testing import SimulatedDevice
from tests.reference import (
    TinyModel,
    assert_emptied,
    assert_same_gradients,
    assert_same_weights,
    backward_on_both,
    call_model,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import with_adapters


@everywhere
def test_frozen_and_trainable_weights_share_a_block(setup):
    model, reference = wrap_with_reference(with_adapters(TinyModel()), setup)
    train_both(model, reference, clip=0.1)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        assert ours.requires_grad or torch.equal(ours.whole(), theirs.cpu())


@pytest.mark.parametrize("optimizer", [shardoffload.AdamW, torch.optim.AdamW])
@everywhere
def test_frozen_weights_cost_no_master_gradient_state_or_gradient_traffic(setup, optimizer):
    module = with_adapters(TinyModel(width=64).bfloat16()).bfloat16()
    model, _ = wrap_with_reference(module, setup)
    stepper = optimizer(model.parameters())
    call_model(model, 0, dist.get_rank()).backward()
    stepper.step()
    share = sum(bucket.shard_size for bucket in model.layout.buckets if bucket.trainable)
    assert share * 20 < sum(bucket.shard_size for bucket in model.layout.buckets)
    held = model.memory_report().held
    assert held["cpu", "masters"] == 4 * share
    assert 0 < held["cpu", "grads"] <= 4 * share
    assert held.get(("cpu", "optimizer"), 0) <= 8 * share
    traffic = model.step_summary().bytes
    assert traffic["to_host"] <= 2 * share
    if setup in ("shared-memory", "simulated-no-link"):  # Elsewhere the weights are sent too.
        assert traffic["sent"] == 2 * share * (dist.get_world_size() - 1)


@everywhere
def test_gradients_pass_through_a_frozen_block(setup):
    module = TinyModel()
    module.blocks[1].requires_grad_(False)
    train_both(*wrap_with_reference(module, setup))


@on_ranks(2, 3)
def test_a_frozen_blocks_weights_leave_the_device():
    module, device = TinyModel(blocks=12), SimulatedDevice()
    module.blocks[1:-1].requires_grad_(False)
    model = shardoffload.ShardedOffloadModel(module, device=device)
    for step in range(2):
        call_model(model, step, dist.get_rank()).backward()
        assert_emptied(device)
    assert device.peak < 6 * 4 * max(bucket.size for bucket in model.layout.buckets)


@pytest.mark.parametrize("optimizer", [shardoffload.AdamW, sgd])
@everywhere
def test_freezing_and_unfreezing_in_mid_run(setup, optimizer):
    module = TinyModel().double()
    module.blocks[0].requires_grad_(False)
    model, reference = wrap_with_reference(module, setup)
    stock = torch.optim.AdamW if optimizer is shardoffload.AdamW else optimizer
    optimizers = [optimizer(model.parameters()), stock(reference.parameters())]
    changes = [("blocks.1.up", False), ("blocks.0.down", True), ("embedding", False), ("blocks", True)]
    for step, (name, trainable) in enumerate(changes):
        for each in (module, reference):
            each.get_submodule(name).requires_grad_(trainable)
        backward_on_both(model, reference, step)
        assert_same_gradients(model, reference)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)


@everywhere
def test_unfreezing_16_bit_weights_gives_them_a_master(setup):
    module = TinyModel().bfloat16()
    module.blocks[0].requires_grad_(False)
    model, reference = wrap_with_reference(module, setup)
    weight = module.blocks[0].norm.weight.requires_grad_()
    call_model(model, 0, dist.get_rank()).backward()
    torch.optim.SGD([weight], lr=1e-3).step()
    expected = reference.blocks[0].norm.weight.float().cpu() - 1e-3 * weight.grad.whole()
    assert not torch.equal(expected, expected.bfloat16().float())
    torch.testing.assert_close(weight.whole(), expected, rtol=0, atol=1e-7)
