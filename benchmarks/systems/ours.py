"""shardoffload, used as its README shows."""

from typing import Any

import torch
from torch import nn

import shardoffload
from benchmarks.systems.base import BaseRunner, Setting, Unsupported, trainable

STATE_BYTES_PER_PARAMETER = 16  # fp32 weight, gradient and two moments
AUTO_CAPACITY = 80e9  # A larger GPU is limited to this, so that figures compare.


def _placement(tier: str, model: nn.Module, setting: Setting) -> shardoffload.Placement:
    if tier == "disk":  # The host may hold a quarter of the state, and the rest spills.
        state_bytes = STATE_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
        return shardoffload.Placement(host_memory=state_bytes // 4, disk_path=setting.scratch)
    tiers: dict[str, Any] = {"params": tier, "grads": tier, "optimizer": tier}
    return shardoffload.Placement(**tiers)


def _with_budget(budget: str, model: nn.Module, setting: Setting) -> shardoffload.Placement:
    """Room for the "weights", the "case"'s own budget, or "auto"."""
    case = setting.case
    if budget == "weights":
        return shardoffload.Placement(device_memory=2 * sum(parameter.nbytes for parameter in model.parameters()))
    if budget == "case":
        return shardoffload.Placement(device_memory=case.device_memory, activation_memory=case.activation_memory)
    if setting.on_gpu:
        capacity = torch.cuda.get_device_properties(setting.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(AUTO_CAPACITY / capacity, 1.0))
    return shardoffload.Placement(device_memory="auto")


def _device(setting: Setting) -> Any:
    if not setting.simulate_device:
        return setting.device
    from shardoffload.testing import SimulatedDevice

    return SimulatedDevice()


class Runner(BaseRunner):
    def __init__(
        self,
        model: nn.Module,
        setting: Setting,
        tier: str = "cpu",
        shared_memory: bool = True,
        stock_adamw: bool = False,
        stock_clipping: bool = False,
        budget: str | None = None,
    ) -> None:
        super().__init__(setting)
        self.stock_clipping = stock_clipping
        try:
            self.model = shardoffload.ShardedOffloadModel(
                model,
                device=_device(setting),
                compute_dtype=setting.dtype,
                placement=_with_budget(budget, model, setting) if budget else _placement(tier, model, setting),
                shared_memory=shared_memory,
            )
        except shardoffload.MemoryBudgetError as error:
            raise Unsupported(error) from error
        if self.case.optimizer == "adamw" and not stock_adamw:
            self.optimizer = shardoffload.AdamW(trainable(self.model), **setting.hyperparameters)
        else:
            self.optimizer = setting.stock_optimizer(trainable(self.model))

    def clip(self) -> None:
        if self.stock_clipping:
            super().clip()
        else:
            self.model.clip_grad_norm_(self.case.max_grad_norm)
