"""What the weight contexts move and when, and how they refuse and recover."""

import copy
import logging
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn

from shardoffload import (
    ForwardBackwardOffloadHookContext,
    GradientOffloadHookContext,
    ModelOffloadHookContext,
    ShardedOffloadModel,
)
from shardoffload.contexts.blocks import even_blocks
from shardoffload.plan import Unit
from shardoffload.testing import SimulatedDevice
from tests.reference import TinyModel, tokens_for
from tests.toolkit.plain import ComputedBytes, assert_no_hooks, assert_trains_alike, late_device, toy, with_copy


def chain(layers, width=32):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


def backward(model, width=32):
    model(torch.randn(1, width, requires_grad=True)).sum().backward()


def moves(caplog):
    """Each logged move as (phase, what, its first parameter)."""
    return [record.args[:3] for record in caplog.records if record.name == "shardoffload"]


def test_peak_is_two_units_and_their_gradients():
    widths = [256, 512, 384, 256, 128, 256, 384, 128, 256, 256, 256]
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in pairwise(widths)))
    two_largest = sum(sorted(each.nbytes for each in model.parameters())[-2:])
    activations = 2 * 4 * sum(widths)
    device = SimulatedDevice(capacity=two_largest)
    with ForwardBackwardOffloadHookContext(model, device, strategy="module"), ComputedBytes(device) as computed:
        for _ in range(2):
            backward(model, 256)
    assert device.peak == two_largest and device.allocated == 0
    assert two_largest < computed.peak <= 2 * two_largest + activations


def test_blocks_are_prefetched_and_the_last_stays_for_backward(caplog):
    model = chain(6)
    for layer in model:
        layer.register_forward_hook(lambda *_: logging.getLogger("shardoffload").warning("%s%s%s", "ran", "", ""))
    with ForwardBackwardOffloadHookContext(model, SimulatedDevice(), num_block=3, with_backward_hook=True):
        backward(model)
    ran = [("ran", "", "")] * 2
    assert moves(caplog) == [
        *[("forward", "weights", "0.weight"), ("forward", "weights", "2.weight"), *ran],
        *[("forward", "weights", "4.weight"), *ran, *ran],
        *[("backward", "weights", "2.weight"), ("backward", "gradients", "4.weight")],
        *[("backward", "weights", "0.weight"), ("backward", "gradients", "2.weight")],
        ("backward", "gradients", "0.weight"),
    ]


@pytest.mark.parametrize("num_block", range(2, 7))
def test_shared_weights_cause_no_extra_trips(num_block, caplog):
    model = TinyModel(blocks=4)
    with ForwardBackwardOffloadHookContext(model, SimulatedDevice(), num_block=num_block, with_backward_hook=True):
        for _ in range(2):
            caplog.clear()
            model(tokens_for(0, 0)).backward()
            assert len(set(moves(caplog))) == len(moves(caplog))


def test_a_gradient_is_awaited_only_after_the_next_units_backward():
    model, order = chain(3), []
    for at, layer in enumerate(model):
        layer.weight.register_hook(lambda _, at=at: order.append(f"landed {at}"))
        layer.register_full_backward_hook(lambda *_, at=at: order.append(f"computed {at}"))
    with ForwardBackwardOffloadHookContext(model, SimulatedDevice(), strategy="module"):
        backward(model)
    assert order.index("computed 1") < order.index("landed 2") < order.index("computed 0") < order.index("landed 1")


def test_compute_sees_only_device_copies_even_of_a_weight_read_from_outside():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def forward(self):
            return self.inner.weight.data_ptr(), self.inner.weight.sum()

    with ForwardBackwardOffloadHookContext(model := Reader(), SimulatedDevice(), strategy="module"):
        address, total = model()
        assert address != model.inner.weight.data_ptr() and total == model.inner.weight.sum()


@pytest.mark.parametrize("block", ["Block", type(TinyModel().blocks[0])])
def test_no_split_classes_move_whole(block, caplog):
    model = TinyModel(tied=False)
    with ModelOffloadHookContext(model, [block], device=SimulatedDevice(), strategy="module", with_backward_hook=True):
        model(tokens_for(0, 0))
    assert len(moves(caplog)) == 5


def test_weights_are_flattened_once_and_save_like_separate_tensors(tmp_path):
    model, addresses = TinyModel(tied=False), []
    for _ in range(2):
        with ForwardBackwardOffloadHookContext(model, SimulatedDevice()):
            model(tokens_for(0, 0)).backward()
        addresses.append([each.data_ptr() for each in model.parameters()])
    assert addresses[0] == addresses[1]
    save_model(model, tmp_path / "model.safetensors")


def test_channels_last_is_kept():
    model, seen = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), []
    model.register_forward_hook(lambda module, *_: seen.append(module.weight.stride()))
    strides = model.weight.stride()
    with ForwardBackwardOffloadHookContext(model, SimulatedDevice()):
        model(torch.randn(1, 3, 5, 5)).sum().backward()
    assert seen == [strides] and model.weight.stride() == model.weight.grad.stride() == strides


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(1, 40))
def test_blocks_are_consecutive_and_about_equal(sizes, count):
    units = [Unit(str(at), (torch.empty(size, dtype=torch.uint8),)) for at, size in enumerate(sizes)]
    blocks = even_blocks(units, count)
    assert [unit for block in blocks for unit in block] == units and len(blocks) == min(count, len(units))
    assert max(sum(unit.numel for unit in block) for block in blocks) <= sum(sizes) / len(blocks) + max(sizes)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", [ForwardBackwardOffloadHookContext, ModelOffloadHookContext])
def test_an_exception_leaves_the_model_usable_and_without_hooks(kind, phase, error):
    def fail(*_):
        raise error

    (model, loss_of), device, record = toy(), late_device(), {}
    model, reference = with_copy(model)
    contexts = [kind(model, device=device, strategy="module"), GradientOffloadHookContext(model, record)]
    layer = model.blocks[1].down
    hook = layer.register_forward_hook(fail) if phase == "forward" else layer.bias.register_hook(fail)
    with hook, pytest.raises(error), contexts[0], contexts[1]:
        loss_of(model, 0).backward()
    assert_no_hooks(model)
    record.clear()
    assert_trains_alike(model, reference, loss_of, [])
    assert_trains_alike(model, reference, loss_of, contexts, record)


def test_a_step_between_forward_and_backward_is_refused():
    with ForwardBackwardOffloadHookContext(model := chain(4), SimulatedDevice()):
        loss = model(torch.randn(1, 32)).sum()
        with torch.no_grad():
            model[1].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("change", [nn.Module.double, lambda model: model.append(nn.Linear(32, 32))])
def test_changing_the_model_inside_is_refused(change):
    with ForwardBackwardOffloadHookContext(model := chain(2), SimulatedDevice()):
        change(model)
        with pytest.raises(RuntimeError, match="Leave the context"):
            backward(model)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"strategy": "layer"}, "strategy='layer'"),
        ({"num_block": 0}, "num_block=0"),
        ({"num_block": 1.5}, "num_block=1.5"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"no_split_module_classes": ["Blok"]}, "no such module"),
        ({"model": nn.LazyLinear(2)}, "not a plain"),
        ({"model": nn.Linear(2, 2, device="meta")}, "not a plain"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(ValueError, match=message), ModelOffloadHookContext(**{"model": chain(2)} | keywords):
        pass


def test_other_misuse():
    model = chain(2)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        ModelOffloadHookContext(model.parameters())
    with ModelOffloadHookContext(model[0]), pytest.raises(ValueError, match="Part of"), ModelOffloadHookContext(model):
        pass
    with ModelOffloadHookContext(model), pytest.raises(RuntimeError, match="Leave the offload context"):
        copy.deepcopy(model)
    with pytest.raises(ValueError, match="offloads by itself"), ModelOffloadHookContext(ShardedOffloadModel(model)):
        pass


def test_disabled_or_weightless_is_harmless():
    with ModelOffloadHookContext(model := chain(2), enable=False, device="cuda:99"):
        assert_no_hooks(model)
    with ModelOffloadHookContext(model := nn.Tanh(), device=SimulatedDevice()):
        backward(model)
