"""Writes to weights inside a forward, or by a method of the model: they take effect once, or not at all."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from shardoffload import ForwardBackwardOffloadHookContext
from tests.reference import (
    SETUPS,
    TinyModel,
    assert_same_weights,
    call_model,
    is_last_rank,
    sgd,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.architectures import loss_on, text_for, train_alike
from tests.scenarios.harness import everywhere, on_ranks, on_several_ranks
from tests.scenarios.models import Routed, along
from tests.scenarios.test_architectures import build


def by_assigning(weight):
    weight.data = weight.data.clamp(-0.2, 0.2)


def by_adding(weight):
    weight.data -= weight.data - weight.data.clamp(-0.2, 0.2)


# Each gives the same result however often it is made, as the reference runs one forward for each rank.
CLAMPS = {
    "data": lambda weight: weight.data.clamp_(-0.2, 0.2),
    "view": lambda weight: weight.data[2:].T.clamp_(-0.2, 0.2),
    "a view's data": lambda weight: weight.view(-1).data.clamp_(-0.2, 0.2),
    "a row's data": lambda weight: weight[1].data.clamp_(-0.2, 0.2),
    "assigning": by_assigning,
    "adding": by_adding,
}


def writing(write):
    def run(block, hidden):
        write(block.up.weight)
        return block(hidden)

    return run


@pytest.mark.parametrize("write", CLAMPS)
@everywhere
def test_a_clamp_in_forward_trains_as_in_pytorch(setup, write):
    train_both(*wrap_with_reference(Routed(), setup), along((0, 1, 0), run=writing(CLAMPS[write])))


@everywhere
def test_a_clamp_that_a_checkpoint_repeats(setup):
    def run(block, hidden):
        return checkpoint(writing(CLAMPS["data"]), block, hidden, use_reentrant=False)

    train_both(*wrap_with_reference(Routed(), setup), along((0, 1, 2), run=run))


@pytest.mark.parametrize("keywords", [{}, {"shard_size": 1}], ids=["sharded", "replicated"])
@everywhere
def test_a_write_is_made_once_and_seen_by_the_rest_of_the_pass(setup, keywords):
    halving = writing(torch.no_grad()(lambda weight: weight.mul_(0.5)))
    model, reference = wrap_with_reference(Routed(), setup, **keywords)
    with torch.no_grad():
        torch.testing.assert_close(*(each(tokens_for(0, 0), (0, 1, 2, 0), halving) for each in (model, reference)))
    assert_same_weights(model, reference)
    train_both(model, reference, steps=1)


@everywhere
def test_weights_may_be_swapped_and_put_back_inside_forward(setup):
    class Swapping(Routed):
        def forward(self, tokens):
            weight = self.blocks[0].up.weight
            original = weight.data
            weight.data = torch.zeros_like(original)
            loss = super().forward(tokens)
            self.blocks[0].up.weight.data = original
            return loss

    model, reference = wrap_with_reference(Swapping(), setup)
    with torch.no_grad():
        torch.testing.assert_close(*(call_model(each, 0, 0) for each in (model, reference)))
    assert_same_weights(model, reference, rtol=0, atol=0)


@everywhere
def test_masters_that_a_write_leaves_alone_are_not_rounded(setup):
    model, reference = wrap_with_reference(Routed(), setup, compute_dtype=torch.bfloat16)
    model(tokens_for(0, 0), run=writing(lambda weight: weight.data[3].fill_(0.5)))
    for block in reference.blocks:
        block.up.weight.data[3] = 0.5
    assert_same_weights(model, reference, rtol=0, atol=0)


@on_ranks(2)
def test_a_write_that_no_counter_sees_does_not_cut_shared_weights_off_from_their_shards():
    run = writing(lambda weight: weight.detach().numpy()[0].fill(0.1))
    train_both(*wrap_with_reference(Routed(), device="cpu"), along((0, 1, 2), run=run))


class WithMomentumEncoder(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.query = TinyModel()
        self.key = TinyModel().requires_grad_(False)
        self.update = update

    def forward(self, tokens):
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                self.update(key, query)
        return self.query(tokens) + self.key(tokens)


MOMENTUM_UPDATES = {
    "assigning": lambda key, query: setattr(key, "data", key.data * 0.75 + query.data * 0.25),
    "data": lambda key, query: key.data.mul_(0.75).add_(query.data, alpha=0.25),
    "in place": lambda key, query: key.lerp_(query, 0.25),
    "copying": lambda key, query: key.copy_(key * 0.75 + query * 0.25),
}


@everywhere
def test_a_forward_may_write_one_units_weights_from_anothers(setup):
    for update in MOMENTUM_UPDATES.values():
        model, reference = wrap_with_reference(WithMomentumEncoder(update), setup)
        for _ in range(2):
            torch.testing.assert_close(*(call_model(each, 0, 0) for each in (model, reference)))
        assert_same_weights(model, reference)


@everywhere
def test_a_moving_average_that_the_compute_dtype_would_round_away_is_refused(setup):
    for update in MOMENTUM_UPDATES.values():
        model, reference = wrap_with_reference(WithMomentumEncoder(update), setup, compute_dtype=torch.bfloat16)
        with pytest.raises(RuntimeError, match=r"The frozen 'key\..*compute_dtype=None"):
            call_model(model, 0, 0)
        assert_same_weights(model, reference, rtol=0, atol=0)


@everywhere
def test_a_method_that_loads_its_arguments_does_not_round_them(setup):
    class Loading(TinyModel):
        def load(self, state, scale, shift):
            self.load_state_dict(state)
            self.blocks[0].up.weight.data.copy_(scale)
            self.blocks[1].up.bias.data = shift

    model, reference = wrap_with_reference(Loading(), setup, compute_dtype=torch.bfloat16)
    state = {key: value / 3 for key, value in copy.deepcopy(reference.state_dict()).items()}
    for each in (model, reference):
        each.load(state, state["blocks.2.up.weight"].clone(), state["blocks.2.up.bias"].clone())
    assert_same_weights(model, reference, rtol=0, atol=0)


DISPUTES = {
    "different values": lambda weight: weight.data.add_(dist.get_rank() + 1),
    "one rank only": lambda weight: is_last_rank() and weight.data[0, 0].add_(1),
}


@pytest.mark.parametrize("keywords", [{}, {"shard_size": 1}], ids=["sharded", "replicated"])
@pytest.mark.parametrize("write", DISPUTES)
@on_several_ranks
def test_writes_that_differ_are_refused_with_the_weights_intact(setup, write, keywords):
    model, reference = wrap_with_reference(Routed(), setup, **keywords)
    with pytest.raises(RuntimeError, match=r"'blocks.0.up.weight' was modified.*no weight was changed"):
        model(tokens_for(0, 0), run=writing(DISPUTES[write]))
    assert_same_weights(model, reference, rtol=0, atol=0)
    train_both(model, reference, steps=2)


@on_several_ranks
def test_a_write_that_changes_nothing_needs_no_other_rank(setup):
    run = writing(lambda weight: weight.data.clamp_(-9, 9))
    train_both(*wrap_with_reference(Routed(), setup), along([0], [1, 2], run=run))


@everywhere
def test_a_forward_that_fails_takes_its_writes_with_it(setup):
    def run(block, hidden):
        block(hidden)
        block.up.weight.data.zero_()
        raise KeyError

    model, reference = wrap_with_reference(Routed(), setup)
    with pytest.raises(KeyError):
        model(tokens_for(0, 0), run=run)
    train_both(model, reference, steps=1)


@everywhere
def test_backward_notices_a_write_after_the_weights_use(setup):
    def run(block, hidden):
        output = block(hidden)
        with torch.no_grad():
            block.up.weight.mul_(2)
        return output

    for each in wrap_with_reference(Routed(), setup):
        loss = each(tokens_for(0, 0), run=run)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@everywhere
def test_a_parametrization_may_come_and_go_inside_forward(setup):
    def run(block, hidden):
        block.norm(hidden)
        parametrize.register_parametrization(block.up, "weight", nn.Tanh())
        output = block(hidden)
        parametrize.remove_parametrizations(block.up, "weight", leave_parametrized=False)
        return output

    train_both(*wrap_with_reference(Routed(), setup), along((0, 1, 2), run=run), steps=2)


@pytest.mark.parametrize("checkpointing", [False, True])
@everywhere
def test_lora_on_fused_experts(setup, checkpointing):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    module = peft.get_peft_model(build("mixtral"), config)
    assert any("experts" in name for name, each in module.named_parameters() if each.requires_grad)
    train_alike(*wrap_with_reference(module, setup), loss_on(text_for), checkpointing)


@everywhere
def test_methods_that_are_called_between_steps_work_on_the_masters(setup):
    config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
    model, reference = wrap_with_reference(
        peft.get_peft_model(TinyModel(), config), setup, compute_dtype=torch.bfloat16
    )
    for method in ("merge_adapter", "unmerge_adapter", "merge_adapter"):
        for each in (model, reference):
            getattr(each, method)()
        assert_same_weights(model, reference)


@on_ranks(2)
def test_stepping_inside_forward_is_refused_before_any_change():
    model, reference = wrap_with_reference(Routed())
    optimizer = sgd(model.parameters())
    call_model(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match="stepped inside a forward"):
        model(tokens_for(0, 0), run=lambda block, hidden: optimizer.step())
    assert_same_weights(model, reference, rtol=0, atol=0)


@pytest.mark.parametrize("setup", ["shared-memory", "simulated", "strict"])
@on_ranks(1)
def test_an_offload_context_keeps_writes_too(setup):
    module = Routed()
    halving = writing(lambda weight: weight.data.mul_(0.5))
    expected = module.blocks[0].up.weight.detach() / 4
    with ForwardBackwardOffloadHookContext(module, SETUPS[setup]()["device"], strategy="module"):
        module(tokens_for(0, 0), (0, 1, 0), halving)
    assert torch.equal(module.blocks[0].up.weight, expected)
