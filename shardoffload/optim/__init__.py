"""The fast optimizer, and loss scaling."""

from shardoffload.optim import line_search  # noqa: F401 (it installs a hook)
from shardoffload.optim.adamw import AdamW
from shardoffload.optim.scaler import GradScaler

__all__ = ["AdamW", "GradScaler"]
