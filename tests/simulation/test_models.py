"""Whole models, optimizers and libraries give on the device what they give on the CPU."""

import copy
import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload.testing import SimulatedDevice
from tests.simulation.support import assert_same_bits, on_strict_ranks


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes, **options)
    )


def text(padded=False):
    tokens = torch.randint(3, 32, (2, 8))
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0 if padded else 1
    return {"input_ids": tokens, "labels": tokens, "attention_mask": mask}


def resnet(memory_format):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    images = torch.randn(2, 3, 32, 32).to(memory_format=memory_format)
    model = transformers.ResNetForImageClassification(config).to(memory_format=memory_format)
    return model, {"pixel_values": images, "labels": torch.tensor([0, 1])}


def checkpointed(use_reentrant):
    model = llama(attention_dropout=0.3)
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    return model, text()


MODELS = {
    "llama": lambda: (llama(), text()),
    "llama, padded": lambda: (llama(), text(padded=True)),
    "llama in bf16": lambda: (llama().bfloat16(), text()),
    "llama, dropout, checkpointed": lambda: checkpointed(False),
    "llama, dropout, reentrant": lambda: checkpointed(True),
    "resnet": lambda: resnet(torch.contiguous_format),
    "resnet, channels last": lambda: resnet(torch.channels_last),
}


def train(model, batch, device, dtype=None, **options):
    model = copy.deepcopy(model).to(device)
    batch = {name: each.to(device) for name, each in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**8, enabled=dtype == torch.float16)
    torch.manual_seed(1)
    for _ in range(2):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict()


def assert_trains_alike(model, batch, **options):
    expected = train(model, batch, "cpu", **options)
    for name, value in train(model, batch, "sim", **options).items():
        assert_same_bits(value, expected[name])
        assert value.stride() == expected[name].stride()
    assert not any(torch.equal(each, expected[name]) for name, each in model.named_parameters())


@pytest.mark.parametrize("name", MODELS)
@on_strict_ranks(1)
def test_training_gives_the_cpus_bits(name):
    assert_trains_alike(*MODELS[name]())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama, padded", "llama, dropout, checkpointed", "llama, dropout, reentrant"])
@on_strict_ranks(1)
def test_autocast_gives_the_cpus_bits(name, dtype):
    assert_trains_alike(*MODELS[name](), dtype=dtype, fused=True)


@on_strict_ranks(1)
def test_autocast_casts_a_weight_once_and_leaves_the_cpu_alone():
    device = SimulatedDevice(strict=True)
    weight = torch.ones(8, 8, device="sim", requires_grad=True)
    values = torch.ones(1, 8, device="sim", dtype=torch.bfloat16)
    before = device.allocated
    with torch.autocast("sim", torch.bfloat16), torch.no_grad():
        assert (values @ weight @ weight).dtype == torch.bfloat16
        assert device.allocated == before + weight.nbytes // 2
        assert nn.functional.mse_loss(values, values).dtype == torch.float32
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert device.allocated == before
    with torch.autocast("cpu", torch.bfloat16):
        assert (weight @ weight).dtype == torch.float32


@on_strict_ranks(1)
def test_autocast_reaches_custom_functions_and_recomputation():
    seen = []

    class InFullPrecision(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="sim", cast_inputs=torch.float32)
        def forward(context, values):
            seen.append((values @ values).dtype)
            return values.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type="sim")
        def backward(context, gradient):
            return gradient

    def block(values):
        product = values @ values
        seen.append(product.dtype)
        return InFullPrecision.apply(product).sin()

    with torch.autocast("sim", torch.float16):
        result = checkpoint(block, torch.ones(2, 2, device="sim", requires_grad=True), use_reentrant=False)
    result.sum().backward()
    assert seen == [torch.float16, torch.float32] * 2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [False, True])
@on_strict_ranks(1)
def test_recurrent_layers_match_the_cpus(kind, bias):
    """The CPU's own layers sum in another order, so these are compared in double precision."""
    plain = kind(3, 4, num_layers=2, bias=bias, bidirectional=True).double()
    simulated = copy.deepcopy(plain).to("sim")
    values = torch.randn(5, 2, 3, dtype=torch.float64)
    results = []
    for layer, device in (plain, "cpu"), (simulated, "sim"):
        packed = nn.utils.rnn.pack_padded_sequence(values.to(device), [5, 3])
        output, state = layer(packed)
        (output.data.square().sum() + state[1].sum()).backward()
        results.append([output.data, *(each.grad for each in layer.parameters())])
    torch.testing.assert_close([each.cpu() for each in results[1]], results[0])


@on_strict_ranks(1)
def test_attention_keeps_no_matrix_of_scores():
    device = SimulatedDevice(strict=True)
    query = torch.randn(1, 1, 512, 8, device="sim", requires_grad=True)
    nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert device.peak < 512 * 512


@pytest.mark.parametrize("do_sample", [False, True])
@on_strict_ranks(1)
def test_a_pretrained_model_loads_and_generates(do_sample, tmp_path):
    plain = llama().eval()
    plain.save_pretrained(tmp_path)
    simulated = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="sim")
    prompt = text()["input_ids"]
    options = {"max_new_tokens": 5, "do_sample": do_sample, "pad_token_id": 0}
    torch.manual_seed(1)
    with torch.inference_mode():
        assert_same_bits(simulated.generate(prompt.to("sim"), **options), plain.generate(prompt, **options))
    simulated.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()


@on_strict_ranks(2)
def test_the_trainer_runs_on_the_cpu_or_the_device_under_ddp(tmp_path):
    untrained = llama()
    rows = [{"input_ids": row, "labels": row} for row in text()["input_ids"]]

    def trained(**environment):
        model = copy.deepcopy(untrained)
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", **environment):
            options = {"use_cpu": True, "max_steps": 2, "save_steps": 2, "disable_tqdm": True}
            transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows).train()
        AcceleratorState._reset_state(reset_partial_state=True)
        return model.lm_head.weight

    on_host = trained()
    assert on_host.is_cpu and not torch.equal(on_host, untrained.lm_head.weight)
    assert_same_bits(trained(ACCELERATE_TORCH_DEVICE="sim:0"), on_host)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@on_strict_ranks(1)
def test_compiled_code_gives_the_cpus_bits(backend):
    def block(values, weight):
        with torch.autocast(values.device.type, torch.bfloat16):
            hidden = nn.functional.linear(values, weight).relu()
        torch._dynamo.graph_break()
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden).float().sum()

    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    values = torch.randn(1, 2, 4, 8)
    plain = torch.randn(8, 8, requires_grad=True)
    simulated = plain.detach().to("sim").requires_grad_()
    block(values, plain).backward()
    torch.compile(block, backend=compiler)(values.to("sim"), simulated).backward()
    assert_same_bits(simulated.grad, plain.grad)
    assert len(graphs) == 2  # The compiler has not wandered into the kernels.
