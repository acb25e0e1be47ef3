"""Models of awkward shapes, and outputs of awkward types."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrizations

import shardoffload
from tests.reference import (
    SETUPS,
    TinyModel,
    assert_same_gradients,
    assert_same_weights,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere
from tests.scenarios.models import features_for, mean_square, perceptron


@everywhere
def test_a_tied_head_is_one_weight_without_padding(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    train_both(model, reference, clip=0.1)
    assert model.head.weight is model.embedding.weight
    assert [(name, each.shape) for name, each in model.named_parameters()] == [
        (name, each.shape) for name, each in reference.named_parameters()
    ]
    assert sum(model.ranks.gather("count elements", model.head.weight.local().numel())) == 23 * 11


class Scraps(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar, self.one, self.none = (nn.Parameter(torch.randn(shape)) for shape in ((), (1, 1), (0, 7)))
        self.transposed = nn.Parameter(torch.randn(2, 7).t())

    def forward(self, rows):
        return torch.cat([rows, self.none]) @ self.transposed * self.scalar * self.one / 9


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.5))

    def forward(self, rows):
        return rows * self.scalar


def saves_and_resumes(model, optimizer, build, setup, directory):
    shardoffload.save_checkpoint(directory, model, optimizer)
    with torch.device("meta"):
        module = build()
    resumed = shardoffload.ShardedOffloadModel(module, **SETUPS[setup]())
    shardoffload.load_checkpoint(directory, resumed, resumed_optimizer := shardoffload.AdamW(resumed.parameters()))
    return resumed, resumed_optimizer


@pytest.mark.parametrize("build", [Scraps, Scalar, TinyModel])
@everywhere
def test_tiny_and_tied_parameters_train_save_and_resume(setup, build, tmp_path):
    model, reference = wrap_with_reference(build().double(), setup, compute_dtype=torch.float64)
    optimizer, expected = shardoffload.AdamW(model.parameters()), torch.optim.AdamW(reference.parameters())

    def loss_of(model, step, rank):
        rows = features_for(step, rank).double()
        return model(rows.abs().long() if build is TinyModel else rows).square().mean()

    train_both(model, reference, loss_of, lambda _: optimizer, lambda _: expected, steps=2)
    model, optimizer = saves_and_resumes(model, optimizer, lambda: build().double(), setup, tmp_path)
    train_both(model, reference, loss_of, lambda _: optimizer, lambda _: expected, steps=1)


@dataclass(frozen=True)
class Record:
    value: Tensor


class Pair(NamedTuple):
    value: Tensor
    note: str


CONTAINERS = [
    (Record, lambda packed: packed.value),
    (lambda value: Pair(value, "note"), lambda packed: packed.value),
    (lambda value: {"nested": [None, (value, 3)]}, lambda packed: packed["nested"][1][0]),
    (lambda value: SimpleNamespace(value=value), lambda packed: packed.value),
    (lambda value: value[:, None].max(1), lambda packed: packed.values),
]


class Packing(nn.Linear):
    def forward(self, packed, pack, unpack):
        return pack(super().forward(unpack(packed)).tanh())


class Packings(nn.ModuleList):
    def forward(self, packed, pack, unpack):
        for block in self:
            packed = torch.utils.checkpoint.checkpoint(block, packed, pack, unpack, use_reentrant=False)
        return packed


@everywhere
def test_containers_keep_their_type(setup):
    def loss_of(model, step, rank):
        pack, unpack = CONTAINERS[step]
        features = features_for(step, rank).to(next(model.parameters()).device, torch.float64)
        output = model(packed := pack(features), pack, unpack)
        assert type(output) is type(packed)
        return unpack(output).square().mean()

    module = Packings(Packing(7, 7) for _ in range(3)).double()
    train_both(*wrap_with_reference(module, setup, compute_dtype=torch.float64), loss_of, steps=len(CONTAINERS))


class EditsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, rows):
        hidden = self.layers[0](rows.view(2, 2, 7)).relu_()  # On three dimensions, a linear layer returns a view.
        hidden = self.layers[1](hidden)
        hidden[0, :, 2:].mul_(3)
        return self.layers[2](hidden)


@everywhere
def test_outputs_are_edited_in_place(setup):
    def loss_of(model, step, rank):
        output = model(features_for(step, rank))
        output[1] += 1
        return output.mul_(2).square().mean()

    train_both(*wrap_with_reference(EditsInPlace(), setup), loss_of)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(7, 5, num_layers=2, bidirectional=True), nn.GRUCell(10, 3)

    def forward(self, rows):
        return self.gru(self.lstm(rows)[0])


class ReturnsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ParameterDict({"shift": torch.randn(9, 7), "scale": torch.randn(7)})

    def forward(self):
        return self.tables["shift"][:4], self.tables["scale"]


class UsesReturnedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.body = ReturnsWeights(), perceptron(7, 11, 11, 7)
        self.aliases = [self.body[0].weight]

    def forward(self, rows):
        shift, scale = self.source()
        return self.body(rows + shift) * scale + (rows @ self.aliases[0].T).mean()


MODELS = {
    "recurrent": Recurrent,
    "attention": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(7, 1, 11, dropout=0), 2, None, False),
    "weight-norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(7, 11)), nn.Linear(11, 3)),
    "one-layer-twice": lambda: nn.Sequential(*2 * [nn.Linear(7, 7), nn.Tanh()], nn.Linear(7, 3)),
    "returned-weights": UsesReturnedWeights,
}


@pytest.mark.parametrize("name", MODELS)
@everywhere
def test_layers_that_hold_their_weights_in_unusual_ways(setup, name):
    model, reference = wrap_with_reference(MODELS[name](), setup)
    train_both(model, reference, mean_square)
    with torch.no_grad():
        torch.testing.assert_close(mean_square(model.eval(), 0, 0), mean_square(reference.eval(), 0, 0))


@everywhere
def test_batch_norm_follows_ddp_without_buffer_broadcasts(setup, tmp_path):
    module = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.BatchNorm1d(11), nn.Linear(11, 3))
    model, reference = wrap_with_reference(module, setup)
    ddp = nn.parallel.DistributedDataParallel(reference, broadcast_buffers=False)
    optimizers = [sgd(model.parameters()), sgd(ddp.parameters())]
    for step in range(3):
        for each in (model, ddp):
            mean_square(each, step, dist.get_rank()).backward()
        assert_same_gradients(model, reference)
        for each in optimizers:
            each.step()
            each.zero_grad()
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert_same_weights(model, reference)
    saved = [each.clone() for each in model.buffers()]
    shardoffload.save_checkpoint(tmp_path, model)
    mean_square(model, 9, 0)
    shardoffload.load_checkpoint(tmp_path, model)
    torch.testing.assert_close(list(model.buffers()), saved)
