"""Real architectures, built small, with no code of their own in the library."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoConfig

from shardoffload import ShardedOffloadModel
from shardoffload.testing import SimulatedDevice
from tests.reference import assert_emptied, wrap_with_reference
from tests.scenarios.architectures import (
    WRITING,
    backward_alike_in_bf16,
    cast_as_laid_out,
    loss_on,
    small_settings,
    text_for,
    train_alike,
    with_lora,
)
from tests.scenarios.harness import everywhere, on_ranks

IMAGE_TOKEN = 1


def images_for(step, rank):
    pixels = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(1000 * step + rank))
    return {"pixel_values": pixels, "labels": torch.tensor([0, 1, step])}


def images_on_one_rank(step, rank):
    batch = text_for(step, rank)
    if rank == step:
        batch["input_ids"][:, :4] = IMAGE_TOKEN
        batch["pixel_values"] = images_for(step, rank)["pixel_values"][:2]
    return batch


def speech_for(step, rank):
    features = torch.randn(2, 80, 20, generator=torch.Generator().manual_seed(1000 * step + rank))
    return {"input_features": features, "labels": text_for(step, rank)["labels"]}


ARCHITECTURES = {
    "llama": ("AutoModelForCausalLM", text_for, {}),
    "gpt2": ("AutoModelForCausalLM", text_for, {}),
    "bert": ("AutoModelForMaskedLM", text_for, {}),
    "t5": ("AutoModelForSeq2SeqLM", text_for, {"decoder_start_token_id": 0}),
    "mixtral": ("AutoModelForCausalLM", text_for, {"output_router_logits": True}),
    "switch_transformers": (  # Each expert is a module, which a rank calls only if it has tokens for it.
        "AutoModelForSeq2SeqLM",
        text_for,
        {"decoder_start_token_id": 0, "num_experts": 9, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "gemma3n_text": ("AutoModelForCausalLM", text_for, WRITING["gemma3n_text"]),
    "rwkv": ("AutoModelForCausalLM", text_for, WRITING["rwkv"]),
    "llava": ("AutoModelForImageTextToText", images_on_one_rank, {}),
    "vit": ("AutoModelForImageClassification", images_for, {}),
    "resnet": ("AutoModelForImageClassification", images_for, {"hidden_sizes": [16, 32], "depths": [1, 1]}),
    "whisper": ("AutoModelForSpeechSeq2Seq", speech_for, {"max_source_positions": 10, "encoder_layerdrop": 0.3}),
}


def build(name, **settings):
    auto_class, _, its_own = ARCHITECTURES[name]
    config = AutoConfig.for_model(name, **small_settings(AutoConfig.for_model(name)) | its_own | settings)
    module = getattr(transformers, auto_class).from_config(config).train()
    if name == "rwkv":  # Its tiny embeddings get gradients so large that the order of a sum of three shows.
        torch.nn.init.normal_(module.get_input_embeddings().weight)
    return module


@pytest.mark.parametrize("name", ARCHITECTURES)
@everywhere
def test_training_matches(setup, name):
    model, reference = wrap_with_reference(build(name), setup)
    train_alike(model, reference, loss_on(ARCHITECTURES[name][1]), reference.supports_gradient_checkpointing)


@pytest.mark.parametrize("reentrant", [True, False])
@everywhere
def test_peft_adapters_with_checkpointing_and_switched_off(setup, reentrant):
    module = build("llama", tie_word_embeddings=True)
    module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, modules_to_save=["model.norm"])
    model, reference = wrap_with_reference(peft.get_peft_model(module, config), setup)

    def loss_of(each, step, rank):
        with torch.no_grad(), each.disable_adapter():
            before = loss_on(text_for)(each, step, rank)
        return (loss_on(text_for)(each, step, rank) - before).sigmoid()

    train_alike(model, reference, loss_of, checkpointing=False)


@everywhere
def test_lora_on_the_stacked_weights_of_experts(setup):
    model, reference = wrap_with_reference(with_lora(build("mixtral")), setup)
    train_alike(model, reference, loss_on(text_for), checkpointing=True)


@pytest.mark.parametrize("name", ["llama", "gemma3n_text"])
@everywhere
def test_bf16_gives_the_bits_of_a_plain_model_in_bf16(setup, name):
    model, reference = wrap_with_reference(build(name), setup, compute_dtype=torch.bfloat16)
    cast_as_laid_out(reference, model.layout)
    backward_alike_in_bf16(model, reference, loss_on(text_for))


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("t5", {"num_beams": 2}), ("gpt2", {"do_sample": True}), ("rwkv", {})]
)
@everywhere
def test_generating_different_lengths_between_steps(setup, name, options):
    model, reference = wrap_with_reference(build(name), setup)
    prompt, length = text_for(0, dist.get_rank())["input_ids"].to(model.device), 1 + 2 * dist.get_rank()
    generated = []
    for each in (model, reference):
        torch.manual_seed(dist.get_rank())
        generated.append(each.eval().generate(prompt, min_new_tokens=length, max_new_tokens=length, **options))
    assert torch.equal(*generated)
    train_alike(model.train(), reference.train(), loss_on(text_for), checkpointing=False)


@on_ranks(2)
def test_generating_never_gathers_the_whole_model():
    model = ShardedOffloadModel(build("llama", num_hidden_layers=8).eval(), device=(device := SimulatedDevice()))
    with torch.inference_mode():
        model.generate(text_for(0, 0)["input_ids"], min_new_tokens=3, max_new_tokens=3)
    assert 0 < device.peak < sum(4 * each.numel() for each in model.parameters()) / 2
    assert_emptied(device)
