"""A small training run that tests can stop, save and resume."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from shardoffload.sharding import ShardedTensor
from tests.reference import SETUPS, VOCABULARY, TinyModel

GLOBAL_BATCH = 12


class NoisyModel(TinyModel):
    """Draws from every generator, and keeps statistics that differ from rank to rank."""

    def __init__(self):
        super().__init__()
        self.blocks[0].norm = nn.Sequential(nn.Dropout(0.3), nn.BatchNorm1d(7))
        self.blocks[1].up.weight.requires_grad_(False)
        self.register_buffer("shift", torch.randn(()))

    def forward(self, tokens):
        return super().forward(tokens) * (1 + random.random() + np.random.rand() + self.shift.abs())


def by_ndim(model, matrices):
    return [each for each in model.parameters() if (each.ndim == 2) == matrices and each.requires_grad]


OPTIMIZERS = {
    "ours": lambda model: [shardoffload.AdamW(model.parameters(), lr=0.01)],
    "ours-amsgrad-groups": lambda model: [
        shardoffload.AdamW([{"params": by_ndim(model, True), "amsgrad": True}, {"params": by_ndim(model, False)}])
    ],
    "adamw": lambda model: [torch.optim.AdamW(model.parameters(), lr=0.01)],
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)],
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters())],
    "muon-and-nadam": lambda model: [torch.optim.Muon(by_ndim(model, True)), torch.optim.NAdam(by_ndim(model, False))],
}


def batch(step, rank, size):
    tokens = torch.randint(VOCABULARY, (GLOBAL_BATCH, 7), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(size)[rank]


def seed_everything(seed):
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed)


@dataclass
class Run:
    model: nn.Module
    optimizers: list
    scheduler: torch.optim.lr_scheduler.LRScheduler
    scaler: shardoffload.GradScaler
    step: int = 0

    @classmethod
    def start(cls, build=TinyModel, optimizer="ours", seed=0, setup="shared-memory", scaled=False, **keywords):
        seed_everything(seed)
        model = shardoffload.ShardedOffloadModel(build(), **SETUPS[setup]() | keywords)
        seed_everything(seed + 100 * model.ranks.rank)
        optimizers = OPTIMIZERS[optimizer](model)
        scaler = shardoffload.GradScaler("cpu", init_scale=4.0, growth_interval=3, enabled=scaled)
        return cls(model, optimizers, torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [1, 3], 0.5), scaler)

    def train(self, steps):
        for _ in range(steps):
            self.scaler.scale(self.model(batch(self.step, self.model.ranks.rank, self.model.ranks.size))).backward()
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()
            self.model.zero_grad()
            self.scheduler.step()
            self.step += 1
        return self

    def extra(self):
        return {"step": self.step, "scheduler": self.scheduler.state_dict(), "scaler": self.scaler.state_dict()}

    def save(self, path, **keywords):
        shardoffload.save_checkpoint(path, self.model, self.optimizers, self.extra(), **keywords)
        return self

    def load(self, path):
        extra = shardoffload.load_checkpoint(path, self.model, self.optimizers)
        self.step = extra["step"]
        self.scheduler.load_state_dict(extra["scheduler"])
        self.scaler.load_state_dict(extra["scaler"])
        return self

    def state(self):
        """Everything that a resumed run must reproduce, whole."""
        optimizers = [each.state_dict() for each in self.optimizers]
        return plain({"model": self.model.state_dict(), "optimizers": optimizers, **self.extra()})


def plain(value):
    """Comparable with ==, and fit to be returned from a rank."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), (value.whole() if isinstance(value, ShardedTensor) else value).tolist()
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value, key=str)}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def on_first_rank(action):
    """With every rank waiting before and after."""
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def listing(folder):
    return sorted(path.name for path in folder.iterdir())
