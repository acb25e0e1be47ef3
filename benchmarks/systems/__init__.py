"""The systems that can be compared. Each module here has a `Runner` that drives one library."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn

    from benchmarks.systems.base import BaseRunner, Setting


@dataclass(frozen=True)
class System:
    module: str
    role: Literal["floor", "ours", "offloading peer", "sharding peer", "peer"]
    options: dict[str, Any] = field(default_factory=dict)
    usual: bool = True  # otherwise it runs only when a case or the command line names it

    def start(self, model: nn.Module, setting: Setting) -> BaseRunner:
        # Imported late: no system pays for another's imports, and a missing peer fails alone.
        return import_module(f"{__name__}.{self.module}").Runner(model, setting, **self.options)


FLOOR = "floor"

SYSTEMS = {
    FLOOR: System("floor", "floor"),
    "shardoffload": System("ours", "ours"),
    "shardoffload-no-shared-memory": System("ours", "ours", {"shared_memory": False}),
    "shardoffload-no-shared-memory-keep-weights": System(
        "ours", "ours", {"shared_memory": False, "budget": "weights"}, usual=False
    ),
    "shardoffload-stock-adamw": System("ours", "ours", {"stock_adamw": True}),
    "shardoffload-disk": System("ours", "ours", {"tier": "disk"}, usual=False),
    "shardoffload-on-device": System("ours", "ours", {"tier": "device"}, usual=False),
    "shardoffload-same-memory": System("ours", "ours", {"budget": "case"}, usual=False),
    "shardoffload-auto": System("ours", "ours", {"budget": "auto"}, usual=False),
    "shardoffload-stock-loop": System("ours", "ours", {"stock_adamw": True, "stock_clipping": True}, usual=False),
    "ddp": System("ddp", "peer"),
    "fairscale": System("fairscale_oss", "sharding peer"),
    "fsdp2-offload": System("fsdp2", "offloading peer"),
    "fsdp2-offload-keep-weights": System("fsdp2", "offloading peer", {"reshard": False}),
    "fsdp2-on-device": System("fsdp2", "sharding peer", {"offload": False}, usual=False),
    "deepspeed-zero2": System("deepspeed_zero", "offloading peer", {"stage": 2}),
    "deepspeed-zero3": System("deepspeed_zero", "offloading peer", {"stage": 3}),
    "deepspeed-reflow": System("deepspeed_zero", "offloading peer", {"stage": 3, "reflow": True}, usual=False),
}

# Ours, and the fastest form of each library that shards: as many as fit in one set of processes.
CONTENDERS = [
    FLOOR,
    "shardoffload",
    "shardoffload-no-shared-memory",
    "fairscale",
    "fsdp2-offload-keep-weights",
    "deepspeed-zero2",
]
