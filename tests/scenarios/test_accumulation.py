"""Accumulating, clearing and clipping gradients."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from shardoffload import NonFiniteGradientError, Placement
from shardoffload.sharding import ShardedTensor
from shardoffload.testing import SimulatedDevice
from tests.reference import (
    TinyModel,
    assert_same_gradients,
    assert_same_weights,
    backward_on_both,
    call_model,
    is_last_rank,
    sgd,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import Routed, along


@pytest.mark.parametrize("tier", ["cpu", "device"])
@everywhere
def test_micro_batches_match_one_step_on_all_the_data(setup, tier):
    model, reference = wrap_with_reference(TinyModel(), setup, placement=Placement(tier, tier, tier))
    optimizers = [sgd(model.parameters()), sgd(reference.parameters())]
    for step in range(2):
        with model.no_sync():
            for batch in range(2):
                (call_model(model, 3 * step + batch, dist.get_rank()) / 3).backward()
            assert all(len(each.grad.local()) == len(each.span) for each in model.parameters())
        (call_model(model, 3 * step + 2, dist.get_rank()) / 3).backward()
        batches = [tokens_for(3 * step + batch, rank) for batch in range(3) for rank in range(dist.get_world_size())]
        reference(torch.cat(batches)).backward()
        assert_same_gradients(model, reference)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)


@everywhere
def test_the_mean_over_unequal_numbers_of_tokens(setup):
    def batch_for(index, rank):
        tokens = tokens_for(index, rank)
        return tokens, tokens.roll(1, 1).masked_fill(torch.arange(7) >= rank * (3 * index + 1), -100)

    def cross_entropy(model, tokens, labels, reduction):
        logits = model(tokens).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels.flatten().to(logits.device), reduction=reduction)

    model, reference = wrap_with_reference(nn.Sequential(nn.Embedding(23, 7), nn.Linear(7, 23)), setup)
    batches = [batch_for(index, dist.get_rank()) for index in range(2)]
    dist.all_reduce(count := sum((labels != -100).sum() for _, labels in batches))
    for batch in batches:
        (cross_entropy(model, *batch, "sum") * dist.get_world_size() / count).backward()
    everything = [batch_for(index, rank) for index in range(2) for rank in range(dist.get_world_size())]
    cross_entropy(reference, *map(torch.cat, zip(*everything, strict=True)), "mean").backward()
    assert_same_gradients(model, reference)


def by_hand(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


def zero_by_hand(model, optimizer):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


@everywhere
def test_every_way_to_clear_gradients(setup):
    ways = [
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, optimizer: getattr(model, "module", model).zero_grad(),
        lambda model, optimizer: model.blocks[0].up.zero_grad(set_to_none=False),
        by_hand,
        zero_by_hand,
    ]
    pair = wrap_with_reference(Routed(), setup)
    optimizers = [sgd(each.parameters()) for each in pair]
    for step, clear in enumerate(ways):
        backward_on_both(*pair, step, along([0], [1], [0], [2], [2]))
        assert_same_gradients(*pair)
        for model, optimizer in zip(pair, optimizers, strict=True):
            optimizer.step()
            clear(model, optimizer)
    assert_same_weights(*pair)


@everywhere
def test_clipping_sees_the_whole_model(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    ways = [
        lambda *limits: model.clip_grad_norm_(*limits),
        lambda *limits: nn.utils.clip_grad_norm_(model.parameters(), *limits),
        lambda *limits: nn.utils.clip_grad_norm_(model.parameters(), *limits, error_if_nonfinite=True, foreach=True),
    ]
    for step, (clip, order) in enumerate((clip, order) for clip in ways for order in (2, math.inf, 1)):
        backward_on_both(model, reference, step)
        norm, expected = clip(0.05, order), nn.utils.clip_grad_norm_(reference.parameters(), 0.05, order)
        assert type(norm) is torch.Tensor and expected > 0.05
        torch.testing.assert_close(norm.cpu(), expected.cpu())
        assert len(set(model.ranks.gather("compare norms", norm.item()))) == 1
    assert_same_gradients(model, reference)


@everywhere
def test_clipping_by_value_and_editing_gradients(setup):
    pair = wrap_with_reference(TinyModel(), setup)
    backward_on_both(*pair, 0)
    for model in pair:
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        model.head.weight.grad[3] = 0
        model.blocks[0].up.weight.grad /= 3
        model.blocks[1].up.weight.grad = model.blocks[1].up.weight.grad.sign()
        model.blocks[1].down.weight.grad = model.blocks[1].down.weight.grad.data
        model.blocks[2].up.bias.grad = torch.arange(23.0, device=pair[0].device)
        del model.blocks[2].gain.grad
    assert isinstance(pair[0].blocks[2].up.bias.grad, ShardedTensor)
    assert_same_gradients(*pair)
    torch.testing.assert_close(pair[0].clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(pair[1].parameters(), 1.0).cpu())


@on_ranks(2, 3)
def test_clipping_hands_no_tensor_to_the_process_group():
    """So it works in a group, such as NCCL's, that cannot carry the host tensors that gradients rest in."""
    model, reference = wrap_with_reference(TinyModel(), device=SimulatedDevice())
    backward_on_both(model, reference, 0)
    collectives = ["allreduce", "broadcast", "allgather", "send", "recv", "barrier"]
    with mock.patch.multiple(dist.ProcessGroup, **dict.fromkeys(collectives)):
        norms = [model.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(model.parameters(), 0.1)]
        with pytest.raises(TypeError):
            dist.all_reduce(torch.ones(()))
    torch.testing.assert_close(norms, [nn.utils.clip_grad_norm_(reference.parameters(), each) for each in (0.5, 0.1)])


@pytest.mark.parametrize(("dtype", "poison"), [(torch.float32, math.nan), (torch.bfloat16, math.inf)])
@everywhere
def test_a_non_finite_gradient_changes_nothing(setup, dtype, poison):
    model, _ = wrap_with_reference(TinyModel(), setup, compute_dtype=dtype)
    optimizer = shardoffload.AdamW(model.parameters())
    call_model(model, 0, dist.get_rank()).backward()
    optimizer.step()
    before = snapshot(model, optimizer)
    loss = call_model(model, 1, dist.get_rank())
    (loss + model.blocks[1].gain * (poison if is_last_rank() else 0)).backward()
    assert not model.clip_grad_norm_(1.0).isfinite()
    with pytest.raises(NonFiniteGradientError, match=r"'blocks\.1\.gain'.*zero_grad"):
        optimizer.step()
    torch.testing.assert_close(snapshot(model, optimizer), before, rtol=0, atol=0)
    optimizer.zero_grad()
    call_model(model, 2, dist.get_rank()).backward()
    optimizer.step()
    assert all(each.isfinite().all() for each in snapshot(model, optimizer))


def snapshot(model, optimizer):
    tensors = [*model.parameters(), *(each for state in optimizer.state.values() for each in state.values())]
    return [(each.local() if isinstance(each, ShardedTensor) else each).clone() for each in tensors]


@everywhere
def test_backward_twice_through_one_graph(setup):
    def loss_of(model, step, rank):
        loss = call_model(model, step, rank)
        (loss / (1 if hasattr(model, "module") else dist.get_world_size())).backward(retain_graph=True)
        return loss.square()

    train_both(*wrap_with_reference(TinyModel().double(), setup), loss_of, clip=1.0)
