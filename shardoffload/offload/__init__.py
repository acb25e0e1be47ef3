"""When a unit's weights arrive and leave, and where gradients and saved tensors go. Knows nothing of ranks."""

from shardoffload.offload.activations import SavedTensorOffloadContext
from shardoffload.offload.engine import Engine
from shardoffload.offload.interfaces import Arrival, GradientSink, Passes, WeightSource
from shardoffload.offload.nested import map_tensors, tensors_in
from shardoffload.offload.saved import SavedTensorHooks

__all__ = [
    "Arrival",
    "Engine",
    "GradientSink",
    "Passes",
    "SavedTensorHooks",
    "SavedTensorOffloadContext",
    "WeightSource",
    "map_tensors",
    "tensors_in",
]
