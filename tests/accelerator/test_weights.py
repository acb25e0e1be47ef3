"""Weights that meet the device's tensors where no unit has announced them."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shardoffload import AdamW, Placement, ShardedOffloadModel
from tests.accelerator.support import Accelerator, on_accelerators, planned_on_device
from tests.reference import (
    SETUPS,
    TinyModel,
    assert_same_gradients,
    backward_on_both,
    on_device,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere
from tests.scenarios.models import perceptron


class ChunkedLoss(torch.autograd.Function):
    """As fused losses are written: it reads the weight by address, and fills a gradient that is made like it."""

    @staticmethod
    def forward(ctx, hidden, weight):
        assert weight.data_ptr() and (weight.dtype, weight.device) == (hidden.dtype, hidden.device)
        ctx.save_for_backward(hidden, weight)
        return (hidden @ weight.T).float().logsumexp(-1).mean()

    @staticmethod
    def backward(ctx, slope):
        hidden, weight = ctx.saved_tensors
        of_logits = ((hidden @ weight.T).float().softmax(-1) * slope / len(hidden)).to(hidden.dtype)
        of_weight = torch.zeros_like(weight)
        of_weight += of_logits.T @ hidden
        return of_logits @ weight, of_weight


bound_before_wrapping = ChunkedLoss.apply


def mean_of(logits):
    return logits.float().logsumexp(-1).mean()


# Those that plain PyTorch computes in the weight's own dtype.
USES = {
    "function": bound_before_wrapping,
    "function-of-a-view": lambda hidden, weight: ChunkedLoss.apply(hidden, weight[2:]),
    "function-of-a-detached-weight": lambda hidden, weight: ChunkedLoss.apply(hidden, weight.detach()),
    "linear": lambda hidden, weight: mean_of(F.linear(hidden, weight)),
    "transposed": lambda hidden, weight: mean_of(hidden @ weight.T),
    "einsum": lambda hidden, weight: mean_of(torch.einsum("td,vd->tv", hidden, weight.data)),
    "checkpointed": lambda hidden, weight: checkpoint(lambda h: mean_of(h @ weight.t()), hidden, use_reentrant=False),
    "reentrant": lambda hidden, weight: checkpoint(lambda h, w: mean_of(h @ w.t()), hidden, weight, use_reentrant=True),
    "widened": lambda hidden, weight: mean_of(hidden.float() @ weight.float().T),
    "cast": lambda hidden, weight: mean_of(F.linear(hidden, weight.to(hidden.dtype))),
}
IN_FP32 = {
    "normalized": lambda hidden, weight: mean_of(hidden @ F.normalize(weight).T),
    "indexed": lambda hidden, weight: (hidden * weight[hidden.argmax(-1)]).mean(),
    "looked-up": lambda hidden, weight: (hidden * F.embedding(hidden.argmax(-1), weight)).mean(),
    "broadcast": lambda hidden, weight: (hidden[:, None] - weight).square().mean(),
}


class Headless(TinyModel):
    def forward(self, tokens, use=None):
        hidden = self.blocks[0](self.embedding(tokens)).flatten(0, 1)
        return use(hidden, self.head.weight) if use else hidden


def using(use, after_forward):
    def loss_of(model, step, rank):
        tokens = tokens_for(step, rank)
        return use(model(tokens), model.head.weight) if after_forward else model(tokens, use)

    return loss_of


@pytest.mark.parametrize("after_forward", [False, True])
@everywhere
def test_every_use_of_an_untied_heads_weight(setup, after_forward):
    model, reference = wrap_with_reference(Headless(tied=False), setup)
    for use in (USES | IN_FP32).values():
        train_both(model, reference, using(use, after_forward), steps=1)


@pytest.mark.parametrize("after_forward", [False, True])
@on_accelerators(1)
def test_a_bf16_models_weight_meets_its_activations_although_its_master_is_fp32(setup, after_forward):
    model, reference = wrap_with_reference(Headless(tied=False).bfloat16(), setup)
    for use in USES.values():
        backward_on_both(model, reference, 0, using(use, after_forward))
        assert_same_gradients(model, reference, check_dtype=False, rtol=2**-7, atol=0)
        model.zero_grad()
        reference.zero_grad()


@pytest.mark.parametrize("after_forward", [False, True])
@on_accelerators(2)
def test_a_fused_loss_moves_the_head_once_each_way(setup, after_forward):
    model, _ = wrap_with_reference(Headless(width=64, blocks=1, tied=False), setup)
    for _ in range(2):
        model.zero_grad()
        using(ChunkedLoss.apply, after_forward)(model, 0, 0).backward()
        moved = model.step_summary().bytes
    assert moved == model.planned_traffic


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clamp_(-0.1, 0.1).sum()


@everywhere
def test_a_function_may_write_a_weight_between_steps(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    with torch.no_grad():
        torch.testing.assert_close(Clamp.apply(model.head.weight), Clamp.apply(reference.head.weight))
    train_both(model, reference, steps=1)


@on_accelerators(2)
def test_weights_still_meet_cpu_tensors(setup):
    module = perceptron(7, 5)
    weight = module[0].weight.detach().clone()
    model = ShardedOffloadModel(module, **SETUPS[setup]())
    assert model.module[0].weight.device == model.device
    with torch.no_grad():
        module[0].weight.add_(torch.ones(5, 7))
    assert torch.equal(module[0].weight, weight + 1)
    assert torch.equal(module[0].weight.cpu(), weight + 1)
    assert torch.equal(module[0].weight.whole(), weight + 1)
    (module[0].weight - weight).square().sum().backward()
    torch.testing.assert_close(module[0].weight.grad.whole(), torch.full((5, 7), 2.0))


@on_accelerators(2)
def test_a_stock_optimizers_state_stays_on_the_host(setup):
    accelerator = Accelerator(setup)
    model = ShardedOffloadModel(perceptron(*[256] * 9), device=accelerator.device, placement=Placement(update="cpu"))
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        model(torch.ones(1, 256)).sum().backward()
        accelerator.reset_peak()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        assert accelerator.peak < 256 * 256


@on_accelerators(2)
def test_a_penalty_on_every_weight_does_not_put_all_gradients_on_the_device(setup):
    peaks = []
    for depth in (8, 15):
        accelerator = Accelerator(setup)
        model = ShardedOffloadModel(perceptron(*[256] * depth), device=accelerator.device)
        (model(torch.ones(1, 256)).sum() + sum(each.square().sum() for each in model.parameters())).backward()
        peaks.append(accelerator.peak)
        del model
    assert peaks[1] == pytest.approx(peaks[0], rel=0.05)


@on_accelerators(2)
def test_backward_runs_on_the_thread_that_called_it(setup):
    model, _ = wrap_with_reference(TinyModel(), setup)
    threads = set()

    def backward():
        with torch.inference_mode(False):  # It switches autograd's threads back on.
            loss = model(tokens_for(0, 0))
            loss.register_hook(lambda _: threads.add(threading.current_thread()))
            loss.backward()

    other = threading.Thread(target=backward)
    other.start()
    other.join()
    backward()
    assert threads == {other, threading.current_thread()}


@pytest.mark.parametrize("placement", [{}, {"params": "device"}], ids=str)
@everywhere
def test_channels_last_weights_reach_forward_in_that_format(setup, placement):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 6, 1), nn.Conv2d(6, 2, 2))
    model, reference = wrap_with_reference(
        module.to(memory_format=torch.channels_last), setup, placement=Placement(**placement)
    )
    strides = {module: [], reference: []}
    for each, seen in strides.items():
        for layer in (each[0], each[2], each[3]):
            layer.register_forward_hook(
                lambda conv, _, out, seen=seen: seen.append((conv.weight.stride(), out.stride()))
            )

    def loss_of(each, step, rank):
        return each(torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(step + 9 * rank))).square().mean()

    train_both(model, reference, loss_of)
    assert strides[module][:3] == strides[reference][:3]
    assert model.to(memory_format=torch.channels_last) is model


def test_the_memory_format_cannot_change_after_wrapping():
    model = ShardedOffloadModel(nn.Conv2d(3, 4, 3), device="cpu")
    with pytest.raises(RuntimeError, match=r"'weight' is sharded, so its memory format is fixed"):
        model.to(memory_format=torch.channels_last)


@on_accelerators(1, 2)
def test_a_model_that_is_already_on_the_device_is_wrapped_inside_its_budget(setup):
    module = perceptron(*[256] * 16)
    reference = copy.deepcopy(module)
    budget = int(1.1 * sum(each.nbytes for each in module.parameters()))
    accelerator = Accelerator(setup)
    placement = Placement(device_memory=budget, activation_memory="40kB", update="cpu")
    model = ShardedOffloadModel(module.to(accelerator.torch_device), device=accelerator.device, placement=placement)
    assert planned_on_device(model) > 0.8 * budget
    optimizer = AdamW(model.parameters())
    model(torch.ones(1, 256)).sum().backward()
    peak = accelerator.peak
    on_device(reference, model.device)(torch.ones(1, 256)).sum().backward()
    assert_same_gradients(model, reference)
    optimizer.step()
    assert peak <= budget
