"""Activation checkpointing, and loops that call models more than once in a step."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload import ShardedOffloadModel
from shardoffload.testing import SimulatedDevice
from tests.reference import (
    TinyModel,
    assert_emptied,
    assert_same_gradients,
    assert_same_weights,
    backward_on_both,
    call_model,
    sgd,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import Routed, along, features_for, mean_square, perceptron, with_adapters

RUNS = {
    "plain": nn.Module.__call__,
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
}
checkpointed = pytest.mark.parametrize("run", ["reentrant", "non-reentrant"])


@checkpointed
@pytest.mark.parametrize("frozen", [False, True])
@everywhere
def test_checkpointed_blocks_on_different_paths(setup, run, frozen):
    module = with_adapters(Routed()) if frozen else Routed()
    module.embedding.requires_grad_()  # Without it, a reentrant checkpoint trains nothing, sharded or not.
    module.blocks[1].requires_grad_(not frozen)
    train_both(*wrap_with_reference(module, setup), along([0, 1, 2], [2, 2, 0], [1], run=RUNS[run]))


@checkpointed
@everywhere
def test_checkpoints_inside_a_block_and_around_the_model(setup, run):
    def loss_of(model, step, rank):
        rows = features_for(step, rank).requires_grad_()
        return RUNS[run](model, rows).square().mean() + RUNS[run](model, 2 * rows).mean()

    module = nn.Sequential(*(Checkpointing(run) for _ in range(3)))
    train_both(*wrap_with_reference(module, setup, no_split_module_classes=[Checkpointing]), loss_of)


class Checkpointing(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.inner, self.gain = run, perceptron(7, 11, 7), nn.Parameter(torch.randn(7))

    def forward(self, rows):
        return RUNS[self.run](lambda rows: self.inner(rows) * self.gain, rows)


@pytest.mark.parametrize("run", RUNS)
@everywhere
def test_chosen_and_rejected_batches_with_a_frozen_second_model(setup, run):
    model, reference = wrap_with_reference(Routed(), setup)
    anchors = dict(zip((model, reference), wrap_with_reference(Routed().requires_grad_(False), setup), strict=True))

    def loss_of(each, step, rank):
        batches = [tokens_for(2 * step, rank), tokens_for(2 * step + 1, rank)]
        chosen, rejected = (each(batch, run=RUNS[run]) for batch in batches)
        with torch.no_grad():
            margin = anchors[each](batches[0]) - anchors[each](batches[1]) + each(batches[0])
        return -nn.functional.logsigmoid(rejected - chosen + margin)

    train_both(model, reference, loss_of, steps=2)


@everywhere
def test_two_forwards_then_two_backwards(setup):
    pair = wrap_with_reference(TinyModel(), setup)
    for model, ranks in zip(pair, ([dist.get_rank()], range(dist.get_world_size())), strict=True):
        losses = [torch.stack([call_model(model, step, rank) for rank in ranks]).mean() for step in range(2)]
        for loss in losses:
            loss.backward()
    assert_same_gradients(*pair)


@everywhere
def test_a_generator_and_a_discriminator_with_a_gradient_penalty(setup):
    def train(generator, critic, ranks):
        def critic_loss(step, rank):
            real = features_for(step, rank, 5).requires_grad_()
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            return (critic(generator(features_for(step, rank))) - critic(real)).mean() + slope.square().mean()

        def generator_loss(step, rank):
            return -critic(generator(features_for(step, rank))).mean()

        turns = [(critic, generator, critic_loss), (generator, critic, generator_loss)]
        optimizers = {each: sgd(each.parameters()) for each in (generator, critic)}
        for step, (learner, other, loss_of) in enumerate(2 * turns):
            learner.requires_grad_(True)
            other.requires_grad_(False)
            torch.stack([loss_of(step, rank) for rank in ranks]).mean().backward()
            assert all(each.grad is None for each in other.parameters())
            optimizers[learner].step()
            optimizers[learner].zero_grad()

    generators, critics = (wrap_with_reference(perceptron(*each), setup) for each in ((7, 11, 5), (5, 11, 7, 1)))
    train(generators[0], critics[0], [dist.get_rank()])
    train(generators[1], critics[1], range(dist.get_world_size()))
    assert_same_weights(*generators)
    assert_same_weights(*critics)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = perceptron(7, 11, 11, 1)

    def forward(self, positions):
        energy = self.energy(positions.requires_grad_()).sum()
        return energy + torch.autograd.grad(energy, positions, create_graph=True)[0]


@everywhere
def test_a_forward_that_differentiates_itself(setup):
    train_both(*wrap_with_reference(Forces(), setup), mean_square)


@everywhere
def test_backward_for_chosen_inputs_only(setup):
    pair = wrap_with_reference(TinyModel(), setup)
    for model, ranks in zip(pair, ([dist.get_rank()], range(dist.get_world_size())), strict=True):
        loss = torch.stack([call_model(model, 0, rank) for rank in ranks]).mean()
        loss.backward(inputs=list(model.blocks[1].up.parameters()))
    assert_same_gradients(*pair)


@everywhere
def test_a_forward_that_never_gets_a_backward(setup):
    def loss_of(model, step, rank):
        call_model(model, step + 9, rank)
        abandoned.append(call_model(model, step + 7, rank))
        return call_model(model, step, rank)

    abandoned = []
    model, reference = wrap_with_reference(TinyModel(), setup)
    abandoned.append(call_model(model, 0, 0))
    train_both(model, reference, loss_of)


@on_ranks(2, 3)
def test_an_abandoned_forward_holds_no_device_memory():
    model = ShardedOffloadModel(TinyModel(), device=(device := SimulatedDevice()))
    gc.collect()
    call_model(model, 0, 0)
    assert device.peak > 0
    assert_emptied(device)


@everywhere
def test_a_step_between_forward_and_backward_is_an_error_as_in_plain_pytorch(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    backward_on_both(model, reference, 0)
    for each in (model, reference):
        loss = call_model(each, 1, 0)
        sgd(each.parameters()).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        each.zero_grad()
    train_both(model, reference, steps=1)


@everywhere
def test_autograd_grad_of_a_parameter_is_a_clear_error(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    with pytest.raises(RuntimeError, match=r"Call backward\(\) and read \.grad"):
        torch.autograd.grad(call_model(model, 0, 0), list(model.parameters()))
    train_both(model, reference, steps=1)
