"""The wrapper shows in no name."""

import copy

import pytest
import torch
from torch import nn
from transformers.trainer_pt_utils import get_parameter_names

from shardoffload import ShardedOffloadModel
from tests.reference import TinyModel, tokens_for


def listings(model):
    kinds = ("named_parameters", "named_buffers", "named_children")
    modules = [(name, type(each)) for name, each in model.named_modules()]
    decayed = get_parameter_names(model, [nn.LayerNorm], ["bias"])
    return [[name for name, _ in getattr(model, kind)()] for kind in kinds], modules, decayed, list(model.state_dict())


@pytest.mark.parametrize("around", [lambda model: model, lambda model: nn.ModuleDict({"inner": model})])
def test_every_listing_is_the_plain_models(around):
    module = TinyModel()
    module.temperature = nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.zeros(1))
    reference = around(copy.deepcopy(module))
    model = around(ShardedOffloadModel(module, device="cpu"))
    assert listings(model) == listings(reference)
    model.load_state_dict({key: value + 1 for key, value in reference.state_dict().items()})
    assert module.temperature.item() == 2 and module.count.item() == 1


def test_modes_and_apply_reach_the_module_itself():
    model = ShardedOffloadModel(nn.Linear(2, 2), device="cpu")
    visited = []
    assert model.eval().apply(visited.append) is model
    assert visited == [model.module] and not model.module.training and not model.training


def test_what_is_assigned_to_the_wrapper_is_the_modules():
    model = ShardedOffloadModel(TinyModel(), device="cpu")
    model.criterion = nn.MSELoss()
    model.register_buffer("seen", torch.zeros(1))
    model.temperature = nn.Parameter(torch.ones(()))
    assert model.module.criterion is model.criterion
    assert {"seen", "temperature"} <= model.state_dict().keys()
    assert "temperature" in dict(model.named_parameters())
    with pytest.raises(RuntimeError, match="'temperature' was added or replaced after wrapping"):
        model(tokens_for(0, 0))
    del model.temperature
    model(tokens_for(0, 0))


def test_the_modules_mode_and_load_hooks_count_from_outside():
    module, loads = TinyModel(), []
    module.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    model = ShardedOffloadModel(module, device="cpu")
    module.eval()
    assert not model.training
    outer = nn.ModuleDict({"inner": model})
    outer.load_state_dict(outer.state_dict())
    assert loads == [1]
