"""The fast optimizer, loss scaling, and what stock optimizers need."""

from shardoffload.optim import lbfgs, muon, placing, room, same_step, stock_adamw  # noqa: F401 (they install hooks)
from shardoffload.optim.adamw import AdamW
from shardoffload.optim.scaler import GradScaler

__all__ = ["AdamW", "GradScaler"]
