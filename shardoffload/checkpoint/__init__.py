"""Saving, loading and exporting. docs/checkpoints.md describes the format."""

from shardoffload.checkpoint.load import load_checkpoint
from shardoffload.checkpoint.save import save_checkpoint, wait_for_save

__all__ = ["load_checkpoint", "save_checkpoint", "wait_for_save"]
