"""Gradients that go to a dict, and the hooks that move whole modules."""

from collections import namedtuple

import pytest
import torch
from torch import nn

from shardoffload import ForwardHookForDevice, GradientOffloadHookContext
from shardoffload.testing import SimulatedDevice
from tests.toolkit.plain import assert_trains_alike, gradients, resnet, toy, with_copy


@pytest.mark.parametrize("enable", [True, False])
@pytest.mark.parametrize("build", [toy, resnet])
def test_every_gradient_is_recorded_when_backward_returns(build, enable):
    (model, loss_of), record = build(), {}
    context = GradientOffloadHookContext(model, record, enable, device=SimulatedDevice(delay=0.002))
    assert_trains_alike(*with_copy(model), loss_of, [context], record)


def test_records_add_to_what_is_there_and_staging_stays_small():
    model, reference = with_copy(nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(30))))
    device, record, batch = SimulatedDevice(), {"29.weight": torch.ones(16, 16)}, torch.randn(2, 16)
    with GradientOffloadHookContext(model, record, device=device):
        model(batch).sum().backward()
    reference[29].weight.grad = torch.ones(16, 16)
    reference(batch).sum().backward()
    torch.testing.assert_close(record, gradients(reference))
    assert 0 < device.host_pool.nbytes <= 6 * model[0].weight.nbytes


def test_a_failed_backward_leaves_nothing_to_land_in_the_next():
    model, reference = with_copy(nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))))
    record, batch = {}, torch.randn(2, 4)
    with GradientOffloadHookContext(model, record, device=SimulatedDevice()):
        with model[0].bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            model(batch).sum().backward()
        record.clear()
        model(batch).sum().backward()
    reference(batch).sum().backward()
    torch.testing.assert_close(record, gradients(reference))


def test_disabled_it_leaves_gradients_on_their_device():
    with GradientOffloadHookContext(model := nn.Linear(2, 2, device="meta"), record := {}, enable=False):
        model(torch.empty(2, device="meta")).sum().backward()
    assert record["weight"].is_meta and model.weight.grad is None


def test_a_record_must_be_a_dict():
    with pytest.raises(TypeError, match="dict to record into"):
        GradientOffloadHookContext(nn.Linear(2, 2), None)


Pair = namedtuple("Pair", "first rest")


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        return args, kwargs


@pytest.mark.parametrize("with_kwargs", [False, True])
@pytest.mark.parametrize(
    ("starts_on", "hook"),
    [
        ("meta", ForwardHookForDevice.get_align_device_pre_forward_hook),
        ("cpu", lambda **keywords: ForwardHookForDevice.get_align_device_pre_forward_hook("meta", **keywords)),
        ("cpu", lambda **keywords: ForwardHookForDevice.get_forward_hook(True, "meta", **keywords)),
    ],
)
def test_pre_hooks_move_the_module_and_nested_inputs(starts_on, hook, with_kwargs):
    module = Echo(1, 1, device=starts_on)
    module.register_forward_pre_hook(hook(with_kwargs=with_kwargs), with_kwargs=with_kwargs)
    (pair,), keywords = module(Pair(torch.ones(1), {"deep": [torch.ones(1), "text"]}), mask=torch.ones(1))
    assert module.weight.is_meta and pair.first.is_meta and pair.rest["deep"][0].is_meta
    assert pair.rest["deep"][1] == "text" and keywords["mask"].is_meta == with_kwargs


def test_aligning_to_a_module_without_parameters_moves_nothing():
    module = nn.Identity()
    module.register_forward_pre_hook(ForwardHookForDevice.get_align_device_pre_forward_hook())
    assert module(torch.empty(1, device="meta")).is_meta


class Elsewhere(torch.Tensor):
    """Becomes a plain tensor when it is moved, which a machine without a GPU cannot otherwise see."""

    def to(self, device):
        return self.as_subclass(torch.Tensor).to(device)


@pytest.mark.parametrize("with_kwargs", [False, True])
def test_the_post_hook_returns_the_module_and_its_outputs(with_kwargs):
    module, moves = Echo(1, 1), []
    module.cpu = lambda: moves.append("cpu")
    module.register_forward_hook(
        ForwardHookForDevice.get_forward_hook(False, None, with_kwargs), with_kwargs=with_kwargs
    )
    _, keywords = module(mask=[torch.ones(1).as_subclass(Elsewhere)])
    assert type(keywords["mask"][0]) is torch.Tensor and moves == ["cpu"]


def test_a_hook_registered_with_another_signature_says_so():
    module = Echo(1, 1)
    module.register_forward_pre_hook(ForwardHookForDevice.get_forward_hook(True, with_kwargs=True))
    with pytest.raises(TypeError, match="same `with_kwargs`"):
        module(torch.ones(1))
