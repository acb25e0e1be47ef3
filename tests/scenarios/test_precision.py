"""Mixed dtypes, autocast and loss scaling."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from tests.reference import (
    TinyModel,
    assert_same_weights,
    call_model,
    is_last_rank,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere
from tests.scenarios.models import features_for, mean_square, perceptron
from tests.scenarios.test_accumulation import snapshot


def assert_mean_of_ranks_gradients(model, computing, loss_of, resolution):
    """Each rank's gradient is exact in the narrow dtype. Only their sum may be rounded, once for each rank."""
    size = dist.get_world_size()
    loss = loss_of(model, 0, dist.get_rank())
    loss.backward()
    assert torch.equal(loss, loss_of(computing, 0, dist.get_rank()))
    ours, theirs = ([p for p in each.parameters() if p.requires_grad] for each in (model, computing))
    by_rank = [torch.autograd.grad(loss_of(computing, 0, rank), theirs) for rank in range(size)]
    for parameter, *parts in zip(ours, *by_rank, strict=True):
        largest = max(part.abs().max().item() for part in parts)
        exact = sum(part.float() for part in parts) / size
        torch.testing.assert_close(parameter.grad.whole(), exact.cpu(), rtol=0, atol=size * largest * resolution)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(7)
        self.dense = nn.Linear(7, 11, dtype=torch.bfloat16)
        self.quantized = nn.Parameter(torch.randint(-99, 99, (5, 11), dtype=torch.int8), requires_grad=False)
        self.adapter = nn.Linear(11, 5)

    def forward(self, rows):
        dtypes = [each.dtype for each in self.parameters()]
        assert dtypes == [torch.int8, *[torch.float32] * 2, *[torch.bfloat16] * 2, *[torch.float32] * 2]
        hidden = self.dense(self.norm(rows).bfloat16())
        return nn.functional.linear(hidden, self.quantized.bfloat16() / 99) + self.adapter(hidden.float())


@everywhere
def test_one_block_holds_bf16_fp32_and_integer_weights(setup):
    model, reference = wrap_with_reference(Mixed(), setup, no_split_module_classes=[Mixed])
    assert_mean_of_ranks_gradients(model, reference, mean_square, 2**-8)
    expected = {name: each.detach().whole() for name, each in model.named_parameters()}
    for name, each in model.named_parameters():
        if each.requires_grad:
            expected[name].sub_(each.grad.whole(), alpha=0.1)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    reference.load_state_dict(expected)
    assert_same_weights(model, reference)
    assert torch.equal(mean_square(model, 1, 0), mean_square(reference, 1, 0))


@everywhere
def test_tiny_updates_add_up_and_buffers_are_not_rounded(setup):
    module = nn.Linear(7, 1, bias=False)
    nn.init.ones_(module.weight)
    module.register_buffer("table", torch.tensor([1 + 2**-20]))
    model, _ = wrap_with_reference(module, setup, compute_dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-11)  # an eighth of the step below 1 in bf16
    for _ in range(8):
        model(torch.full((7,), float(dist.get_world_size() * (dist.get_rank() == 0)))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model(torch.eye(7)).flatten().tolist() == [1 - 2**-8] * 7
    assert module.table.item() == 1 + 2**-20


@everywhere
def test_autocast(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    loss_of = torch.autocast(model.device.type, torch.bfloat16)(call_model)
    assert_mean_of_ranks_gradients(model, reference, loss_of, 2**-22)


@everywhere
def test_autocast_leaves_the_librarys_own_arithmetic_alone(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    loss_of = torch.autocast("cpu", enabled=False)(call_model)
    loss_of(model, 0, dist.get_rank()).backward()
    with torch.autocast("cpu", torch.bfloat16), torch.autocast(model.device.type, torch.bfloat16):
        norms = [model.clip_grad_norm_(math.inf), nn.utils.clip_grad_norm_(model.parameters(), 1e9)]
    model.zero_grad()
    torch.stack([loss_of(reference, 0, rank) for rank in range(dist.get_world_size())]).mean().backward()
    torch.testing.assert_close(norms, [nn.utils.clip_grad_norm_(reference.parameters(), 1e9)] * 2, check_device=False)


SCALERS = {"ours": shardoffload.GradScaler, "stock": torch.amp.GradScaler}
ADAM = {"lr": 0.01, "eps": 1e-4}
OPTIMIZERS = {
    "sgd": (sgd, sgd),
    "fused": (partial(torch.optim.AdamW, fused=True, **ADAM), partial(torch.optim.AdamW, **ADAM)),
    "ours": (partial(shardoffload.AdamW, **ADAM), partial(torch.optim.AdamW, **ADAM)),
}


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@everywhere
def test_fp16_overflow_is_one_decision(setup, scaler, optimizer):
    model, masters = wrap_with_reference(perceptron(7, 11, 3), setup, compute_dtype=torch.float16)
    ours, theirs = (make(each.parameters()) for make, each in zip(OPTIMIZERS[optimizer], (model, masters), strict=True))
    scaler, scale = SCALERS[scaler](model.device.type, init_scale=256.0, growth_interval=2), 256.0
    rank, size = dist.get_rank(), dist.get_world_size()
    for step, (event, growth) in enumerate([("", 1), ("one rank", 0.5), ("one shard", 0.5), ("clip", 1), ("", 2)]):
        before = snapshot(model, ours)
        loss = model(features_for(step, rank)).float().square().mean()
        scaler.scale(loss * (1e6 if event == "one rank" and is_last_rank() else 1)).backward()
        if event == "one shard":
            model.module[2].bias.grad[-1] = math.inf
        for master, parameter in zip(masters.parameters(), model.parameters(), strict=True):
            master.grad = parameter.grad.whole().to(model.device) / scale
        if event == "clip":
            computing = copy.deepcopy(masters)
            computing.zero_grad()
            torch.stack([mean_square(computing, step, each) for each in range(size)]).mean().backward()
            scaler.unscale_(ours)
            norm = model.clip_grad_norm_(0.1).to(model.device)
            torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(masters.parameters(), 0.1))
            torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(computing.parameters(), 1), rtol=2**-8, atol=0)
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        scale *= growth
        assert scaler.get_scale() == scale
        if growth < 1:
            torch.testing.assert_close(snapshot(model, ours), before, rtol=0, atol=0)
        else:
            theirs.step()
    assert_same_weights(model, masters)


@pytest.mark.parametrize("scaler", SCALERS)
@everywhere
def test_one_scaler_for_two_optimizers_and_a_plain_parameter(setup, scaler):
    """An overflow skips only the optimizer that it belongs to, and on every rank."""
    model, reference = wrap_with_reference(TinyModel(), setup)
    for each, scaling in ((model, SCALERS[scaler]), (reference, torch.amp.GradScaler)):
        scaling, temperature = scaling(model.device.type, 8.0), nn.Parameter(torch.ones((), device=model.device))
        matrices, rest = ([p for p in each.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
        optimizers = [sgd(matrices), sgd([*rest, temperature])]
        for step in range(3):
            ranks = [dist.get_rank()] if each is model else range(dist.get_world_size())
            loss = torch.stack([call_model(each, step, rank) for rank in ranks]).mean() + temperature
            scaling.scale(loss).backward()
            if step == 1:
                each.blocks[0].gain.grad.fill_(math.nan)
            if step == 2 and (each is reference or is_last_rank()):
                temperature.grad.fill_(math.inf)
            for optimizer in optimizers:
                scaling.step(optimizer)
                optimizer.zero_grad()
            scaling.update()
        assert scaling.get_scale() == 2
    assert_same_weights(model, reference)


@everywhere
def test_fp32_inputs_meet_float64_weights(setup):
    model, masters = wrap_with_reference(perceptron(7, 11, 3), setup, compute_dtype=torch.float64)
    reference = masters.double()
    torch.testing.assert_close(model(features_for(0, 0)), reference(features_for(0, 0).double()))


@everywhere
def test_float64_stays_float64(setup):
    train_both(*wrap_with_reference(TinyModel().double(), setup), clip=0.5)
