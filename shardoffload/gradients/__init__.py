"""Per-loss gradient statistics and mixing, on plain and sharded models alike."""

from shardoffload.gradients.mixer import GradientMixer
from shardoffload.gradients.monitor import GradientMonitor

__all__ = ["GradientMixer", "GradientMonitor"]
