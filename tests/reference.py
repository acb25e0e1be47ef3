"""The reference that everything is compared with, and the small models and setups that tests share."""

import copy
import time

import torch
import torch.distributed as dist
from torch import nn

from shardoffload import ForwardHookForDevice, ShardedOffloadModel
from shardoffload.testing import SimulatedDevice

VOCABULARY = 23

# Keywords for each way that weights and gradients can travel.
SETUPS = {
    "shared-memory": lambda: {"device": "cpu"},
    "process-group": lambda: {"device": "cpu", "shared_memory": False},
    "simulated": lambda: {"device": SimulatedDevice(delay=0.001, seed=dist.get_rank())},
    "simulated-no-link": lambda: {"device": SimulatedDevice(delay=0.001, peer_access=False)},
    "strict": lambda: {"device": SimulatedDevice(strict=True)},
    "cuda": lambda: {"device": "cuda"},
}
# Those that compute on CPU tensors, and so run in any process.
HOST_SETUPS = [name for name in SETUPS if name not in ("strict", "cuda")]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(self.norm(hidden)).tanh())


class TinyModel(nn.Module):
    """Odd sizes, a scalar parameter and a tied head. Called on tokens, it returns its loss."""

    _no_split_modules = ("Block",)

    def __init__(self, width=11, blocks=3, tied=True):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.3)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), tokens.roll(1, 1).flatten())


def tokens_for(step, rank):
    return torch.randint(VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(1000 * step + rank))


def wrap_with_reference(module, setup="shared-memory", **keywords):
    """The wrapped module, and a plain copy of it on the same device."""
    reference = copy.deepcopy(module)
    model = ShardedOffloadModel(module, **(SETUPS[setup]() | keywords))
    return model, on_device(reference, model.device)


def on_device(module, device):
    """Moves a plain module, and makes it move its inputs as the wrapper does."""
    if device.type != "cpu":
        module.to(device).register_forward_pre_hook(
            ForwardHookForDevice.get_forward_hook(True, device, True), with_kwargs=True
        )
    return module


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def call_model(model, step, rank):
    return model(tokens_for(step, rank))


def backward_on_both(model, reference, step, loss_of=call_model):
    """Backward of this rank's loss on the model, and of the mean of all ranks' losses on the reference."""
    loss = loss_of(model, step, dist.get_rank())
    loss.backward()
    losses = [loss_of(reference, step, rank) for rank in range(dist.get_world_size())]
    torch.stack(losses).mean().backward()
    torch.testing.assert_close(loss, losses[dist.get_rank()], check_device=False)


def assert_same_gradients(model, reference, **tolerances):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad.whole().cpu(), theirs.grad.cpu(), **tolerances)


def assert_same_weights(model, reference, **tolerances):
    state = model.full_state_dict()
    if dist.get_rank() == 0:
        torch.testing.assert_close(state, reference.state_dict(), check_device=False, **tolerances)
    else:
        assert state == {}


def sgd(parameters):
    """Unlike Adam it shows a wrong gradient scale, and with decay, a zero gradient in place of none."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def train_both(model, reference, loss_of=call_model, optimizer=sgd, reference_optimizer=None, steps=3, clip=None):
    """Trains both, and compares every loss, gradient and norm, and the final weights."""
    optimizers = [optimizer(model.parameters()), (reference_optimizer or optimizer)(reference.parameters())]
    for step in range(steps):
        backward_on_both(model, reference, step, loss_of)
        assert_same_gradients(model, reference)
        if clip:
            expected = nn.utils.clip_grad_norm_(reference.parameters(), clip)
            torch.testing.assert_close(model.clip_grad_norm_(clip), expected, check_device=False)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)


def assert_emptied(device):
    """gloo's own thread may hold a finished collective's buffer for a moment."""
    deadline = time.monotonic() + 5
    while device.allocated and time.monotonic() < deadline:
        time.sleep(0.01)
    assert device.allocated == 0
