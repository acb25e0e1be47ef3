"""Each rank changes only its own range, so ranks that differ must be stopped before they make a patchwork."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from shardoffload import RankError
from tests.reference import (
    TinyModel,
    assert_same_gradients,
    assert_same_weights,
    backward_on_both,
    call_model,
    is_last_rank,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import on_ranks, on_several_ranks


def with_another_learning_rate(make):
    return lambda model: make(model.parameters(), lr=0.1 + dist.get_rank()).step()


def with_a_gradient_less(model):
    if is_last_rank():
        model.head.weight.grad = None
    sgd(model.parameters()).step()


def with_its_own_noise(model):
    model.head.weight.grad.add_(torch.randn(model.head.weight.shape))


def with_its_own_gradient(model):
    model.head.weight.grad = torch.randn(model.head.weight.shape)


def with_its_own_factor(model):
    model.head.weight.grad.mul_(2 + dist.get_rank())
    sgd(model.parameters()).step()


def with_its_own_state_dict(model):
    state = {name: torch.zeros(each.shape) for name, each in model.state_dict().items()}
    state["blocks.2.up.bias"].normal_()
    model.load_state_dict(state)


def clearing_alone(model):
    if is_last_rank():
        model.zero_grad()
    call_model(model, 0, 0).backward()


def hooking_alone(model):
    handle = model.head.weight.register_hook(torch.neg)
    if is_last_rank():
        handle.remove()
    with handle:
        call_model(model, 0, 0).backward()


MISTAKES = {
    "learning rate": (with_another_learning_rate(torch.optim.SGD), "the lr of group 0 is 0.1 on one and 1.1"),
    "our learning rate": (with_another_learning_rate(shardoffload.AdamW), "Nothing was updated.*ReduceLROnPlateau"),
    "gradients": (with_a_gradient_less, "number of gradients"),
    "initialization": (
        lambda model: nn.init.orthogonal_(model.head.weight),
        "different values to the weight 'embedding",
    ),
    "scale": (lambda model: model.head.weight.data.mul_(2 + dist.get_rank()), "writing the weight.*same numbers"),
    "row": (lambda model: model.head.weight.data[dist.get_rank()].zero_(), "writing the weight.*same numbers"),
    "noise": (with_its_own_noise, "different values to the gradient of 'embedding.*same random seed"),
    "assigned gradient": (with_its_own_gradient, "different values to the gradient"),
    "factor": (with_its_own_factor, "after writing the gradient of 'embedding.*same numbers"),
    "state dict": (with_its_own_state_dict, "different values to the weights in load_state_dict"),
    "clipping": (lambda model: model.clip_grad_norm_(1 + dist.get_rank()), "clip gradients to 1 .* to 2 "),
    "clearing": (clearing_alone, r"Call zero_grad\(\) on every rank"),
    "hook": (hooking_alone, "Register it on every rank"),
}


@pytest.mark.parametrize("keywords", [{}, {"shard_size": 1}], ids=["sharded", "replicated"])
@on_several_ranks
def test_each_mistake_is_named_on_every_rank_and_changes_no_weight(setup, keywords):
    model, reference = wrap_with_reference(TinyModel(), setup, **keywords)
    torch.manual_seed(dist.get_rank())
    for mistake, message in MISTAKES.values():
        call_model(model, 0, dist.get_rank()).backward()
        model.clip_grad_norm_(1.0)
        with pytest.raises(RankError, match=message):
            mistake(model)
        assert_same_weights(model, reference, rtol=0, atol=0)
        model.zero_grad()
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("shard_size", [1, 2])
@on_ranks(2)
def test_noise_that_is_made_like_a_gradient_is_rank_zeros(shard_size):
    model, reference = wrap_with_reference(TinyModel(), shard_size=shard_size)
    backward_on_both(model, reference, 0)
    for each, seed in ((model, dist.get_rank()), (reference, 0)):
        torch.manual_seed(seed)
        each.head.weight.grad.add_(torch.randn_like(each.head.weight.grad))
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_hosts_may_round_differently():
    model, _ = wrap_with_reference(TinyModel())
    with torch.no_grad():
        model.head.weight.copy_(torch.linspace(1, 2, 11) * (1 + 2**-22 * dist.get_rank()))
    torch.testing.assert_close(model.head.weight.whole(), torch.linspace(1, 2, 11).expand(23, 11))
