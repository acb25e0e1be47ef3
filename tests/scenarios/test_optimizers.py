"""Every dense optimizer in `torch.optim`, and the ways in which loops use them."""

import copy
import inspect
import os
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardoffload
from shardoffload import torch_private
from shardoffload.optim import muon
from shardoffload.sharding import ShardedTensor
from shardoffload.sharding.tensors.piece import Piece
from tests.reference import (
    TinyModel,
    assert_same_weights,
    backward_on_both,
    call_model,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks

KINDS = {name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
STOCK = sorted(KINDS.keys() - {"Optimizer", "SparseAdam", "LBFGS"})
NEED_WHOLE_TENSORS = {"Adafactor", "Rprop"}
OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.9, "nesterov": True, "amsgrad": True, "centered": True}


def forms_of(name):
    """The optimizer in each of its implementations, with every option that adds state or arithmetic."""
    accepted = inspect.signature(getattr(torch.optim, name)).parameters
    options = {key: value for key, value in OPTIONS.items() if key in accepted}
    forms = [{}, *({key: True} for key in ("foreach", "fused") if key in accepted)]
    return [partial(getattr(torch.optim, name), **options, **form) for form in forms]


def step_both(model, reference, make, steps=2):
    """Both see the same gradients, bit for bit, so that the optimizers alone are compared."""
    pair = [
        [p for p in each.parameters() if p.ndim == 2 or make.func is not torch.optim.Muon]
        for each in (model, reference)
    ]
    optimizers = [make(each) for each in pair]
    for step in range(steps):
        call_model(model, step, dist.get_rank()).backward()
        for ours, theirs in zip(*pair, strict=True):
            theirs.grad = ours.grad.whole().to(model.device)
        with mock.patch.object(Piece, "gather", autospec=True, side_effect=Piece.gather) as gather:
            optimizers[0].step()
        assert gather.called == (make.func.__name__ in NEED_WHOLE_TENSORS), make
        optimizers[1].step()
        model.zero_grad()
    assert_same_weights(model, reference)


@pytest.mark.parametrize("name", STOCK)
@everywhere
def test_every_stock_optimizer(setup, name):
    model, reference = wrap_with_reference(TinyModel(blocks=1), setup)
    for make in forms_of(name):
        step_both(model, reference, make)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2}])
@everywhere
def test_muon_orthogonalizes_each_matrix_on_one_rank(setup, options):
    model, reference = wrap_with_reference(TinyModel(tied=False), setup)
    with mock.patch.object(torch_private, "orthogonalize", side_effect=torch_private.orthogonalize) as calls:
        step_both(model, reference, partial(torch.optim.Muon, lr=0.1, **options), steps=3)
    counts = model.ranks.gather("count", calls.call_count)
    assert sum(counts) == 3 * 8 and min(counts) >= 3 * 2


@on_ranks(1, 2, 4)
def test_muon_over_replicas_several_models_and_a_plain_parameter():
    pairs = [wrap_with_reference(TinyModel(blocks=1), shard_size=min(size, dist.get_world_size())) for size in (2, 4)]
    plain = [nn.Parameter(torch.ones(3, 5)) for _ in range(2)]
    matrices = [[p for pair in pairs for p in pair[side].parameters() if p.ndim == 2] for side in range(2)]
    optimizers = [torch.optim.Muon([own, *each], lr=0.1) for own, each in zip(plain, matrices, strict=True)]
    for step in range(2):
        for ours, theirs in zip([plain[0], *matrices[0]], [plain[1], *matrices[1]], strict=True):
            theirs.grad = torch.randn(theirs.shape) if step or len(theirs) != 11 else None
            ours.grad = copy.deepcopy(theirs.grad)
        for each in optimizers:
            each.step()
    torch.testing.assert_close(*plain)
    for pair in pairs:
        assert_same_weights(*pair)
    optimizer = weakref.ref(optimizers.pop(0))
    assert optimizer() is None


@on_ranks(2)
def test_muon_goes_on_from_a_whole_momentum():
    model, reference = wrap_with_reference(TinyModel(blocks=1))
    pairs = [pair for pair in zip(model.parameters(), reference.parameters(), strict=True) if pair[0].ndim == 2]
    ours, theirs = (torch.optim.Muon(each, lr=0.1) for each in zip(*pairs, strict=True))
    for mine, plain in pairs:
        mine.grad = plain.grad = torch.randn(plain.shape)
        theirs.state[plain]["momentum_buffer"] = torch.randn(plain.shape)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    ours.step()
    theirs.step()
    assert_same_weights(model, reference)


@given(st.lists(st.integers(0, 100)), st.integers(1, 5))
def test_dealing_gives_out_everything_once_and_bounds_each_hand(costs, owners):
    rounds = list(muon.deal(costs, owners))
    assert sorted(index for hands in rounds for hand in hands for index in hand) == list(range(len(costs)))
    for hands in rounds:
        assert max(sum(costs[index] for index in hand) for hand in hands) == costs[hands[0][0]]
    assert all(all(hands) for hands in rounds[:-1])


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
@everywhere
def test_lbfgs_follows_the_mean_loss(setup, line_search):
    model, reference = wrap_with_reference(TinyModel(blocks=1).double(), setup)
    for each, ranks in ((model, [dist.get_rank()]), (reference, range(dist.get_world_size()))):
        optimizer = torch.optim.LBFGS(each.parameters(), lr=4, max_iter=3, line_search_fn=line_search)

        def closure(each=each, ranks=ranks):
            each.zero_grad()
            (loss := torch.stack([call_model(each, 0, rank) for rank in ranks]).mean()).backward()
            return loss

        optimizer.step(closure)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("kind", [shardoffload.AdamW, torch.optim.AdamW])
@everywhere
def test_groups_a_scheduler_and_closures(setup, kind):
    def train(model, kind, ranks):
        named = dict(model.named_parameters())
        groups = [
            {"params": [p for name, p in named.items() if p.ndim < 2 and "norm" not in name], "weight_decay": 0},
            {"params": [p for name, p in named.items() if "norm" in name], "lr": 0.1, "betas": (0.5, 0.9)},
            {"params": [p for p in named.values() if p.ndim == 2], "weight_decay": 0.3},
        ]
        optimizer = kind(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1, 0.03], total_steps=5)

        def closure():
            optimizer.zero_grad()
            (loss := torch.stack([call_model(model, scheduler.last_epoch, rank) for rank in ranks]).mean()).backward()
            return loss

        for _ in range(4):
            assert optimizer.step(closure).requires_grad
            scheduler.step()
        return [[p.shape for p in group["params"]] for group in groups]

    model, reference = wrap_with_reference(TinyModel().double(), setup)
    assert train(model, kind, [dist.get_rank()]) == train(reference, torch.optim.AdamW, range(dist.get_world_size()))
    assert_same_weights(model, reference)


@everywhere
def test_several_optimizers_share_one_model(setup):
    model, reference = wrap_with_reference(TinyModel().double(), setup)
    optimizers = [
        make([p for p in each.parameters() if p.ndim == ndim])
        for each, adamw in ((model, shardoffload.AdamW), (reference, torch.optim.AdamW))
        for ndim, make in enumerate([sgd, adamw, torch.optim.Adafactor])
    ]
    for step in range(3):
        backward_on_both(model, reference, step)
        model.clip_grad_norm_(0.5)
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)


@pytest.mark.parametrize("kind", [shardoffload.AdamW, torch.optim.AdamW, torch.optim.Adagrad])
@everywhere
def test_an_optimizer_that_was_built_and_used_before_wrapping(setup, kind):
    module = TinyModel(blocks=1).double()
    reference = copy.deepcopy(module)
    stock = torch.optim.AdamW if kind is shardoffload.AdamW else kind
    ours, theirs = kind(module.parameters()), stock(reference.parameters())
    for each, optimizer in ((module, ours), (reference, theirs)):
        call_model(each, 9, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    model, _ = wrap_with_reference(module, setup)
    train_both(model, reference, optimizer=lambda _: ours, reference_optimizer=lambda _: theirs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@everywhere
def test_evaluating_before_the_optimizer_is_built(setup, mode):
    model, reference = wrap_with_reference(TinyModel().double(), setup)
    with mode():
        torch.testing.assert_close(call_model(model.eval(), 0, 0), call_model(reference, 0, 0))
    train_both(model.train(), reference, optimizer=shardoffload.AdamW, reference_optimizer=torch.optim.AdamW)


@pytest.mark.parametrize("kind", [shardoffload.AdamW, torch.optim.AdamW])
@on_ranks(2)
def test_optimizer_state_is_sharded_and_can_be_rolled_back(kind):
    model, reference = wrap_with_reference(TinyModel().double())
    ours, theirs = kind(model.parameters()), torch.optim.AdamW(reference.parameters())
    train = partial(
        train_both, model, reference, optimizer=lambda _: ours, reference_optimizer=lambda _: theirs, steps=1
    )
    train()
    assert all(isinstance(state["exp_avg"], ShardedTensor) for state in ours.state.values())
    kept = {each: copy.deepcopy(each.state_dict()) for each in (model, ours, reference, theirs)}
    train()
    for each, state in kept.items():
        each.load_state_dict(state)
    train()


@on_ranks(2)
def test_training_needs_no_compiler():
    with mock.patch.dict(os.environ, PATH=""), mock.patch("subprocess.Popen", side_effect=FileNotFoundError):
        for kind in (shardoffload.AdamW, partial(torch.optim.AdamW, fused=True)):
            pair = wrap_with_reference(TinyModel().double(), "simulated")
            train_both(*pair, optimizer=kind, reference_optimizer=torch.optim.AdamW, steps=1)
