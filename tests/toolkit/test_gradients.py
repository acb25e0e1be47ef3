"""The monitor and the mixer against their definitions, on plain, offloaded and sharded models."""

import math
import time
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardoffload import GradientMixer, GradientMonitor, GradientOffloadHookContext, ModelOffloadHookContext
from shardoffload.gradients.statistics import describe, select
from shardoffload.sharding import ShardedTensor
from shardoffload.sharding.tensors.piece import Piece
from tests.ranks import run_on_ranks
from tests.reference import TinyModel, assert_same_weights, sgd, tokens_for, wrap_with_reference
from tests.toolkit.plain import assert_no_hooks, gradients, late_device, with_copy

SCALES = {"main": 1.0, "side": 0.25}


class TwoLosses(TinyModel):
    """The side loss does not reach the last block."""

    def __init__(self):
        super().__init__()
        self.blocks[0].norm.bias.requires_grad_(False)

    def forward(self, tokens):
        early = self.blocks[1](self.blocks[0](self.embedding(tokens)))
        main = nn.functional.cross_entropy(self.head(self.blocks[2](early)).flatten(0, 1), tokens.roll(1, 1).flatten())
        return {"main": main, "side": early.square().mean()}


def eight_reductions(gradient):
    signed = {name: getattr(gradient, name)() for name in ("norm", "max", "min", "mean", "median")}
    unsigned = {f"abs_{name}": getattr(gradient.abs(), name)() for name in ("mean", "max", "median")}
    return {name: float(value) for name, value in (signed | unsigned).items()}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)


def mix_by_definition(reference, step, ranks):
    """Sets `.grad` to the mix, and returns each loss's raw gradients."""
    trainable, raw = {name: each for name, each in reference.named_parameters() if each.requires_grad}, {}
    for loss, scale in SCALES.items():
        mean = torch.stack([reference(tokens_for(step, rank))[loss] for rank in range(ranks)]).mean()
        found = torch.autograd.grad(mean, list(trainable.values()), allow_unused=True)
        raw[loss] = {name: gradient for name, gradient in zip(trainable, found, strict=True) if gradient is not None}
        for name, gradient in raw[loss].items():
            earlier = 0 if trainable[name].grad is None else trainable[name].grad
            trainable[name].grad = earlier + gradient / (gradient.norm() + 1e-12) * scale
    return raw


def mix_and_compare(model, reference, one_forward, rank=0, ranks=1):
    monitor, mixer = GradientMonitor(model.named_parameters()), GradientMixer(model.named_parameters(), SCALES)
    optimizers = [sgd(model.parameters()), sgd(reference.parameters())]
    for step in range(2):
        losses = model(tokens_for(step, rank)) if one_forward else None
        for loss in SCALES:
            with monitor(loss), mixer(loss), monitor(f"scaled {loss}"):
                (losses or model(tokens_for(step, rank)))[loss].backward(retain_graph=one_forward)
        raw = mix_by_definition(reference, step, ranks)
        for loss, scale in SCALES.items():
            assert_close(monitor.get_gradients(loss), raw[loss])
            assert_close(monitor.stats(loss), {name: eight_reductions(each) for name, each in raw[loss].items()})
            assert_close([each["norm"] for each in monitor.stats(f"scaled {loss}").values()], [scale] * len(raw[loss]))
        flat = {name: (raw["main"][name].flatten(), side.flatten()) for name, side in raw["side"].items()}
        cosines = {name: float(torch.cosine_similarity(*pair, dim=0)) for name, pair in flat.items()}
        assert_close(monitor.cosine("main", "side"), cosines)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return monitor


@pytest.mark.parametrize("one_forward", [True, False])
@pytest.mark.parametrize("offloaded", [False, True])
def test_on_a_plain_model(offloaded, one_forward):
    torch.manual_seed(0)
    model, reference = with_copy(TwoLosses())
    with ModelOffloadHookContext(model, device=late_device(), enable=offloaded):
        mix_and_compare(model, reference, one_forward)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert_no_hooks(model)


def mix_sharded(setup, one_forward, shard_size=None):
    model, reference = wrap_with_reference(TwoLosses(), setup, shard_size=shard_size)
    gather, wholes = Piece.gather, []

    def gather_one_at_a_time(piece):
        deadline = time.monotonic() + 10
        while any(each() for each in wholes):  # Gloo's thread lets go of a tensor just after its broadcast.
            assert time.monotonic() < deadline
            time.sleep(0.001)
        wholes.append(weakref.ref((whole := gather(piece)).untyped_storage()))
        return whole

    monitor = mix_and_compare(model, reference, one_forward, dist.get_rank(), dist.get_world_size())
    assert_same_weights(model, reference)
    assert all(isinstance(each, ShardedTensor) and each.is_cpu for each in monitor._captured["main"].values())
    with patch.object(Piece, "gather", gather_one_at_a_time):
        with monitor("main"), GradientMixer(model.named_parameters(), SCALES)("main"):
            model(tokens_for(0, dist.get_rank()))["main"].backward()
        cosines = monitor.cosine("main", "side")
        assert not wholes
        return monitor.stats("main"), cosines


@pytest.mark.parametrize(("setup", "one_forward"), [("shared-memory", True), ("simulated", True), ("simulated", False)])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_on_a_sharded_model(ranks, setup, one_forward):
    first, *others = run_on_ranks(ranks, mix_sharded, setup, one_forward)
    assert all(each == first for each in others)


def mix_among_a_users_hooks(setup):
    """One keeps what it sees, and one returns a whole tensor in place of a sharded one."""
    model, reference = wrap_with_reference(TinyModel(), setup)
    kept = {model: [], reference: []}
    for each, ranks in ((model, [dist.get_rank()]), (reference, range(dist.get_world_size()))):
        each.head.weight.register_hook(kept[each].append)
        each.head.weight.register_hook(lambda gradient: gradient * torch.arange(gradient.shape[-1]))
        with GradientMixer(each.named_parameters(), SCALES)("side"):
            for step in range(2):
                torch.stack([each(tokens_for(step, rank)) for rank in ranks]).mean().backward()
    assert_close([each.whole() for each in kept[model]], kept[reference])
    assert_close(model.head.weight.grad.whole(), reference.head.weight.grad)
    assert model.memory_report().held["cpu", "grads"] == model.memory_report().planned["cpu", "grads"]


@pytest.mark.parametrize("setup", ["shared-memory", "simulated"])
def test_on_a_sharded_model_with_other_hooks(setup):
    run_on_ranks(2, mix_among_a_users_hooks, setup)


def test_on_replicas():
    run_on_ranks(2, mix_sharded, "process-group", False, shard_size=1)


def test_they_combine_with_recording():
    model, reference = with_copy(TwoLosses())
    mixer, record = GradientMixer(model.named_parameters(), SCALES), {}
    with ModelOffloadHookContext(model, device=late_device()), GradientOffloadHookContext(model, record):
        for loss in SCALES:
            with mixer(loss):
                model(tokens_for(0, 0))[loss].backward()
    mix_by_definition(reference, 0, 1)
    assert_close(record, gradients(reference))


def test_a_capture_sums_its_own_passes_and_starts_afresh():
    weight = nn.Parameter(torch.ones(2))
    monitor = GradientMonitor([("weight", weight)])
    weight.sum().backward()
    capture = monitor("loss")
    for _ in range(2):
        with capture as entered:
            (2 * weight).sum().backward()
            (3 * weight).sum().backward()
        monitor.stats("loss")
        monitor.get_gradients("loss")["weight"].zero_()
        assert entered is monitor and monitor.get_gradients("loss")["weight"].tolist() == [5, 5]
    assert weight.grad.tolist() == [11, 11]


def test_unknown_and_cleared_names():
    monitor = GradientMonitor(nn.Linear(1, 1).named_parameters())
    with monitor("a"), monitor("b"), monitor("c"):
        pass
    monitor.clear("a")
    assert monitor.get_gradients("a") == monitor.stats("b") == {}
    with pytest.raises(ValueError, match=r"'a'.*\['b', 'c'\]"):
        monitor.stats("a")
    monitor.clear()
    with pytest.raises(ValueError, match="'b'"):
        monitor.cosine("b", "c")


@pytest.mark.parametrize("tool", [GradientMonitor, lambda named: GradientMixer(named, SCALES)])
def test_misuse_and_exceptions(tool):
    model = nn.Linear(2, 2)
    for wrong in (model.parameters(), iter([])):
        with pytest.raises(ValueError, match="named_parameters"):
            tool(wrong)
    with pytest.raises(ZeroDivisionError), tool(model.named_parameters())("main"):
        raise ZeroDivisionError
    assert_no_hooks(model)


def norm_after(weight, context, slope=3.0):
    weight.grad = None
    with context:
        (weight * slope).sum().backward()
    return float(weight.grad.double().norm())


def test_scales_are_read_on_entry_and_never_written():
    weight, scales = nn.Parameter(torch.ones(4)), {"a": 2.0}
    mixer = GradientMixer([("weight", weight)], scales)
    context = mixer("a")
    scales["a"] = 0.5
    assert norm_after(weight, context) == 0.5 and scales == {"a": 0.5}
    with pytest.raises(KeyError, match=r"'b'.*\['a'\]"):
        mixer("b")
    with pytest.raises(KeyError, match="loss_scale"):
        mixer.attach()


def test_the_manual_form():
    weight, scales = nn.Parameter(torch.ones(4)), {"loss_scale": 2.0}
    mixer = GradientMixer([("weight", weight)], scales)
    mixer.attach()
    mixer.attach()
    assert norm_after(weight, nullcontext()) == 2
    mixer.detach()
    assert norm_after(weight, nullcontext()) == 6
    assert norm_after(weight, weight.register_hook(GradientMixer.make_grad_scaler_hook(scales))) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("slope", "expected"), [(0.0, 0), (2.0**-20, 1), (2.0**15, 1)])
def test_mixing_neither_overflows_nor_divides_by_zero(dtype, slope, expected):
    weight = nn.Parameter(torch.zeros(16, dtype=dtype))
    mixer = GradientMixer([("weight", weight)], SCALES)
    assert norm_after(weight, mixer("main"), slope) == pytest.approx(expected, abs=1e-5)


def test_sparse_and_zero_gradients():
    table = nn.Embedding(4, 2, sparse=True)
    monitor, mixer = GradientMonitor(table.named_parameters()), GradientMixer(table.named_parameters(), SCALES)
    for name, slope in (("zero", 0), ("main", 1)):
        with mixer("main"), monitor(name):
            (table(torch.tensor([1, 1, 2])) * slope).sum().backward()
    assert monitor.stats("main")["weight"]["norm"] == pytest.approx(1)
    assert monitor.cosine("zero", "main") == {"weight": 0} and monitor.cosine("main", "main") == {"weight": 1}


@given(st.integers(1, 400_000), st.floats(0, 1), st.sampled_from([2, 50, 10**9]), st.floats(0, 1), st.booleans())
def test_selection_is_exact(size, where, distinct, zeros, ordered):
    random = np.random.default_rng(size)
    values = (random.integers(-distinct, distinct, size) * (random.random(size) > zeros)).astype(np.float32)
    expected = np.sort(values)
    for rank in (int(where * (size - 1)), (size - 1) // 2):
        assert select(expected if ordered else values, rank) == expected[rank]


def test_selection_is_exact_when_the_sample_misleads():
    values = np.random.default_rng(1).standard_normal(100_000)
    with patch("shardoffload.gradients.statistics._MARGIN", 1):
        assert [select(values, rank) for rank in range(0, 100_000, 9999)] == list(np.sort(values)[::9999])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("odd_one", [0.0, math.inf, math.nan])
def test_statistics_of_a_large_gradient(dtype, odd_one):
    gradient = torch.randn(300, 200, dtype=dtype).t()
    gradient[3, 4] = odd_one
    expected = eight_reductions(gradient.double())
    torch.testing.assert_close(describe(gradient), expected, rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("scale", [1e-24, 1e20])
def test_cosine_does_not_depend_on_scale(scale):
    monitor = GradientMonitor((layer := nn.Linear(2, 1, bias=False)).named_parameters())
    for name, inputs in ("a", [1.0, 0.0]), ("b", [3.0, 4.0]):
        with monitor(name):
            (layer(torch.tensor(inputs)) * scale).backward()
    assert monitor.cosine("a", "b") == {"weight": pytest.approx(0.6)}
