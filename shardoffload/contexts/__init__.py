"""The standalone offload contexts, for plain models in one process."""

from shardoffload.contexts.gradient_offload import GradientOffloadHookContext
from shardoffload.contexts.module_hooks import ForwardHookForDevice
from shardoffload.contexts.weight_offload import ForwardBackwardOffloadHookContext, ModelOffloadHookContext

__all__ = [
    "ForwardBackwardOffloadHookContext",
    "ForwardHookForDevice",
    "GradientOffloadHookContext",
    "ModelOffloadHookContext",
]
