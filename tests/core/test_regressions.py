"""Things that users do which once went wrong without a word."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload import Placement, RankError, ShardedOffloadModel, torch_private
from shardoffload.sharding.exchange import Exchange
from tests.ranks import run_on_ranks
from tests.reference import (
    SETUPS,
    TinyModel,
    assert_same_gradients,
    assert_same_weights,
    call_model,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.models import with_adapters


def step_on_rank_zero(model):
    call_model(model, 0, dist.get_rank()).backward()
    if dist.get_rank() == 0:
        sgd(model.parameters()).step()


def load_on_rank_zero(model):
    model.load_state_dict(model.full_state_dict(), strict=False)


def edit_different_weights(model):
    nn.init.zeros_(model.blocks[dist.get_rank()].up.bias)


def uneven_writes(write):
    model, reference = wrap_with_reference(TinyModel())
    with pytest.raises(RankError, match=r"out of step|different values"):
        write(model)
        call_model(model, 0, 0)
    assert_same_weights(model, reference)
    model.zero_grad()
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("write", [step_on_rank_zero, load_on_rank_zero, edit_different_weights])
def test_weights_that_only_some_ranks_wrote_are_not_used(write):
    run_on_ranks(2, uneven_writes, write)


def gather_what_json_changes_or_refuses():
    ranks = ShardedOffloadModel(TinyModel(), device="cpu").ranks
    with pytest.raises(TypeError, match="Tensor"):
        ranks.gather("add up the loss", torch.ones(()))
    return ranks.gather("count labels", {7: (1, 2)})


@pytest.mark.parametrize("size", [1, 2])
def test_gathered_values_are_the_same_on_every_rank(size):
    assert run_on_ranks(size, gather_what_json_changes_or_refuses) == [[{"7": [1, 2]}] * size] * size


def under_another_default_device(setup, disk_path):
    """The meta device stands in for a GPU that `torch.set_default_device` has chosen."""
    module, placement = TinyModel(), Placement(params="disk", disk_path=disk_path)
    reference, keywords = copy.deepcopy(module), SETUPS[setup]()
    with torch.device("meta"):
        model = ShardedOffloadModel(module, placement=placement, **keywords)
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("setup", ["process-group", "simulated"])
def test_host_memory_is_on_the_host_whatever_the_default_device(setup, tmp_path):
    run_on_ranks(2, under_another_default_device, setup, tmp_path)


class GraphLayer(nn.Linear):
    def __init__(self, edges):
        super().__init__(3, 3)
        self.register_buffer("edges", edges.to_sparse(), persistent=False)

    def forward(self, nodes):
        return torch.sparse.mm(self.edges, super().forward(nodes))


def with_a_sparse_buffer():
    model, reference = wrap_with_reference(GraphLayer(torch.ones(4, 4).triu()))
    train_both(model, reference, lambda each, step, rank: each(torch.full((4, 3), 1.0 + rank)).sin().sum(), steps=1)


def test_a_model_with_a_sparse_buffer_trains():
    run_on_ranks(2, with_a_sparse_buffer)


def test_parameters_that_share_memory_are_refused_rather_than_untied():
    module = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    module[1].weight = nn.Parameter(module[0].weight.T)
    with pytest.raises(ValueError, match=r"'0.weight' and '1.weight' share memory"):
        ShardedOffloadModel(module, device="cpu")
    ShardedOffloadModel(module.requires_grad_(False), device="cpu")


def test_setting_an_attribute_reaches_the_module_that_reads_it():
    model = ShardedOffloadModel(nn.Sequential(nn.Linear(2, 2), nn.Identity()), device="cpu")
    model.module.temperature = 1.0
    model.temperature, model.note = 0.5, "the wrapper's own"
    assert model.module.temperature == 0.5
    assert not hasattr(model.module, "note")
    setattr(model, "1", nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match=r"'1.weight' was added or replaced"):
        model(torch.ones(2))


def test_weights_are_put_back_when_the_last_reduction_fails():
    model = ShardedOffloadModel(nn.Linear(2, 2), device="cpu")
    parameters, receive = list(model.parameters()), Exchange.receive

    def fail_when_backward_ends(*arguments):
        if not torch_private.in_backward_node():
            raise MemoryError
        return receive(*arguments)

    loss = model.weight.square().sum() + checkpoint(model, torch.ones(2), use_reentrant=False).sum()
    with mock.patch.object(Exchange, "receive", fail_when_backward_ends), pytest.raises(MemoryError):
        loss.backward()
    assert list(map(id, model.parameters())) == list(map(id, parameters))


class ScaledEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2)

    def forward(self, tokens):
        return torch.func.functional_call(self.table, {"weight": 3 * self.table.weight}, tokens).square().sum()


def test_a_table_that_forward_swaps_for_another_gets_its_gradient_through_that_one():
    reference, tokens = ScaledEmbedding(), torch.tensor([1, 4])
    model = ShardedOffloadModel(copy.deepcopy(reference), device="cpu")
    for each in (model, reference):
        each(tokens).backward()
    torch.testing.assert_close(model.table.weight.grad.whole(), reference.table.weight.grad)


def reductions_done_at_each_block(adapters):
    module = TinyModel(width=64, blocks=4)
    if adapters:
        with_adapters(module)
    model, reference = wrap_with_reference(module)
    with mock.patch.object(Exchange, "_reduce", autospec=True, side_effect=Exchange._reduce) as reductions:
        done = []

        def note_when_backward_arrives(block, inputs, output):
            output.register_hook(lambda _: done.append(reductions.call_count))

        for block in model.blocks:
            block.register_forward_hook(note_when_backward_arrives)
        train_both(model, reference, steps=1)
    return done


@pytest.mark.parametrize(("adapters", "expected"), [(False, [0, 1, 2, 3]), (True, [0, 0, 0, 0])])
def test_on_the_cpu_only_small_gradients_wait_for_each_other(adapters, expected):
    assert run_on_ranks(2, reductions_done_at_each_block, adapters) == [expected] * 2


class DoublesItsGradientInPlace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: 2 * values)
    backward = staticmethod(lambda ctx, gradient: gradient.mul_(2))


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.ones(2, 4))

    def forward(self, hidden):
        return hidden + self.offset  # Both get the same gradient tensor.


class OverwritesWhatAnOffsetGot(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.offset, self.last = nn.Linear(4, 4), nn.Sequential(Offset()), nn.Linear(4, 500)

    def forward(self, hidden):
        return self.last(self.offset(DoublesItsGradientInPlace.apply(self.first(hidden)))).square().mean()


def test_a_gradient_that_waits_is_safe_from_later_kernels():
    reference, hidden = OverwritesWhatAnOffsetGot(), torch.randn(2, 4)
    model = ShardedOffloadModel(copy.deepcopy(reference), device="cpu", no_split_module_classes=[Offset])
    for each in (model, reference):
        each(hidden).backward()
    assert_same_gradients(model, reference)


def test_a_buffer_of_one_strided_element():
    (module := nn.Linear(3, 3)).register_buffer("corner", torch.eye(3)[:1, 0])
    assert ShardedOffloadModel(module, device="cpu").corner.tolist() == [1]
