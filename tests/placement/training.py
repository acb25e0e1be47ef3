"""One training loop for every placement, and its comparison with plain PyTorch."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from shardoffload import Placement, ShardedOffloadModel
from shardoffload.memory import open_device
from shardoffload.plan.costs import total
from shardoffload.testing import SimulatedDevice
from tests.reference import TinyModel, tokens_for

ADAM = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
CLIP = 0.5

DEVICES = {
    "cpu": lambda: "cpu",
    "simulated": lambda: SimulatedDevice(delay=0.0005, seed=dist.get_rank()),
    "simulated-no-link": lambda: SimulatedDevice(delay=0.0005, peer_access=False),
    "cuda": lambda: "cuda",
    "cuda-no-link": lambda: without_link(open_device("cuda")),
}


def without_link(device):
    device.peer_access = False
    return device


def tiny_model(**sizes):
    torch.manual_seed(0)
    return TinyModel(**sizes)


def wrap(module, device, placement, **keywords):
    model = ShardedOffloadModel(module, device=DEVICES[device](), placement=Placement(**placement), **keywords)
    return model, shardoffload.AdamW(model.parameters(), **ADAM)


def train(model, optimizer, steps, micro_batches=1):
    """Returns the losses and norms. It reads no weight, so nothing waits for an update but the next forward."""
    numbers = []
    for step in steps:
        for batch in range(step * micro_batches, (step + 1) * micro_batches):
            numbers.append(loss := model(tokens_for(batch, dist.get_rank())))
            loss.backward()
        numbers.append(model.clip_grad_norm_(CLIP))
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor([number.item() for number in numbers])


def train_reference(masters, steps, micro_batches=1, dtype=torch.float32):
    optimizer, numbers = torch.optim.AdamW(masters.parameters(), **ADAM), []
    trainable = [each for each in masters.parameters() if each.requires_grad]
    for step in steps:
        computing = copy.deepcopy(masters).to(dtype)
        for master in trainable:
            master.grad = torch.zeros_like(master)
        for batch in range(step * micro_batches, (step + 1) * micro_batches):
            for rank in range(dist.get_world_size()):
                loss = computing(tokens_for(batch, rank).to(trainable[0].device))
                gradients = torch.autograd.grad(loss, [each for each in computing.parameters() if each.requires_grad])
                for master, gradient in zip(trainable, gradients, strict=True):
                    master.grad += gradient.float() / dist.get_world_size()
                numbers += [loss] * (rank == dist.get_rank())
        numbers.append(nn.utils.clip_grad_norm_(trainable, CLIP))
        optimizer.step()
    return torch.tensor([number.item() for number in numbers])


def matches_the_reference(device, placement, micro_batches=1, dtype=torch.float32, module=None, **keywords):
    """Returns the trained model."""
    module = module or tiny_model()
    reference, start = copy.deepcopy(module), flat(module.state_dict())
    model, optimizer = wrap(module, device, placement, compute_dtype=dtype, **keywords)
    numbers = train(model, optimizer, range(3), micro_batches)
    expected = train_reference(reference.to(model.device), range(3), micro_batches, dtype)
    state = model.full_state_dict()
    if dtype == torch.float32:
        torch.testing.assert_close(numbers, expected)
        if state:
            torch.testing.assert_close(state, reference.state_dict(), check_device=False)
    else:  # Sums of bf16 gradients round in another order, and a stale or lost update is off by a third.
        torch.testing.assert_close(numbers, expected, rtol=2**-6, atol=0)
        if state:
            change = flat(reference.state_dict()) - start
            assert (flat(state) - start - change).norm() < 0.03 * change.norm()
    model.optimizer = optimizer  # Its state counts as held for as long as it lives.
    return model


def flat(state):
    return torch.cat([tensor.cpu().flatten() for tensor in state.values()])


def held_on(model, tier):
    return total(model.memory_report().held, tier)
