"""Loading and exporting give what transformers and PEFT give by themselves."""

import json
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from shardoffload import AdamW, CheckpointError, ShardedOffloadModel, save_checkpoint
from shardoffload.cli import main
from shardoffload.integrations import pretrained
from shardoffload.integrations.deferred import Deferred
from shardoffload.testing import SimulatedDevice
from tests.checkpoint.runs import listing, on_first_rank
from tests.ranks import run_on_ranks
from tests.reference import assert_same_weights

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "tied": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "fused-experts": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
    ),
    "tied-bias": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "kept-in-fp32": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=37, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
}
TOKENS = torch.arange(10).view(2, 5)
EXACT = {"rtol": 0, "atol": 0}


def publish(kind, folder, dtype=torch.float32):
    torch.manual_seed(1)
    module = MODELS[kind]().to(dtype)
    module.save_pretrained(folder, max_shard_size="8KB")
    return type(module)


def load_both(folder, model_class, prepare=None, **keywords):
    torch.manual_seed(0)
    reference = model_class.from_pretrained(folder, **keywords)
    reference = (prepare and prepare(reference)) or reference
    torch.manual_seed(dist.get_rank())
    model = ShardedOffloadModel.from_pretrained(folder, model_class, prepare, device="cpu", **keywords)
    assert_same_weights(model, reference, **EXACT)
    describe = lambda module: [(name, each.requires_grad) for name, each in module.named_parameters()]  # noqa: E731
    assert describe(model) == describe(reference)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), **EXACT)
    assert model.training == reference.training
    torch.testing.assert_close(
        model.eval()(input_ids=TOKENS, **labels(model)).logits,
        reference.eval()(input_ids=TOKENS, **labels(model)).logits,
    )
    return model, reference


def labels(model):
    return {"labels": TOKENS} if model.config.is_encoder_decoder else {}


def contents(folder):
    """Tensors and configs. PEFT's model card is not one of them, and its lists are sets."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "README.md"]
    tensors = {str(path.relative_to(folder)): load_file(path) for path in files if path.suffix == ".safetensors"}
    configs = {str(path.relative_to(folder)): json.loads(path.read_text()) for path in files if path.suffix == ".json"}
    for config in configs.values():
        config["target_modules"] = sorted(config.get("target_modules") or ())
    return tensors, configs


def exports_like(model, reference, root, **save_options):
    model.export(root / "exported")
    save_checkpoint(root / "checkpoint", model, **save_options)

    def compare():
        reference.save_pretrained(root / "expected")
        main(["export", str(root / "checkpoint"), str(root / "from-checkpoint")])
        tensors, configs = contents(root / "expected")
        for folder in ("exported", "from-checkpoint"):
            our_tensors, our_configs = contents(root / folder)
            torch.testing.assert_close(our_tensors, tensors, **EXACT)
            assert our_configs == configs, folder

    on_first_rank(compare)


def round_trip(root, model_class, prepare=None, frozen=True, **keywords):
    exports_like(*load_both(root / "published", model_class, prepare, **keywords), root, frozen=frozen)


@pytest.mark.parametrize(
    ("kind", "stored", "dtype"),
    [
        ("tied", torch.bfloat16, "auto"),
        ("fused-experts", torch.bfloat16, torch.float32),
        ("tied-bias", torch.float32, "auto"),
        ("kept-in-fp32", torch.float32, torch.float16),
    ],
)
def test_loads_and_exports_as_transformers_does(tmp_path, kind, stored, dtype):
    run_on_ranks(2, round_trip, tmp_path, publish(kind, tmp_path / "published", stored), dtype=dtype)


def test_a_missing_head_is_drawn_by_rank_0(tmp_path):
    publish("tied", tmp_path)
    run_on_ranks(2, loads, tmp_path, transformers.AutoModelForTokenClassification, num_labels=3)


def loads(*arguments, **keywords):
    load_both(*arguments, **keywords)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_old_key_names_and_a_head_that_differs_from_its_tie(tmp_path, file):
    module = MODELS["tied-bias"]()
    module.config.save_pretrained(tmp_path)
    state = {
        key.replace("Norm.weight", "Norm.gamma"): torch.randn_like(each) for key, each in module.state_dict().items()
    }
    (save_file if file.endswith("safetensors") else torch.save)(state, tmp_path / file)
    run_on_ranks(2, loads, tmp_path, type(module))


def lora(module):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(module, config)


def two_adapters_with_dora_and_a_copied_norm(module):
    module = peft.get_peft_model(
        module, peft.LoraConfig(r=2, target_modules=["up_proj"], use_dora=True, modules_to_save=["model.norm"])
    )
    module.add_adapter("second", peft.LoraConfig(r=3, target_modules=["k_proj"]))
    return module


def prompt_tuning(module):
    return peft.get_peft_model(module, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))


def adapter_inside_transformers(module):
    module.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def grow_and_edit(module):
    module.resize_token_embeddings(41, mean_resizing=False)
    torch.nn.init.normal_(module.model.layers[0].mlp.up_proj.weight[3])
    module.model.layers[1].requires_grad_(False)


@pytest.mark.parametrize(
    "prepare", [lora, two_adapters_with_dora_and_a_copied_norm, prompt_tuning, adapter_inside_transformers]
)
def test_adapters_attach_and_are_exported_alone(tmp_path, prepare):
    run_on_ranks(2, round_trip, tmp_path, publish("tied", tmp_path / "published"), prepare, frozen=prepare is not lora)


def test_prepare_can_resize_edit_and_freeze(tmp_path):
    run_on_ranks(2, round_trip, tmp_path, publish("tied", tmp_path / "published"), grow_and_edit)


def trains_lora_on_unread_weights(root):
    def prepare(module):
        module = lora(module)
        assert all(
            isinstance(each, Deferred) and not each.edited for each in module.parameters() if not each.requires_grad
        )
        return module

    model = ShardedOffloadModel.from_pretrained(root / "published", prepare=prepare)
    assert {(each.requires_grad, each.dtype) for each in model.parameters()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    AdamW(model.parameters(), lr=0.1).step()
    model.export(root / "adapter")
    assert listing(root / "adapter") == ["adapter_config.json", "adapter_model.safetensors"]
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(root / "adapter")
    assert_same_weights(model, opened, **EXACT)


def test_lora_attaches_before_any_weight_is_read_and_the_base_stays_16_bit(tmp_path):
    publish("fused-experts", tmp_path / "published", torch.bfloat16)
    run_on_ranks(2, trains_lora_on_unread_weights, tmp_path)


def fails_on_one_rank(folder):
    with patch.object(Deferred, "read_range", Deferred.read_range if dist.get_rank() == 0 else None):  # noqa: SIM117
        with pytest.raises(CheckpointError, match="rank 1"):
            ShardedOffloadModel.from_pretrained(folder)


def test_a_read_that_fails_on_one_rank_raises_on_all(tmp_path):
    publish("tied", tmp_path)
    run_on_ranks(2, fails_on_one_rank, tmp_path)


PROMPTS = {
    "plain": peft.PromptTuningConfig,
    "in-inference-mode": partial(peft.PromptTuningConfig, inference_mode=True),
    "multitask": partial(peft.MultitaskPromptTuningConfig, num_tasks=2),
    "lstm": partial(peft.PromptEncoderConfig, encoder_reparameterization_type="LSTM", encoder_hidden_size=4),
    "projected-prefix": partial(peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=4),
}


@torch.no_grad()  # Otherwise the reference LSTM would take another kernel.
def exports_a_prompt(root, kind):
    def build():
        torch.manual_seed(0)
        return peft.get_peft_model(MODELS["tied"](), PROMPTS[kind](num_virtual_tokens=3, task_type="CAUSAL_LM"))

    model = ShardedOffloadModel(build(), device=SimulatedDevice(), compute_dtype=torch.bfloat16)
    exports_like(model, build(), root)
    assert model.step_summary().bytes["to_device"] == 0


@pytest.mark.parametrize("kind", PROMPTS)
def test_a_prompt_is_worked_out_on_the_host_and_at_full_precision(tmp_path, kind):
    run_on_ranks(2, exports_a_prompt, tmp_path, kind)


def test_a_files_header_is_not_parsed_for_each_small_tensor(tmp_path):
    MODELS["tied"]().save_pretrained(tmp_path)
    with patch.object(pretrained, "safe_open", wraps=pretrained.safe_open) as safe_open:
        ShardedOffloadModel.from_pretrained(tmp_path)
    assert safe_open.call_count == 1
