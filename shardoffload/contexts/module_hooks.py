"""Module hooks that move a whole module between devices, with its inputs or outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardoffload.buckets import DeviceLike, default_device
from shardoffload.memory import Device
from shardoffload.offload.nested import map_tensors


class ForwardHookForDevice:
    """Factories of module hooks. Pass the same `with_kwargs` here as when registering the hook."""

    @staticmethod
    def get_align_device_pre_forward_hook(device: Device | DeviceLike = None, with_kwargs: bool = False) -> Callable:
        """Moves the module and its inputs to `device`. Default: that of the module's parameters, if it has any."""
        chosen = None if device is None else _named(device)

        def align(module: nn.Module, *inputs: Any) -> Any:
            target = chosen or next((parameter.device for parameter in module.parameters()), None)
            if target is None:
                return None
            module.to(target)
            return moved(inputs if with_kwargs else inputs[0], target)

        return _checked(align, arguments=1 + with_kwargs)

    @staticmethod
    def get_forward_hook(pre: bool, device: Device | DeviceLike = None, with_kwargs: bool = False) -> Callable:
        """The pre-hook moves the module and its inputs to `device`, the post-hook it and its outputs to the CPU."""
        if pre:
            return ForwardHookForDevice.get_align_device_pre_forward_hook(_named(device), with_kwargs)

        def return_to_host(module: nn.Module, *inputs_and_output: Any) -> Any:
            module.cpu()
            return moved(inputs_and_output[-1], torch.device("cpu"))

        return _checked(return_to_host, arguments=2 + with_kwargs)


def moved(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def _named(device: Device | DeviceLike) -> torch.device:
    return device.torch_device if isinstance(device, Device) else default_device(device)


def _checked(hook: Callable, arguments: int) -> Callable:
    def checked(module: nn.Module, *given: Any) -> Any:
        if len(given) != arguments:
            raise TypeError("Register this hook with the same `with_kwargs`, and as the same kind, as it was made.")
        return hook(module, *given)

    return checked
