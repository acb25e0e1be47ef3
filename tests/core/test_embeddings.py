"""Differentiating an embedding by row changes no result."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import run_on_ranks
from tests.reference import TinyModel, assert_same_gradients, call_model, train_both, wrap_with_reference


def with_repeats(model, step, rank):
    """The table is looked up twice in one graph, with repeated rows and the padding row."""
    tokens = torch.tensor([[3, 3, 0, 22, rank, 3, step]])
    return model(tokens) + model(tokens.flip(1))


def trains(tied, padding, setup):
    module = TinyModel(tied=tied)
    module.embedding.padding_idx = padding
    train_both(*wrap_with_reference(module, setup), loss_of=with_repeats)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("setup", ["shared-memory", "process-group"])
def test_training_matches(tied, padding, setup):
    run_on_ranks(3, trains, tied, padding, setup)


def differentiates_only_what_is_asked():
    model, reference = wrap_with_reference(TinyModel(tied=False))
    call_model(model, 0, 0).backward(inputs=[model.module.blocks[0].up.weight])
    call_model(reference, 0, 0).backward(inputs=[reference.blocks[0].up.weight])
    assert_same_gradients(model, reference)


def test_backward_with_inputs_leaves_the_table_alone():
    run_on_ranks(2, differentiates_only_what_is_asked)


def largest_allocation():
    model, _ = wrap_with_reference(nn.Sequential(nn.Embedding(2**18, 32), nn.Linear(32, 1)))
    with torch.profiler.profile(profile_memory=True) as profile:
        model(torch.tensor([dist.get_rank(), 7])).sum().backward()
    return max(event.cpu_memory_usage for event in profile.events())


def test_no_table_sized_gradient_is_made():
    assert max(run_on_ranks(2, largest_allocation)) < 2**16
