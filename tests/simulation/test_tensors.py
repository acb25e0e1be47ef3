"""Sim tensors behave as CUDA tensors do, and count against the device."""

import copy
import io
import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import nn

from shardoffload.testing import SimulatedDevice
from shardoffload.torch_private import make_wrapper
from tests.ranks import Ranks
from tests.simulation.support import assert_same_bits, on_strict_ranks


@pytest.mark.parametrize("option", ["delay", "bandwidth"])
def test_time_is_refused_by_name(option):
    with pytest.raises(ValueError, match=option):
        SimulatedDevice(strict=True, **{option: 1.0})
    assert not hasattr(torch, "sim")


@on_strict_ranks(1)
def test_mixing_devices_raises_where_cuda_does():
    values = torch.arange(4.0, device="sim")
    on_host = torch.arange(4.0)
    index = torch.tensor([3, 1])
    refused = [
        lambda: values + on_host,
        lambda: on_host.add_(values),
        lambda: torch.tensor(1.0).add_(values[0]),
        lambda: torch.cat([values, on_host]),
        lambda: nn.functional.linear(values[None], on_host[None]),
        lambda: nn.functional.embedding(index, values[:, None]),
        lambda: on_host[index.to("sim")],
        lambda: values.index_put_((index,), on_host[:2]),
        lambda: torch._foreach_add_([values], [on_host]),
        lambda: torch._amp_foreach_non_finite_check_and_unscale_([values], values[:1], torch.tensor(1.0)),
    ]
    for mix in refused:
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="sim:0"):
        values.numpy()
    assert_same_bits(values * torch.tensor(2.0), on_host * 2)
    assert_same_bits(torch.tensor(2.0) * values, on_host * 2)
    assert_same_bits(values[index], on_host[index])
    values[index] = torch.tensor(7.0)
    assert values.tolist() == [0, 7, 2, 7]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@on_strict_ranks(1)
def test_a_histogram_takes_integers_and_counts_in_their_dtype(dtype):
    experts = torch.tensor([3, 0, 3, 1, 4, 3], dtype=dtype, device="sim")
    expected = torch.tensor([1, 1, 0, 3], dtype=dtype)
    assert_same_bits(torch.histc(experts, bins=4, min=0, max=3), expected)
    assert_same_bits(torch.histc(experts, bins=4, min=0, max=3, out=experts.new_empty(0)), expected)


@on_strict_ranks(1)
def test_a_gradient_on_the_wrong_device_raises():
    class Misplace(torch.autograd.Function):
        @staticmethod
        def forward(context, weight):
            return weight.to("sim")

        @staticmethod
        def backward(context, gradient):
            return gradient

    with pytest.raises(RuntimeError, match="device"):
        Misplace.apply(torch.ones(2, requires_grad=True)).sum().backward()


EXPRESSIONS = {
    "views": lambda x: x.t()[1:].unsqueeze(0).expand(2, -1, -1).reshape(-1).unfold(0, 3, 2),
    "bytes": lambda x: x.view(torch.uint8)[1:, 4:],
    "numbers": lambda x: (2 - x) % 0.3 + 2 / x + 2**x + x // 0.7 + torch.xlogy(2, x.abs()) + (x.long() & 3) + 5 % x,
    "numbers in bf16": lambda x: (x.bfloat16() * 0.123 + 0.7) % 0.3,
    "masks": lambda x: torch.where(x > 0, x, 0.5)[x < 1],
    "out that grows": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "several results": lambda x: torch.cat([each.float() for each in x.sort(dim=1)]),
    "complex": lambda x: (
        torch.complex(x, x + 1).conj() @ torch.complex(x, x).t() + torch.complex(x, x).conj().imag[0, 0]
    ),
    "factories": lambda x: torch.eye(3, device=x.device).tril() + torch.linspace(0, 1, 3, device=x.device),
    "a gradient of zeros": lambda x: torch.autograd.grad(x.requires_grad_().sgn().sum(), x)[0],
    "no elements": lambda x: torch.cat([x[:0].clone(), x]).sum(0),
    "foreach": lambda x: torch.stack(torch._foreach_norm(torch._foreach_mul(list(x), 3))),
    "random": lambda x: torch.rand_like(x) + torch.randn(4, device=x.device) + torch.randperm(4, device=x.device),
    "sampling": lambda x: x.softmax(1).multinomial(2) + torch.poisson(x.abs()[:, :2]),
    "dropout": lambda x: nn.functional.dropout(x, 0.3),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@on_strict_ranks(1)
def test_an_expression_gives_the_cpus_bits(name):
    values = torch.randn(3, 4)
    torch.manual_seed(1)
    assert_same_bits(EXPRESSIONS[name](values.to("sim")), EXPRESSIONS[name](values))


@on_strict_ranks(1)
def test_random_numbers_have_a_state_of_their_own():
    host_state = torch.get_rng_state()
    with torch.random.fork_rng(device_type="sim"):
        first = torch.rand(4, device="sim")
        assert torch.equal(torch.get_rng_state(), host_state)
    assert torch.equal(torch.rand(4, device="sim"), first)
    assert not torch.equal(torch.rand(4, device="sim"), first)


@on_strict_ranks(1)
def test_a_generator_on_the_device():
    generator = torch.Generator(device="sim").manual_seed(3)
    assert generator.device.type == "sim"
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    expected = torch.rand(4, generator=torch.Generator().manual_seed(3))
    assert_same_bits(torch.rand(4, device="sim", generator=generator), expected)


@on_strict_ranks(1)
def test_data_moves_between_devices_under_one_parameter():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    layer.to("sim")
    assert layer.weight is weight and weight.device == torch.device("sim", 0)
    weight.data = torch.ones(2, 2)
    weight.sum().backward()
    assert weight.grad.is_cpu
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        layer.bias.data = torch.ones(2, device="meta")


@on_strict_ranks(1)
def test_resizing_keeps_values_views_and_the_count():
    device = SimulatedDevice(strict=True)
    values = torch.arange(4.0, device="sim")
    view = values[:2]
    values.resize_(6)
    assert device.allocated == 24
    view.add_(10)
    assert values[:4].tolist() == [10, 11, 2, 3] and values[4:].isnan().all()
    other = torch.empty(0, device="sim").set_(values.untyped_storage(), 1, (2,), (2,))
    assert other.tolist() == [11, 3]
    del values, view
    other.set_()
    assert device.allocated == 0


@on_strict_ranks(1)
def test_copying_saving_and_printing():
    values = torch.arange(6.0, device="sim")
    file = io.BytesIO()
    torch.save([values, values[2:]], file)
    file.seek(0)
    for whole, view in copy.deepcopy([values, values[2:]]), torch.load(file):
        view.zero_()
        assert_same_bits(whole, torch.tensor([0.0, 1, 0, 0, 0, 0]))
    assert repr(values) == "tensor([0., 1., 2., 3., 4., 5.], device='sim:0')"
    values.untyped_storage().copy_(torch.ones(6).untyped_storage())
    assert values.tolist() == [1] * 6


class Doubled(torch.Tensor):
    """Reports the device, and holds half its values on the host."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return wrap(args[0].half_values)
        return op(*(each.half_values.to("sim") * 2 if isinstance(each, cls) else each for each in args), **kwargs or {})


def wrap(half_values):
    wrapper = make_wrapper(Doubled, half_values, torch.device("sim", 0))
    wrapper.half_values = half_values
    return wrapper


@on_strict_ranks(1)
def test_a_wrapper_subclass_may_report_the_device():
    device = SimulatedDevice(strict=True)
    weight = nn.Parameter(wrap(torch.ones(2, 3)))
    weight.data = wrap(torch.ones(2, 3))
    assert device.peak == 0
    result = nn.functional.linear(torch.ones(1, 3, device="sim"), weight)
    result.sum().backward()
    assert result.tolist() == [[6, 6]]
    assert_same_bits(weight.grad, torch.ones(2, 3))


@on_strict_ranks(1)
def test_fresh_memory_holds_nan():
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        assert torch.empty(3, 5, dtype=dtype, device="sim").t().isnan().all()
        assert torch.empty_strided((2, 2), (1, 2), dtype=dtype, device="sim").isnan().all()


@contextmanager
def without_the_device_thread():
    """That thread lets go of its tensors a moment after backward returns, which would upset exact counts."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@on_strict_ranks(1)
@without_the_device_thread()
def test_activations_count_against_the_capacity():
    device = SimulatedDevice(capacity=1000, strict=True)
    leaf = torch.ones(100, device="sim", requires_grad=True)
    loss = leaf.exp().sum()
    assert device.allocated == device.peak == 804
    with pytest.raises(torch.OutOfMemoryError, match="804 of 1000 bytes, so 400 more"):
        leaf * 2
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    assert device.allocated == 804
    device.capacity = None
    device.peak = 0
    loss.backward()
    assert (device.allocated, device.peak) == (804, 1208)
    assert (torch.accelerator.memory_allocated(), torch.accelerator.max_memory_allocated()) == (804, 1208)
    device.capacity = 1000
    torch.sim.reset_peak_memory_stats()
    assert (device.peak, torch.sim.mem_get_info()) == (804, (196, 1000))


@on_strict_ranks(1)
def test_a_storage_counts_against_the_device_made_last_before_it():
    first = SimulatedDevice(strict=True)
    early = first.empty(10, torch.uint8)
    second = SimulatedDevice(strict=True)
    late = first.empty(20, torch.uint8)
    assert (first.allocated, second.allocated) == (10, 20)
    del early
    assert (first.allocated, second.allocated) == (0, late.nbytes)


@on_strict_ranks(1)
@without_the_device_thread()
def test_any_allocation_can_be_made_to_fail():
    def step(failing):
        device = SimulatedDevice(strict=True)
        reserve = device.reserve
        sizes = []

        def reserve_or_fail(nbytes):
            sizes.append(nbytes)
            if len(sizes) == failing:
                raise torch.OutOfMemoryError("chosen")
            reserve(nbytes)

        device.reserve = reserve_or_fail
        try:
            model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to("sim")
            model[0].weight.register_hook(lambda gradient: gradient * 2)
            model(torch.ones(2, 4, device="sim")).sum().backward()
        except torch.OutOfMemoryError:
            return device, None
        return device, len(sizes)

    _, allocations = step(None)
    assert allocations > 10
    for failing in range(1, allocations + 1):
        device, finished = step(failing)
        assert finished is None and device.allocated == 0


def thread_of_backward():
    threads = []
    leaf = torch.ones(2, device="sim", requires_grad=True)
    leaf.register_hook(lambda gradient: threads.append(threading.get_ident()))
    (leaf * 3).sum().backward()
    assert leaf.grad.tolist() == [3, 3]
    return threads[0]


@on_strict_ranks(1)
def test_backward_runs_on_a_device_thread_unless_that_is_turned_off():
    no_wrapped_models = patch("shardoffload.sharding.autograd_hooks._on_accelerators", set())  # They turn it off.
    with no_wrapped_models, torch.autograd.set_multithreading_enabled(True):
        assert thread_of_backward() != threading.get_ident()
    with torch.autograd.set_multithreading_enabled(False):
        assert thread_of_backward() == threading.get_ident()


@pytest.mark.parametrize("threaded", [False, True])
@on_strict_ranks(1)
def test_an_error_in_a_hook_reaches_the_caller(threaded):
    result = torch.ones(2, device="sim", requires_grad=True) * 2
    result.register_hook(lambda gradient: {}["missing"])
    with torch.autograd.set_multithreading_enabled(threaded), pytest.raises(KeyError, match="missing"):
        result.sum().backward()


def install_after_a_backward():
    torch.ones(1, requires_grad=True).sum().backward()
    SimulatedDevice(strict=True)
    thread_of_backward()


def test_the_device_may_be_installed_after_a_backward():
    ranks = Ranks(1)
    try:
        ranks.start(install_after_a_backward)
        ranks.results()
    finally:
        ranks.close()
