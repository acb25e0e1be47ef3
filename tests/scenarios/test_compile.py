"""`torch.compile`, with a backend that needs no C++ compiler."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from shardoffload import ShardedOffloadModel
from tests.reference import SETUPS, call_model, tokens_for, train_both
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import Routed, along
from tests.scenarios.test_loops import RUNS
from tests.scenarios.test_weights import NeverCallsItsHead, unfused_loss


def blocks_in_place(module, wrap, backend):
    model = wrap(module)
    for block in module.blocks:
        block.compile(backend=backend)
    return model


def blocks_before_wrapping(module, wrap, backend):
    for at, block in enumerate(module.blocks):
        module.blocks[at] = torch.compile(block, backend=backend)
    return wrap(module)


def blocks_after_wrapping(module, wrap, backend):
    model = wrap(module)
    blocks_before_wrapping(module, lambda _: None, backend)
    return model


def forwards_as_full_graphs(module, wrap, backend):
    for block in module.blocks:
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
    return wrap(module)


def the_model_before_wrapping(module, wrap, backend):
    return wrap(torch.compile(module, backend=backend))


def the_model_after_wrapping(module, wrap, backend):
    return torch.compile(wrap(module), backend=backend)


ORDERS = [
    blocks_in_place,
    blocks_before_wrapping,
    blocks_after_wrapping,
    forwards_as_full_graphs,
    the_model_before_wrapping,
    the_model_after_wrapping,
]


def compiled_with_reference(module, order, setup, backend="aot_eager"):
    torch.compiler.reset()
    reference, counter = copy.deepcopy(module), CompileCounterWithBackend(backend)
    return order(module, partial(ShardedOffloadModel, **SETUPS[setup]()), counter), reference, counter


@everywhere
def test_compiled_blocks_share_one_graph_on_any_path(setup):
    model, reference, counter = compiled_with_reference(Routed(), blocks_in_place, setup)
    train_both(model, reference, along([0, 1, 2], [2, 0]))
    assert counter.frame_count == 1


@pytest.mark.parametrize("order", ORDERS)
@on_ranks(2)
def test_any_order_of_compiling_and_wrapping(order):
    model, reference, counter = compiled_with_reference(Routed(), order, "simulated")
    train_both(model, reference, steps=2)
    compiled = counter.frame_count
    call_model(model, 2, 0).backward()
    assert 0 < compiled == counter.frame_count


@pytest.mark.parametrize("run", ["reentrant", "non-reentrant"])
@on_ranks(2)
def test_compiled_blocks_are_checkpointed(run):
    model, reference, _ = compiled_with_reference(Routed(), blocks_in_place, "simulated")
    train_both(model, reference, along([0, 1, 2], [2, 0], run=RUNS[run]), steps=2)


@pytest.mark.parametrize("order", [blocks_in_place, the_model_after_wrapping])
@on_ranks(2)
def test_a_compiled_loss_takes_the_heads_weight(order):
    model, reference, counter = compiled_with_reference(NeverCallsItsHead(tied=False), order, "simulated")
    losses = {model: torch.compile(unfused_loss, backend=counter), reference: unfused_loss}
    train_both(model, reference, lambda each, step, rank: each(tokens_for(step, rank), losses[each]), steps=2)


@pytest.mark.slow
@on_ranks(2)
def test_inductor():
    model, reference, counter = compiled_with_reference(Routed(), blocks_in_place, "simulated", "inductor")
    train_both(model, reference, along([0, 1, 2], [2, 0]))
    assert counter.frame_count == 1
