"""shardoffload, used as its README shows."""

from typing import Any

from torch import nn

import shardoffload
from benchmarks.systems.base import BaseRunner, Setting, Unsupported, trainable

STATE_BYTES_PER_PARAMETER = 16  # fp32 weight, gradient and two moments


def _placement(tier: str, model: nn.Module, setting: Setting) -> shardoffload.Placement:
    if tier == "disk":  # The host may hold a quarter of the state, and the rest spills.
        state_bytes = STATE_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
        return shardoffload.Placement(host_memory=state_bytes // 4, disk_path=setting.scratch)
    tiers: dict[str, Any] = {"params": tier, "grads": tier, "optimizer": tier}
    return shardoffload.Placement(**tiers)


def _with_room_for_weights(model: nn.Module) -> shardoffload.Placement:
    return shardoffload.Placement(device_memory=2 * sum(parameter.nbytes for parameter in model.parameters()))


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
        keep_weights: bool = False,
    ) -> None:
        super().__init__(setting)
        try:
            self.model = shardoffload.ShardedOffloadModel(
                model,
                device=_device(setting),
                compute_dtype=setting.dtype,
                placement=_with_room_for_weights(model) if keep_weights else _placement(tier, model, setting),
                shared_memory=shared_memory,
            )
        except shardoffload.MemoryBudgetError as error:
            raise Unsupported(error) from error
        if self.case.optimizer == "adamw" and not stock_adamw:
            self.optimizer = shardoffload.AdamW(trainable(self.model), **setting.hyperparameters)
        else:
            self.optimizer = setting.stock_optimizer(trainable(self.model))

    def clip(self) -> None:
        self.model.clip_grad_norm_(self.case.max_grad_norm)
