"""TRL's trainers with the mixin and without it."""

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from shardoffload import ShardedOffloadModel
from shardoffload.integrations.transformers import ShardedOffloadMixin
from tests.integrations.support import assert_close, is_sharded, on_two_ranks, tiny_llama, weights_of
from tests.integrations.test_trainer import SETTINGS, outcome
from tests.launch.tiny import save_model
from tests.reference import SETUPS


class ShardedSFTTrainer(ShardedOffloadMixin, SFTTrainer): ...


class ShardedDPOTrainer(ShardedOffloadMixin, DPOTrainer): ...


class ShardedGRPOTrainer(ShardedOffloadMixin, GRPOTrainer): ...


TRAINERS = {"sft": (SFTTrainer, ShardedSFTTrainer, SFTConfig), "dpo": (DPOTrainer, ShardedDPOTrainer, DPOConfig)}


def dataset(method, folder):
    """On the disk, where TRL's ranks share what they precompute."""
    answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"]}[method]
    rows = [{"prompt": f"{at} is"} | {key: f" {key[: 2 + at % 5]}" for key in answers} for at in range(16)]
    if dist.get_rank() == 0 and not folder.exists():
        Dataset.from_list(rows).save_to_disk(folder)
    dist.barrier()
    return Dataset.load_from_disk(folder)


def build(method, sharded, folder, model, settings=None, **keywords):
    stock, ours, config = TRAINERS[method]
    arguments = config(str(folder), **SETTINGS | {"bf16": False, "max_grad_norm": 0.01} | (settings or {}))
    rows = dataset(method, folder / "data")
    tiny_llama()  # seeds the adapters that TRL adds
    return (ours if sharded else stock)(model=model, args=arguments, train_dataset=rows, eval_dataset=rows, **keywords)


def train_and_resume(folder, method, setup, adapters, settings):
    def trainer(sharded):
        keywords = {"peft_config": LoraConfig(r=2) if adapters else None} | (SETUPS[setup]() if sharded else {})
        return build(method, sharded, folder / str(sharded), str(folder / "start"), settings, **keywords)

    expected = outcome(stock := trainer(sharded=False))
    assert_close(uninterrupted := outcome(ours := trainer(sharded=True)), expected)
    assert is_sharded(ours.model)
    if getattr(stock, "ref_model", None):
        assert is_sharded(ours.ref_model) and not any(each.requires_grad for each in ours.ref_model.parameters())
        assert_close(weights_of(ours.ref_model), weights_of(stock.ref_model))
    if not settings.get("sync_ref_model"):  # TRL leaves a synchronized reference out of its checkpoints.
        assert_close(outcome(trainer(sharded=True), folder / "True/checkpoint-3"), uninterrupted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "setup", "adapters", "settings"),
    [
        ("sft", "simulated", False, {}),
        ("sft", "shared-memory", True, {}),
        ("dpo", "simulated", False, {}),
        ("dpo", "process-group", True, {}),
        ("dpo", "shared-memory", False, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("dpo", "shared-memory", False, {"precompute_ref_log_probs": True}),
    ],
)
def test_training_and_resuming_match_ddp(tmp_path, method, setup, adapters, settings):
    save_model(tmp_path / "start")
    on_two_ranks(train_and_resume, tmp_path, method, setup, adapters, settings)


def stream_both_models(folder):
    expected = outcome(build("dpo", False, folder / "ddp", str(folder / "start")))
    model = ShardedOffloadModel.from_pretrained(folder / "start")
    reference = ShardedOffloadModel.from_pretrained(folder / "start", prepare=lambda each: each.requires_grad_(False))
    ours = build("dpo", True, folder / "ours", model, ref_model=reference)
    assert ours.sharded_model is model and ours.ref_model is reference
    assert_close(outcome(ours), expected)


def test_dpo_takes_models_that_are_already_wrapped(tmp_path):
    save_model(tmp_path / "start")
    on_two_ranks(stream_both_models, tmp_path)


def continue_from_an_adapter(folder):
    def trainer(sharded, seed):
        torch.manual_seed(seed)
        model = LlamaForCausalLM.from_pretrained(folder / "start")
        return build("dpo", sharded, folder / str(sharded), get_peft_model(model, LoraConfig(init_lora_weights=False)))

    expected = outcome(trainer(sharded=False, seed=1))
    assert_close(uninterrupted := outcome(trainer(sharded=True, seed=1)), expected)
    assert_close(outcome(trainer(sharded=True, seed=2), folder / "True/checkpoint-3"), uninterrupted, rtol=0, atol=0)


def test_dpo_keeps_a_copy_of_the_adapter_as_its_reference(tmp_path):
    save_model(tmp_path / "start")
    on_two_ranks(continue_from_an_adapter, tmp_path)


def train_on_generations(folder):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    def train(trainer_class, **keywords):
        settings = SETTINGS | {"bf16": False, "max_steps": 3, "eval_strategy": "no", "save_strategy": "no"}
        arguments = GRPOConfig(str(folder), **settings, num_generations=2, max_completion_length=6, beta=0.1)
        rows = Dataset.from_list([{"prompt": f"{at} is"} for at in range(16)])
        return outcome(trainer_class(str(folder / "start"), reward, arguments, rows, **keywords))

    assert_close(train(ShardedGRPOTrainer, **SETUPS["simulated"]()), train(GRPOTrainer))


def test_grpo_matches_ddp(tmp_path):
    save_model(tmp_path / "start")
    on_two_ranks(train_on_generations, tmp_path)


def offload_activations_twice(folder):
    with pytest.raises(ValueError, match=r"Placement\(activations='cpu'\)"):
        build("sft", True, folder, str(folder / "start"), {"activation_offloading": True})


def test_trls_activation_offloading_is_refused(tmp_path):
    save_model(tmp_path / "start")
    on_two_ranks(offload_activations_twice, tmp_path)
