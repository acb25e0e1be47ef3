"""Asks PEFT which tensors make up an adapter, without letting it compute on sharded ones."""

from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from shardoffload import torch_private


def adapter_states(module: Any, state: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Each adapter's tensors, under the keys of its file. `state` stands for the module's `state_dict()`."""
    import peft  # It is optional.

    # PEFT runs a prompt encoder to save its output. The sharded one would run on the device, in the compute dtype.
    stand_in = {}
    if any(config.is_prompt_learning for config in module.peft_config.values()):
        stand_in["prompt_encoder"] = _plain_copy(module.prompt_encoder, "prompt_encoder", state)
    with patch.dict(vars(module), stand_in):
        return {name: peft.get_peft_model_state_dict(module, dict(state), name) for name in module.peft_config}


def _plain_copy(module: nn.Module, path: str, state: Mapping[str, Tensor]) -> nn.Module:
    """The same module on the host, with whole weights and none of the engine's hooks."""
    plain = object.__new__(type(module))
    vars(plain).update(nn.Module.__getstate__(module))  # An RNN's own version would keep the engine's wrapped call.
    nn.Module.__init__(plain)
    plain.training = module.training
    vars(plain).pop("forward", None)
    for name, parameter in torch_private.parameter_slots(module).items():
        if parameter is not None:
            values = state[f"{path}.{name}"].detach()
            parameter = nn.Parameter(torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values), False)
        setattr(plain, name, parameter)
    for name, buffer in module.named_buffers(recurse=False):
        plain.register_buffer(name, buffer.cpu())
    for name, child in module.named_children():
        plain.add_module(name, _plain_copy(child, f"{path}.{name}", state))
    return plain
