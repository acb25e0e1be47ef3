"""The fast optimizer, loss scaling, and what stock optimizers need."""

# These install step hooks, which run in this order: checks first, then placement, then what depends on it.
from shardoffload.optim import same_step, placing, lbfgs, muon, room, stock_adamw  # noqa: F401, I001
from shardoffload.optim.adamw import AdamW
from shardoffload.optim.scaler import GradScaler

__all__ = ["AdamW", "GradScaler"]
