"""Where a training run keeps what a checkpoint must hold."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from shardoffload.errors import CheckpointError
from shardoffload.optim import AdamW
from shardoffload.optim.sharded_adamw import ShardedAdamW
from shardoffload.optim.stock_adamw import is_taken_over
from shardoffload.sharding import ShardedModule, ShardedParameter, ShardedTensor
from shardoffload.sharding.module import original_name

Optimizers = Optimizer | Iterable[Optimizer] | None

_FINGERPRINT_BLOCK = 2**16


@dataclass(frozen=True)
class Parameter:
    tensor: ShardedParameter
    names: tuple[str, ...]  # several if it is tied
    shape: tuple[int, ...]
    dtype: torch.dtype  # as the model had it before wrapping


class ModelState:
    """A model's tensors under their keys in its `state_dict`, which hooks may have renamed."""

    def __init__(self, model: ShardedModule) -> None:
        self.module = model.module
        self.buffers: dict[str, Any] = {}  # the persistent ones, and whatever get_extra_state() returns
        keys = defaultdict(list)
        for key, each in model.state_dict(keep_vars=True).items():
            if isinstance(each, ShardedParameter):
                keys[id(each)].append(original_name(key))
            else:
                self.buffers[original_name(key)] = each
        tensors = {original_name(key): each for key, each in model.named_parameters(remove_duplicate=False)}
        self.parameters: dict[str, Parameter] = {}
        for bucket in model.layout.buckets:
            for member in bucket.members:
                names = tuple(map(original_name, member.names))
                if not isinstance(tensor := tensors.get(names[0]), ShardedParameter):
                    raise CheckpointError(f"{names[0]} is not sharded now. Leave summon_full_params() first.")
                names = tuple(keys[id(tensor)]) or names
                self.parameters[names[0]] = Parameter(tensor, names, member.shape, bucket.dtype)

    def require_values(self) -> None:
        for name, parameter in self.parameters.items():
            if parameter.tensor.position in parameter.tensor.shard.weights.unfilled:
                raise CheckpointError(f"{name} was built on the meta device and has no values. Load it first.")

    def groups(self, optimizer: Optimizer) -> list[dict[str, Tensor]]:
        """Each group's parameters by name. One from outside the model goes by its position."""
        names = {id(parameter.tensor): name for name, parameter in self.parameters.items()}
        return [
            {names.get(id(each), f"#{number}.{at}"): each for at, each in enumerate(group["params"])}
            for number, group in enumerate(optimizer.param_groups)
        ]

    def outside(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The plain parameters that an optimizer trains beside the model's, such as a learned temperature."""
        members = (member for group in self.groups(optimizer) for member in group.items())
        return {name: each for name, each in members if not isinstance(each, ShardedParameter)}

    def architecture(self) -> str | None:
        """Enough about a transformers or PEFT model to export it later from the checkpoint alone."""
        module: Any = getattr(self.module, "_orig_mod", self.module)
        base = module.get_base_model() if hasattr(module, "get_base_model") else module
        if not hasattr(getattr(base, "config", None), "model_type") or not hasattr(base, "save_pretrained"):
            return None
        generation = getattr(base, "generation_config", None)
        described = {
            "class": type(base).__name__,
            "config": base.config.to_dict(),
            "generation_config": generation and generation.to_diff_dict(),
            "adapters": {name: each.to_dict() for name, each in getattr(module, "peft_config", {}).items()},
            "peft_wrapper": base is not module,
        }
        return json.dumps(described, default=lambda value: sorted(value) if isinstance(value, set) else str(value))


def unwrap_model(model: Any) -> ShardedModule:
    """The wrapper itself, or the one inside what `torch.compile` made of it."""
    if not isinstance(model, ShardedModule):
        model = getattr(model, "_orig_mod", model)
    if not isinstance(model, ShardedModule):
        raise TypeError(f"Checkpoints are of a ShardedOffloadModel, not a {type(model).__name__}. Pass the wrapper.")
    return model


def unwrap_optimizers(optimizers: Optimizers) -> list[Optimizer]:
    """A list of the optimizers, without the wrappers that Accelerate and Lightning put on them."""
    listed = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers or ())
    return [getattr(each, "optimizer", each) for each in listed]


def state_to_fill(optimizer: Optimizer, parameter: Tensor) -> Callable[[str], Tensor]:
    """Gives a tensor like the parameter for each name in its state.

    Those that exist are reused: they are on the right tier, and a second copy may not fit.
    """
    if isinstance(optimizer, AdamW) or (isinstance(parameter, ShardedParameter) and is_taken_over(optimizer)):
        ShardedAdamW.of(optimizer).init_state(parameter)
    present = optimizer.state.get(parameter, {})
    return lambda name: each if isinstance(each := present.get(name), ShardedTensor) else torch.zeros_like(parameter)


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    state = {"python": (version, np.array(words, np.uint32), gaussian), "numpy": np.random.get_state(legacy=False)}
    on_device = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {**state, "torch": torch.get_rng_state(), **on_device}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def fingerprint_share(values: Tensor, start: int) -> int:
    """What a flat range adds to its tensor's fingerprint: the sum of each element's float32 bits times
    twice its index plus one. Being a sum, it comes out the same however the tensor is cut."""
    total = 0
    for at in range(0, len(values), _FINGERPRINT_BLOCK):
        block = values[at : at + _FINGERPRINT_BLOCK].to("cpu", torch.float32)
        bits = block.numpy().view(np.uint32).astype(np.uint64)
        first = 2 * (start + at) + 1
        total += int(bits @ np.arange(first, first + 2 * len(bits), 2, dtype=np.uint64))
    return total % 2**64


def fingerprint(shares: Iterable[int]) -> str:
    return f"{sum(shares) % 2**64:016x}"
