"""Train PyTorch models too big for their accelerators: sharded over ranks, offloaded to the host."""

from shardoffload.buckets import Bucket, GradBucket, ParamBucket
from shardoffload.checkpoint import load_checkpoint, save_checkpoint, wait_for_save
from shardoffload.contexts import (
    ForwardBackwardOffloadHookContext,
    ForwardHookForDevice,
    GradientOffloadHookContext,
    ModelOffloadHookContext,
)
from shardoffload.errors import CheckpointError, MemoryBudgetError, NonFiniteGradientError, RankError
from shardoffload.gradients import GradientMixer, GradientMonitor
from shardoffload.model import ShardedOffloadModel
from shardoffload.offload import SavedTensorOffloadContext
from shardoffload.optim import AdamW, GradScaler
from shardoffload.plan import Placement

__all__ = [
    "AdamW",
    "Bucket",
    "CheckpointError",
    "ForwardBackwardOffloadHookContext",
    "ForwardHookForDevice",
    "GradBucket",
    "GradScaler",
    "GradientMixer",
    "GradientMonitor",
    "GradientOffloadHookContext",
    "MemoryBudgetError",
    "ModelOffloadHookContext",
    "NonFiniteGradientError",
    "ParamBucket",
    "Placement",
    "RankError",
    "SavedTensorOffloadContext",
    "ShardedOffloadModel",
    "load_checkpoint",
    "save_checkpoint",
    "wait_for_save",
]
