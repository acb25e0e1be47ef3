"""Writing gradients straight into their bucket changes no result."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload.sharding import deferred
from tests.ranks import run_on_ranks
from tests.reference import TinyModel, assert_same_gradients, train_both, wrap_with_reference

every_layer_is_large = mock.patch.object(deferred, "LARGE_WEIGHT_BYTES", 0)


def twice_with_repeats(model, step, rank):
    """Repeated rows and the padding row. Rank 1 has too many tokens to defer anything."""
    tokens = torch.tensor([[3, 3, 22, rank + step]]).repeat(6 if rank == 1 else 1, 1)
    return model(tokens) + model(tokens.flip(1))


def checkpointed(model, step, rank):
    return checkpoint(model, torch.tensor([[step, rank, 3]]), use_reentrant=False)


def trains(setup, tied, padding, loss_of):
    module = TinyModel(tied=tied)
    module.embedding.padding_idx = padding
    with every_layer_is_large:
        train_both(*wrap_with_reference(module, setup), loss_of=loss_of)


@pytest.mark.parametrize("setup", ["shared-memory", "process-group"])
@pytest.mark.parametrize(
    ("tied", "padding", "loss_of"),
    [(True, None, twice_with_repeats), (False, 3, twice_with_repeats), (True, 3, checkpointed)],
)
def test_training_matches(setup, tied, padding, loss_of):
    run_on_ranks(3, trains, setup, tied, padding, loss_of)


def with_a_gradient_penalty(model, step, rank):
    inputs = torch.randn(1, 2, 9, generator=torch.Generator().manual_seed(10 * step + rank), requires_grad=True)
    (slope,) = torch.autograd.grad(score := model(inputs).sum(), inputs, create_graph=True)
    return score + slope.square().sum()


def differentiates_twice(setup):
    module = nn.Sequential(nn.Linear(9, 9), nn.ReLU(inplace=True), nn.Linear(9, 9), nn.Tanh())
    with every_layer_is_large:
        train_both(*wrap_with_reference(module, setup), loss_of=with_a_gradient_penalty)


@pytest.mark.parametrize("setup", ["shared-memory", "process-group"])
def test_second_derivatives_and_in_place_activations(setup):
    run_on_ranks(2, differentiates_twice, setup)


def differentiates_only_what_is_asked():
    with every_layer_is_large:
        model, reference = wrap_with_reference(TinyModel(tied=False))
    for each in (model.module, reference):
        each(torch.tensor([[1, 2]])).backward(inputs=[each.blocks[0].up.weight])
    assert_same_gradients(model, reference)


def test_backward_with_inputs_leaves_the_rest_alone():
    run_on_ranks(2, differentiates_only_what_is_asked)


@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from([torch.float32, torch.float64]), st.data())
def test_any_range_of_a_product_can_be_added(height, width, dtype, data):
    left, right = torch.arange(2.0 * height).view(2, height), torch.arange(2.0 * width).view(2, width) + 1
    start = data.draw(st.integers(0, height * width - 1))
    span = range(start, data.draw(st.integers(start + 1, height * width)))
    deferred._add_product(left, right, span, out := torch.ones(len(span), dtype=dtype), 0.5)
    assert torch.equal(out.float(), 1 + 0.5 * (left.T @ right).flatten()[span.start : span.stop])


def largest_allocation():
    table, head = nn.Embedding(2**17, 64), nn.Linear(64, 2**17, bias=False)
    head.weight = table.weight
    model, _ = wrap_with_reference(nn.Sequential(table, head))
    with torch.profiler.profile(profile_memory=True) as profile:
        model(torch.tensor([dist.get_rank(), 7])).sum().backward()
    return max(event.self_cpu_memory_usage for event in profile.events()) / table.weight.nbytes


def test_a_tied_tables_gradient_is_never_whole():
    assert max(run_on_ranks(2, largest_allocation)) < 1 / 7
