"""Training under the contexts gives plain PyTorch's gradients and weights."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload import (
    ForwardBackwardOffloadHookContext,
    GradientOffloadHookContext,
    ModelOffloadHookContext,
    SavedTensorOffloadContext,
)
from tests.reference import sgd
from tests.toolkit.plain import assert_trains_alike, gpt2, gradients, late_device, resnet, toy, train, with_copy

STRATEGIES = [{"strategy": "module"}, {"num_block": 3}]
either_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
either_device = pytest.mark.parametrize("device", [lambda: "cpu", late_device], ids=["cpu", "simulated"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@either_device
@pytest.mark.parametrize("cut", [*STRATEGIES, {"num_block": 1}, {"num_block": 100}], ids=str)
@pytest.mark.parametrize("build", [toy, gpt2, resnet])
def test_models(build, cut, device):
    model, loss_of = build()
    assert_trains_alike(*with_copy(model), loss_of, [ModelOffloadHookContext(model, device=device(), **cut)])


@pytest.mark.parametrize("num_block", range(1, 16))
def test_any_number_of_blocks(num_block):
    model, loss_of = toy()
    context = ForwardBackwardOffloadHookContext(model, late_device(), num_block=num_block)
    assert_trains_alike(*with_copy(model), loss_of, [context])


@either_strategy
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_every_nesting_order(order, strategy):
    (model, loss_of), device, record = toy(), late_device(), {}
    contexts = [
        ForwardBackwardOffloadHookContext(model, device, **strategy),
        SavedTensorOffloadContext(device=device),
        GradientOffloadHookContext(model, record, device=device),
    ]
    assert_trains_alike(*with_copy(model), loss_of, [contexts[at] for at in order], record)


def test_contexts_nest_in_themselves_and_each_other():
    (model, loss_of), device, record = toy(), late_device(), {}
    whole, recording = ModelOffloadHookContext(model, device=device), GradientOffloadHookContext(model, record)
    inner = ForwardBackwardOffloadHookContext(model.blocks, device, strategy="module")
    assert_trains_alike(*with_copy(model), loss_of, [whole, recording, whole, inner, recording], record)


@either_strategy
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, strategy):
    model, loss_of = toy()
    model, reference = with_copy(model)
    for block in [*model.blocks, *reference.blocks]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)
    assert_trains_alike(model, reference, loss_of, [ModelOffloadHookContext(model, device=late_device(), **strategy)])


class Irregular(nn.Module):
    """Nested inputs, a reused module, an unused one, a sparse gradient, and a weight that is read from outside."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(6))
        self.table = nn.Embedding(5, 6, sparse=True)
        self.twice, self.unused, self.read = (nn.Linear(6, 6) for _ in range(3))
        self.attention = nn.MultiheadAttention(6, 2)
        self.recurrent = nn.LSTM(6, 6)

    def forward(self, batch, *, extra):
        hidden = self.twice(batch["pair"][0] + self.shift + self.table(batch["pair"][1]))
        hidden = self.recurrent(self.attention(hidden, hidden, extra[0])[0])[0]
        return {"out": [nn.functional.linear(self.twice(hidden), self.read.weight) * self.shift]}


def irregular_loss(model, _):
    output = model({"pair": (torch.randn(3, 6), torch.tensor([0, 2, 2]))}, extra=[torch.randn(3, 6)])
    return output["out"][0].square().mean() + model.twice.weight.abs().sum() / 100


def halve(parameter):
    parameter.grad.mul_(0.5)


@either_device
@either_strategy
def test_irregular_model_with_hooks_on_its_parameters(strategy, device):
    def run(model, context):
        torch.manual_seed(1)
        calls = []
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda gradient, name=name: calls.append(name) or gradient * 3)
            parameter.register_post_accumulate_grad_hook(halve)
        with context:
            irregular_loss(model, 0).backward()
        return sorted(calls), gradients(model)

    model, reference = with_copy(Irregular())
    calls, ours = run(model, ModelOffloadHookContext(model, device=device(), **strategy))
    expected_calls, expected = run(reference, ModelOffloadHookContext(reference, enable=False))
    assert calls == expected_calls
    torch.testing.assert_close(ours, expected)


@either_device
def test_autograd_grad_and_second_derivatives(device):
    def penalise(model):
        wanted = [each for each in model.parameters() if each.requires_grad]
        first = torch.autograd.grad(loss_of(model, 0), wanted, create_graph=True)
        sum(each.square().sum() for each in first).backward()
        return first, gradients(model)

    model, loss_of = toy()
    model, reference = with_copy(model)
    with ModelOffloadHookContext(model, device=device(), strategy="module"):
        torch.testing.assert_close(penalise(model), penalise(reference), rtol=1e-4, atol=1e-4)


def step_by_assignment(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data = parameter.data - 0.1 * parameter.grad


def step_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def step_fused(model):
    torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, fused=True).step()


@either_device
@pytest.mark.parametrize("num_block", [1, 2])
@pytest.mark.parametrize("step", [step_by_assignment, step_through_data, step_fused])
def test_no_device_copy_outlives_a_change(step, num_block, device):
    """None of these steps raises a version counter, and the abandoned forward keeps its last block."""

    def run(model):
        loss_of(model, 0).backward()
        abandoned = loss_of(model, 1)
        step(model)
        return abandoned, loss_of(model, 1)

    model, loss_of = toy()
    model, reference = with_copy(model)
    with ForwardBackwardOffloadHookContext(model, device(), num_block=num_block):
        torch.testing.assert_close(run(model), run(reference))


def test_optimizer_built_inside_steps_outside_and_backward_may_follow_the_exit():
    model, loss_of = toy()
    model, reference = with_copy(model)
    context, before = ModelOffloadHookContext(model, device=late_device()), list(model.parameters())
    with context:
        optimizer = sgd(model.parameters())
    torch.manual_seed(1)
    for step in range(2):
        for micro_batch in range(2):
            with context:
                loss = loss_of(model, 2 * step + micro_batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    train(reference, loss_of)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


def test_model_may_change_between_entries():
    model, loss_of = toy()
    model, reference = with_copy(model)
    context = ModelOffloadHookContext(model, device=late_device())
    assert_trains_alike(model, reference, loss_of, [context])
    for each in (model, reference):
        each.blocks[1].up.weight.requires_grad_(True)
        each.blocks[2].requires_grad_(False)
    assert_trains_alike(model, reference, loss_of, [context])
    assert_trains_alike(model.double(), reference.double(), loss_of, [context])


def test_generation_and_autocast():
    model, loss_of = gpt2()
    model, reference = with_copy(model.eval())
    prompt = torch.tensor([[1, 2, 3]])

    def run(model):
        with torch.inference_mode():
            tokens = model.generate(prompt, max_new_tokens=3, do_sample=False)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, 0)
        loss.backward()
        return tokens, gradients(model)

    with ModelOffloadHookContext(model, device=late_device(), strategy="module"):
        torch.testing.assert_close(run(model), run(reference))


@pytest.mark.gpu
@either_strategy
@pytest.mark.parametrize("build", [toy, gpt2])
def test_on_a_gpu(build, strategy):
    model, loss_of = build()
    model, reference = with_copy(model.eval())
    ours = train(model, loss_of, [ModelOffloadHookContext(model, **strategy)])
    torch.testing.assert_close(ours, train(reference, loss_of), rtol=1e-3, atol=1e-4)
