"""A deep stack of small layers whose activations grow with its input, and a loop that trains it."""

import torch
import torch.distributed as dist
from torch import nn

from shardoffload import AdamW, Placement, ShardedOffloadModel

ADAMW = {"lr": 0.01, "weight_decay": 0.1}


class Layer(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, hidden):
        return super().forward(hidden).tanh()


def stack(depth=6, width=64):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(width) for _ in range(depth)))


def wrap(module, device, dtype=torch.bfloat16, **placement):
    return ShardedOffloadModel(
        module, device=device, compute_dtype=dtype, no_split_module_classes=[Layer], placement=Placement(**placement)
    )


def loss_of(model, rows, seed):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    inputs = torch.randn(rows, model.module[0].in_features, generator=generator)
    return model(inputs).float().square().sum(1).mean()


def train(model, optimizer, steps, rows=4, micro_batches=1, clip=None):
    """Returns the norms. Each is above the limit, so clipping changes every step."""
    norms = []
    for step in steps:
        for number in range(micro_batches):
            loss_of(model, rows, step * micro_batches + number).backward()
        norms.append(float(clip(model.parameters(), 1e-3) if clip else model.clip_grad_norm_(1e-3)))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 1e-3
    return norms


def adamw(model):
    return AdamW(model.parameters(), **ADAMW)


def all_state(model, optimizer):
    """This rank's weights and moments."""
    tensors = [*model.parameters()]
    tensors += [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return torch.cat([each.local().cpu() for each in tensors])
