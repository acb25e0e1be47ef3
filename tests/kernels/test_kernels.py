"""Each kernel is torch's arithmetic, and all of its forms give the same bits."""

import math
import subprocess
import sys
from itertools import product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardoffload.kernels import forms, sums
from shardoffload.kernels.adamw import AdamWRule, FusedAdamWRule, Hyperparameters
from shardoffload.kernels.threads import on_all_threads
from shardoffload.testing import SimulatedDevice
from tests.simulation.support import on_strict_ranks

LARGE = forms.WORTH_COMPILING + 37
NARROW = [torch.bfloat16, torch.float16]
USUAL = Hyperparameters(0.1, 0.9, 0.999, weight_decay=0.1, eps=1e-8, amsgrad=False, maximize=False)
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
settings = st.builds(
    Hyperparameters,
    lr=st.floats(0, 0.1),
    beta1=st.floats(0, 0.99),
    beta2=st.floats(0.5, 0.9999),
    weight_decay=st.floats(0, 1),
    eps=st.floats(1e-8, 1e-3),
    amsgrad=st.booleans(),
    maximize=st.booleans(),
)


def in_separate_operations():
    return patch.object(forms, "WORTH_COMPILING", math.inf)


def over_many_magnitudes(seed, largest=3):
    """Their squares reach into the subnormal numbers, and some are zero."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.empty(LARGE).uniform_(-24, largest, generator=generator)
    values = torch.randn(LARGE, generator=generator) * 10**exponents
    return values * (torch.rand(LARGE, generator=generator) > 0.01)


@pytest.mark.parametrize(("rule", "numel"), [(AdamWRule, LARGE), (AdamWRule, 99), (FusedAdamWRule, 99)])
@given(hyperparameters=settings, scale=st.floats(1e-3, 1))
def test_it_is_torchs_adamw(rule, numel, hyperparameters, scale):
    generator = torch.Generator().manual_seed(0)
    master = torch.randn(numel, generator=generator)
    recast = torch.empty(numel, dtype=torch.bfloat16)
    moments = [torch.zeros(numel) for _ in range(2 + hyperparameters.amsgrad)]
    options = dict(vars(hyperparameters))
    betas = options.pop("beta1"), options.pop("beta2")
    expected = master.clone()
    optimizer = torch.optim.AdamW([expected], betas=betas, **options)
    for step in (1, 2):
        gradient = torch.randn(numel, generator=generator).bfloat16()
        expected.grad = gradient.float() * scale
        optimizer.step()
        rule(hyperparameters, step, scale)(gradient, master, moments, recast, True)
    torch.testing.assert_close([master, *moments], [expected, *list(optimizer.state[expected].values())[1:]])
    assert torch.equal(recast, master.bfloat16())


def three_steps(place, gradient_dtype=torch.bfloat16, recast_dtype=torch.bfloat16, amsgrad=False, deferred=False):
    hyperparameters = Hyperparameters(**vars(USUAL) | {"amsgrad": amsgrad, "maximize": amsgrad})
    master = over_many_magnitudes(0).to(place)
    moments = [torch.zeros_like(master) for _ in range(2 + amsgrad)]
    recast = recast_dtype and torch.empty_like(master, dtype=recast_dtype)
    for step in (1, 2, 3):
        gradient = over_many_magnitudes(step).to(gradient_dtype).to(place)
        rule = AdamWRule(hyperparameters, step, scale=0.3)
        rule(gradient, master, moments, recast, not deferred)
        if deferred:
            rule(gradient, master, moments, None, True)
    return [each.cpu().view(torch.uint8) for each in (master, *moments, recast) if each is not None]


def assert_same_bits(ours, expected):
    assert [int((a != b).sum()) for a, b in zip(ours, expected, strict=True)] == [0] * len(expected)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"deferred": True},
        {"gradient_dtype": torch.float32},
        {"gradient_dtype": torch.float16, "recast_dtype": torch.float16, "amsgrad": True, "deferred": True},
        {"gradient_dtype": torch.float32, "recast_dtype": None},
    ],
    ids=str,
)
def test_all_forms_of_adamw_give_the_same_bits(place, case):
    assert forms.compiled_form(torch.empty(LARGE, device=place))
    compiled = three_steps(place, **case)
    with in_separate_operations():
        expected = three_steps("cpu", **case | {"deferred": False})
        assert_same_bits(three_steps(place, **case), expected)
    assert_same_bits(compiled, expected)


@on_strict_ranks(1)
def test_the_simulated_device_gives_those_bits_too():
    assert_same_bits(three_steps(SimulatedDevice(strict=True).torch_device), three_steps("cpu"))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", NARROW)
def test_the_recast_rounds_as_torch_does(place, dtype):
    """Every bfloat16, among them NaN, infinities and subnormals, with each kind of remainder for either dtype."""
    remainders = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    master = (torch.arange(2**16)[:, None] << 16 | remainders).flatten().to(torch.uint32).view(torch.float32).to(place)
    expected = master.to(dtype)
    recast = torch.empty_like(expected)
    standing_still = AdamWRule(Hyperparameters(**vars(USUAL) | {"lr": 0, "amsgrad": dtype == torch.float16}), 1, 1.0)
    standing_still(torch.zeros_like(recast), master, [torch.zeros_like(master) for _ in range(3)], recast, False)
    torch.testing.assert_close(recast, expected, rtol=0, atol=0, equal_nan=True)


def test_a_gradient_that_is_not_finite_spoils_only_its_own_weight():
    gradient = torch.ones(LARGE, dtype=torch.bfloat16)
    gradient[[5, -1]] = torch.tensor([torch.nan, torch.inf], dtype=torch.bfloat16)
    recast = torch.empty_like(gradient)
    AdamWRule(USUAL, 1, 1.0)(gradient, torch.ones(LARGE), [torch.zeros(LARGE), torch.zeros(LARGE)], recast, True)
    assert torch.equal(recast.isnan(), ~gradient.isfinite())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("numel", "accumulate"), list(product([99, LARGE], [False, True])))
def test_landing_adds_in_fp32_and_sums_the_squares_in_fp64(place, numel, accumulate):
    addend = over_many_magnitudes(1)[:numel].bfloat16()
    before = over_many_magnitudes(2)[:numel]
    expected = before * accumulate + addend.float()
    total = before.to(place, copy=True)
    squares = [sums.land(addend.to(place), total, accumulate), sums.sum_of_squares(total)]
    assert torch.equal(total.cpu(), expected)  # This copy also waits for the sums.
    exact = math.fsum(expected.double().square().tolist())
    assert list(map(float, squares)) == pytest.approx([exact, exact], rel=1e-13)


def test_threads_cover_every_element_once(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    values = torch.zeros(3 * LARGE + 1)
    assert len(on_all_threads(lambda chunk: chunk.add_(1), [values])) == 3
    assert (values == 1).all()


@pytest.mark.slow
def test_importing_the_library_imports_no_compiler():
    check = "import sys, shardoffload; assert not {'numba', 'shardoffload.kernels.gpu'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
