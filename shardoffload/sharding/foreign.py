"""Stops other libraries from training a sharded model as if each rank held all of it."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardoffload.sharding.parameter import ShardedParameter

_INTEGRATIONS = "shardoffload.integrations"
_NOT_IN_DDP = (
    "A ShardedOffloadModel already trains across ranks, so it cannot go inside DistributedDataParallel or "
    f"DataParallel. Call it directly, or under Lightning use {_INTEGRATIONS}.lightning.ShardedOffloadStrategy."
)

# By an attribute that only that library asks a model for, before it changes anything.
_REFUSALS = {
    "_ddp_params_and_buffers_to_ignore": _NOT_IN_DDP,
    "_is_accelerate_prepared": (
        "A stock Accelerator cannot prepare or save a ShardedOffloadModel. "
        f"Use {_INTEGRATIONS}.accelerate.ShardedOffloadAccelerator."
    ),
    "is_distributed_loading_by_transformers": (
        f"A stock Trainer cannot train or save a ShardedOffloadModel. Use {_INTEGRATIONS}.transformers."
        "ShardedOffloadTrainer, or put ShardedOffloadMixin from there ahead of your trainer's class."
    ),
}


def refuse_foreign_trainers(attribute: str) -> None:
    if attribute in _REFUSALS:
        raise TypeError(_REFUSALS[attribute])


def _refuse_data_parallel(parent: nn.Module, _: str, child: Any) -> None:
    """Catches sharded parameters that come without their wrapper, or inside another module."""
    replicates = isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)
    if replicates and child is not None and any(isinstance(each, ShardedParameter) for each in child.parameters()):
        raise TypeError(_NOT_IN_DDP)


register_module_module_registration_hook(_refuse_data_parallel)
