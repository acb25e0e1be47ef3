"""Takes a sharded model and a plain one through the same calls.

A blocking copy or an `.item()` would order the streams by accident, and hide a missing wait. So the inputs are on the
device from the start, and nothing is compared before the last call.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from shardoffload import AdamW, Placement, ShardedOffloadModel
from shardoffload.plan import schedule
from shardoffload.sharding import ShardedTensor
from shardoffload.testing import SimulatedDevice
from tests.ordering.cores import LateCores

WIDTH = 32
ROWS = 32  # An activation is then large enough to be offloaded.
BATCHES = 4
ADAMW = {"lr": 0.01, "eps": 1e-3}  # With the usual eps, the rounding of a tiny gradient would decide its whole step.


class Layer(nn.Linear):
    def __init__(self, width=WIDTH):
        super().__init__(width, width)

    def forward(self, hidden):
        return super().forward(hidden).tanh()


def layers(depth=3):
    """The same on each call. Each layer is a unit, with a bucket of its own."""
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(depth)))


def batch(number, rank=0):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(100 * number + rank))


def loss_of(output):
    return output.square().sum(1).mean()


def whole(tensor):
    return tensor.whole() if isinstance(tensor, ShardedTensor) else tensor


def assert_close(ours, expected):
    """Each is a list of tensors that were computed in fp32, wherever and however they are kept."""
    torch.testing.assert_close(_on_host(ours), _on_host(expected))


def _on_host(tensors):
    return [None if each is None else whole(each).detach().cpu().float() for each in tensors]


class Run:
    """A model, its optimizer, and the results to compare. Subclasses say how to call and differentiate it."""

    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer
        self.parameters = list(model.parameters())
        self.results = []

    @torch.no_grad()
    def evaluate(self, number=0):
        self.results.append(self.forward(number))

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps=2, micro_batches=1):
        for step in range(steps):
            for number in range(micro_batches):
                self.backward((step + number) % BATCHES)
            self.step()

    @torch.no_grad()
    def halve_weights(self):
        for parameter in self.parameters:
            parameter.mul_(0.5)

    def outcome(self):
        return [*self.results, *(each.grad for each in self.parameters), *self.parameters]


class ShardedRun(Run):
    """`mixed` keeps fp64 masters and computes in fp32. That takes bf16's route, yet is as precise as fp32.

    `large` makes tiles so small that the model has enough of them for streaming and for deferred commits.
    """

    def __init__(
        self, module, mixed=False, optimizer=None, cores=None, large=False, device=None, placement=None, **options
    ):
        self.device = device or SimulatedDevice(strict=True)
        self.device.cores = cores or LateCores()
        if large:
            shard_elements = sum(each.numel() for each in module.parameters()) // dist.get_world_size()
            self.device.tile_elements = shard_elements // schedule._TILES_WORTH_SCHEDULING
        model = ShardedOffloadModel(
            module.double() if mixed else module,
            device=self.device,
            compute_dtype=torch.float32,
            no_split_module_classes=[Layer],
            placement=Placement(**placement or {}),
            **options,
        )
        super().__init__(model, optimizer(model.parameters()) if optimizer else AdamW(model.parameters(), **ADAMW))
        self.layers = module
        self._batches = [batch(number, dist.get_rank()).to(self.device.torch_device) for number in range(BATCHES)]

    def forward(self, number=0):
        return self.model(self._batches[number])

    def backward(self, *numbers):
        """One backward, through a forward for each of the batches."""
        sum(loss_of(self.forward(number)) for number in numbers).backward()


class PlainRun(Run):
    """Plain PyTorch, on the mean of the ranks' losses. `device` is where the inputs are."""

    def __init__(self, module, optimizer=None, device="cpu"):
        build = optimizer or (lambda parameters: torch.optim.AdamW(parameters, **ADAMW))
        super().__init__(module, build(module.parameters()))
        self.layers = module
        ranks = range(dist.get_world_size())
        self._batches = [[batch(number, rank).to(device) for rank in ranks] for number in range(BATCHES)]

    def forward(self, number=0):
        return self.model(self._batches[number][dist.get_rank()])

    def backward(self, *numbers):
        losses = [loss_of(self.model(inputs)) for number in numbers for inputs in self._batches[number]]
        (sum(losses) / dist.get_world_size()).backward()


def compare(calls, build=layers, optimizer=None, **options):
    """Runs `calls(run)` on a sharded and a plain model, and compares results, gradients and weights."""
    ours = ShardedRun(build(), optimizer=optimizer, **options)
    plain = PlainRun(build(), optimizer)
    calls(ours)
    calls(plain)
    assert_close(ours.outcome(), plain.outcome())
    return ours


def accumulate_and_train(run):
    run.train(steps=2, micro_batches=2)
    run.backward(0)


@contextmanager
def deferring_commits():
    """Has a large model defer every bucket's commit, from its second step on."""

    def all_buckets(layout, *_):
        deferring_steps.append(True)
        return frozenset(range(len(layout.buckets)))

    deferring_steps = []
    with patch.object(schedule, "deferred_buckets", all_buckets):
        yield
    assert deferring_steps


def assert_within_plan(model, tier):
    report = model.memory_report()
    assert report.held[tier, "buffers"] <= report.planned[tier, "buffers"]


def one_rank_at_a_time():
    """Yields once on each rank, in the order of the ranks. Taking turns does not touch the device."""
    for rank in range(dist.get_world_size()):
        if rank == dist.get_rank():
            yield
        dist.all_reduce(torch.zeros(1))
