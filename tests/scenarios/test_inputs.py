"""Arguments reach the model as they were given, and still meet weights of the compute dtype."""

import copy
from dataclasses import dataclass, field
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shardoffload import ModelOffloadHookContext, ShardedOffloadModel
from tests.reference import SETUPS, Block, on_device, wrap_with_reference
from tests.scenarios.architectures import text_for
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import features_for
from tests.scenarios.test_architectures import build

YEARS = [1999.0, 2003.0, 2011.0]


class Calling(nn.Linear):
    def forward(self, function, *arguments):
        return function(self, *arguments)

    def remember(self, values):
        self.remembered = values


@everywhere
def test_labels_are_not_rounded(setup):
    def loss(layer, rows, labels):
        assert labels.tolist() == YEARS
        return F.mse_loss(nn.Linear.forward(layer, rows)[:, 0], labels)

    model, reference = wrap_with_reference(Calling(7, 1), setup, compute_dtype=torch.bfloat16)
    rows, labels = features_for(0, 0)[:3], torch.tensor(YEARS)
    ours = model(loss, rows, labels)
    ours.backward()
    predicted = reference.bfloat16()(nn.Linear.forward, rows.bfloat16())[:, 0]
    assert torch.equal(ours, F.mse_loss(predicted.float(), labels.to(model.device)))
    model.remember(labels)
    assert model.remembered.tolist() == YEARS


@dataclass
class Memory:
    last: torch.Tensor
    notes: dict = field(default_factory=dict)


@everywhere
def test_what_forward_does_to_its_arguments_reaches_the_caller(setup):
    def use(layer, history, memory, total):
        history.append(nn.Linear.forward(layer, history[0]))
        memory.last = history[-1]
        memory.notes["seen"] = len(history)
        del memory.notes["old"]
        total += 1

    model, _ = wrap_with_reference(Calling(7, 1), setup, compute_dtype=torch.bfloat16)
    first, total = features_for(0, 0), torch.zeros(2)
    history, memory = [first], Memory(first, {"old": first})
    model(use, history, memory, total)
    assert len(history) == 2 and history[0] is first and memory.last is history[1]
    assert memory.notes == {"seen": 2}
    assert total.tolist() == [1, 1]


@pytest.mark.parametrize("setup", ["strict"])
@on_ranks(1)
def test_an_offload_context_hands_changes_back_too(setup):
    history = [features_for(0, 0)]
    module = Calling(7, 1)
    with ModelOffloadHookContext(module, device=SETUPS[setup]()["device"]):
        module(lambda layer, rows: rows.append(nn.Linear.forward(layer, rows[0])), history)
    assert [each.device.type for each in history] == ["cpu", "sim"]


class Mixing(nn.Module):
    """Each `meet_` method is a way in which fp32 inputs or buffers meet weights, or what the weights made."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.convolution = nn.Conv1d(4, 4, 3, padding=1)
        self.norms = nn.Sequential(nn.LayerNorm(8), nn.GroupNorm(2, 4))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.recurrent = nn.LSTM(8, 8, batch_first=True)
        self.register_buffer("positions", torch.randn(4, 8))
        self.register_buffer("mask", torch.eye(8))

    def forward(self, rows, way):
        return getattr(self, way)(rows).float().square().mean()

    def meet_layers(self, rows):
        return self.convolution(rows) + self.norms(rows) + self.recurrent(rows)[0]

    def meet_attention(self, rows):
        return self.linear(self.encoder(rows))

    def meet_buffers(self, rows):
        hidden = self.linear(self.linear(rows) + self.positions)
        return F.linear(hidden, self.linear.weight * self.mask) @ self.mask

    def meet_activations(self, rows):
        hidden = self.linear(rows)
        hidden = hidden.index_add(1, torch.tensor([0], device=rows.device), rows[:, :1])
        return rows.mT @ hidden

    def meet_in_a_checkpoint(self, rows):
        return checkpoint(self.meet_activations, rows, use_reentrant=False)


@everywhere
def test_fp32_tensors_meet_bf16_weights(setup):
    model, reference = wrap_with_reference(Mixing(), setup, compute_dtype=torch.bfloat16)
    rows = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
    for way in (name for name in vars(Mixing) if name.startswith("meet_")):
        gradients = []
        for each in (model, reference):
            each.zero_grad()
            each(rows, way).backward()
            present = (p.grad for p in each.parameters() if p.grad is not None)
            gradients.append(torch.cat([(g.whole() if each is model else g.cpu()).flatten() for g in present]))
        ours, exact = gradients
        assert 0 < (ours - exact).norm() < 2**-5 * exact.norm(), way  # A few roundings to 8 bits.


@everywhere
def test_fp32_inputs_meet_the_weights_without_the_wrapper_too(setup):
    model, _ = wrap_with_reference(Mixing(), setup, compute_dtype=torch.bfloat16)
    rows = torch.ones(2, 4, 8, device=model.device)
    assert torch.equal(model.module(rows, "meet_layers"), model(rows, "meet_layers"))
    assert model.encoder(rows).dtype == torch.bfloat16


@on_ranks(2)
def test_the_casts_are_compiled_with_the_block():
    module = nn.Sequential(Block(7), Block(7))
    keywords = {"device": "cpu", "compute_dtype": torch.bfloat16, "no_split_module_classes": [Block]}
    model, eager = (ShardedOffloadModel(each, **keywords) for each in (module, copy.deepcopy(module)))
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    module[0].forward = torch.compile(module[0].forward, backend=counter, fullgraph=True)
    outputs = [each(features_for(0, 0)) for each in (model, eager)]
    outputs[0].sum().backward()
    assert torch.equal(*outputs) and counter.frame_count == 1


@pytest.mark.parametrize("setup", ["shared-memory", "strict"])
@on_ranks(1)
def test_a_language_model_gives_the_bits_of_its_bf16_form(setup):
    module = build("llama")
    reference = copy.deepcopy(module)
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16()
    model = ShardedOffloadModel(module, compute_dtype=torch.bfloat16, **SETUPS[setup]())
    assert torch.equal(model(**text_for(0, 0)).logits, on_device(reference, model.device)(**text_for(0, 0)).logits)


class Declaring(nn.ModuleDict):
    """As a diffusers model does."""

    _keep_in_fp32_modules: ClassVar = ["time"]

    def forward(self, steps):
        return [each(steps) for each in self.values()]


@everywhere
def test_weights_that_are_declared_fp32_stay_so(setup):
    module = Declaring({"time": nn.Linear(3, 2), "timeless": nn.Linear(3, 2)})
    model, reference = wrap_with_reference(module, setup, compute_dtype=torch.bfloat16)
    kept, narrowed = model(torch.tensor(YEARS))
    assert torch.equal(kept, reference(torch.tensor(YEARS))[0])
    assert narrowed.dtype == torch.bfloat16


class WritingItsOperands(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, dtype=torch.bfloat16)
        self.dense = nn.Linear(4, 4)

    def forward(self, rows, adjacency):
        products = torch.zeros_like(rows)
        self.norm(rows)
        torch.matmul(rows, self.dense.weight.T, out=products)
        return products, torch.sparse.mm(adjacency, self.dense(rows))


@torch.no_grad()
def test_the_casts_lose_no_write_and_cover_sparse_products():
    model, reference = wrap_with_reference(WritingItsOperands(), device="cpu", compute_dtype=torch.bfloat16)
    rows = torch.arange(12.0).view(3, 4)
    products, neighbours = model(rows, torch.eye(3).to_sparse())
    reference.bfloat16().norm(rows.bfloat16())
    assert torch.equal(model.norm.running_mean, reference.norm.running_mean)
    torch.testing.assert_close(products, rows @ reference.dense.weight.float().T)
    torch.testing.assert_close(neighbours, reference.dense(rows.bfloat16()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_ignores_another_models_compute_dtype(reentrant):
    class Residual(nn.Linear):
        def forward(self, rows):
            return rows + checkpoint(lambda rows: nn.Linear.forward(self, rows).tanh(), rows, use_reentrant=reentrant)

    def gradient(model):
        model.zero_grad()
        model(torch.linspace(-1, 1, 8).requires_grad_()).sum().backward()
        return model.weight.grad.whole()

    student, _ = wrap_with_reference(Residual(8, 8), device="cpu", compute_dtype=torch.bfloat16)
    alone = gradient(student)
    teacher, _ = wrap_with_reference(Residual(8, 8), device="cpu", compute_dtype=torch.float32)
    gradient(teacher)
    assert torch.equal(gradient(student), alone)
