"""What every framework's adapter needs: wrapping a model once, and steering stock objects onto the fast paths."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardoffload.checkpoint.state import state_to_fill, unwrap_optimizers
from shardoffload.model import ShardedOffloadModel
from shardoffload.offload import map_tensors
from shardoffload.optim import AdamW, GradScaler

_WRAPPER = "_shardoffload_wrapper"


def wrapper_of(module: nn.Module) -> ShardedOffloadModel | None:
    """The module itself if it is a wrapper, else the one that `unwrap` took it out of."""
    return module if isinstance(module, ShardedOffloadModel) else vars(module).get(_WRAPPER)


def unwrap(model: Any) -> Any:
    """Frameworks inspect and patch the module itself, so they get that. Anything else is returned as it is."""
    if not isinstance(model, ShardedOffloadModel):
        return model
    module = model.module
    vars(module)[_WRAPPER] = model
    if hasattr(module, "generate"):  # Through the wrapper, ranks may stop after different numbers of tokens.
        vars(module)["generate"] = model.generate
    return module


def shard_once(
    module: nn.Module, device: torch.device, keywords: Mapping[str, Any], autocast_dtype: torch.dtype | None
) -> ShardedOffloadModel:
    """The module's wrapper, made now if it has none. `device` is where the framework puts batches.

    Autocast's copies of fp32 weights would stay on the device until backward, so its dtype is the compute dtype too.
    """
    if (model := wrapper_of(module)) is None:
        if len(getattr(module, "hf_device_map", None) or ()) > 1:
            raise ValueError("The model is spread over devices by a device_map. Load it with device_map=None.")
        if any(each.dtype == torch.float64 for each in module.parameters()):  # Autocast leaves those alone.
            autocast_dtype = None
        model = ShardedOffloadModel(module, **{"device": device, "compute_dtype": autocast_dtype, **keywords})
    if model.device.type != device.type or device.index not in (None, model.device.index or 0):
        raise ValueError(f"The model computes on {model.device}, but its batches go to {device}. Use one device.")
    if model.ranks.predates_default_group():
        raise ValueError(
            "The model was wrapped before the framework started its other ranks, so it would train alone. Wrap it "
            "later, as in Lightning's configure_model, or start the script with torchrun."
        )
    unwrap(model)
    return model


def clip_grad_norm_(
    models: Iterable[ShardedOffloadModel], parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    """torch's function is right on any sharded parameters. For all of one model's, its own method is faster."""
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for model in models:
        if all(parameter.grad is None for parameter in set(given) ^ set(model.parameters())):
            return model.clip_grad_norm_(max_norm, norm_type)
    return nn.utils.clip_grad_norm_(given, max_norm, norm_type)


def load_whole_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Loads the `state_dict()` of an optimizer that was not sharded. Each rank copies only its own ranges."""
    (optimizer,) = unwrap_optimizers(optimizer)
    indices = (index for group in saved["param_groups"] for index in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    state = dict(saved["state"])
    for index, parameter in zip(indices, parameters, strict=False):  # torch explains a mismatch below.
        if index in state:
            state[index] = _own_share(optimizer, parameter, state[index])
    optimizer.load_state_dict({**saved, "state": state})


def _own_share(optimizer: Optimizer, parameter: Tensor, whole: dict[str, Any]) -> dict[str, Any]:
    room_for = state_to_fill(optimizer, parameter)

    def copy(name: str, values: Tensor) -> Tensor:
        like_the_parameter = values.ndim and values.shape == parameter.shape  # A step count has no dimensions.
        return room_for(name).copy_(values) if like_the_parameter else values.clone()

    return {name: map_tensors(partial(copy, name), value) for name, value in whole.items()}


def speed_up_optimizer(optimizer: Optimizer) -> None:
    """Turns a stock AdamW into ours in place, because schedulers and the user's script already hold it."""
    if type(optimizer) is not torch.optim.AdamW or any(map(optimizer.defaults.get, ("capturable", "differentiable"))):
        return
    attributes = vars(optimizer)
    optimizer.__class__ = AdamW
    attributes.pop("_step_supports_amp_scaling", None)  # With fused=True, a scaler would leave unscaling to it.
    if attributes.pop("step", None):
        # A scheduler had wrapped the stock step to see that it is called. One that changes nothing wraps ours.
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)


def speed_up_scaler(scaler: torch.amp.GradScaler | None) -> None:
    if type(scaler) is torch.amp.GradScaler:
        scaler.__class__ = GradScaler
