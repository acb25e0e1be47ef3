"""The same script under ShardedOffloadTrainer and under a stock Trainer, which uses DDP."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from torch.utils.data import default_collate
from transformers import LlamaForCausalLM, LlamaForSequenceClassification, Trainer, TrainingArguments

import shardoffload
from shardoffload.integrations.transformers import ShardedOffloadTrainer
from tests.integrations.support import (
    ADAM,
    MAX_NORM,
    assert_close,
    is_sharded,
    on_two_ranks,
    tiny_llama,
    token_rows,
    weights_of,
)
from tests.launch.tiny import build_tokenizer
from tests.reference import SETUPS

# Two steps to an epoch, and a checkpoint in the middle of the second.
SETTINGS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 5,
    "learning_rate": ADAM["lr"],
    "adam_epsilon": ADAM["eps"],
    "weight_decay": ADAM["weight_decay"],
    "warmup_steps": 1,
    "max_grad_norm": MAX_NORM,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 3,
    "disable_tqdm": True,
}


def build(trainer_class, folder, model, settings=None, **keywords):
    arguments = TrainingArguments(str(folder), **SETTINGS | (settings or {}))
    data = {"train_dataset": token_rows(), "eval_dataset": token_rows(5, seed=1)}
    return trainer_class(model, arguments, **data | keywords)


def outcome(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    history = trainer.state.log_history
    log = {key: [row[key] for row in history if key in row] for key in ("loss", "grad_norm", "eval_loss")}
    assert len(log["loss"]) == len(log["grad_norm"]) == trainer.args.max_steps
    return {**log, "weights": weights_of(trainer.model)}


def lora(seed=0, **options):
    return get_peft_model(tiny_llama(seed=seed), LoraConfig(r=2, init_lora_weights=False, **options))


MODELS = {"whole": partial(tiny_llama, attention_dropout=0.1), "lora": partial(lora, lora_dropout=0.1)}


def train_and_resume(folder, model, setup, settings):
    def ours():
        return build(ShardedOffloadTrainer, folder / "ours", MODELS[model](), settings, **SETUPS[setup]())

    expected = outcome(build(Trainer, folder / "ddp", MODELS[model](), settings))
    assert_close(uninterrupted := outcome(trainer := ours()), expected)
    assert is_sharded(trainer.model)
    assert (type(trainer.optimizer.optimizer) is shardoffload.AdamW) == ("optim" not in settings)
    assert_close(outcome(ours(), folder / "ours/checkpoint-3"), uninterrupted, rtol=0, atol=0)
    assert_close(outcome(ours(), folder / "ddp/checkpoint-3"), expected)


@pytest.mark.parametrize(
    ("model", "setup", "settings"),
    [
        ("whole", "shared-memory", {}),
        ("whole", "simulated", {"activation_checkpointing": True}),
        ("whole", "process-group", {"optim": "sgd", "max_grad_norm": 0}),
        ("lora", "simulated", {"max_grad_norm": 0.01}),
    ],
)
def test_training_and_resuming_match_ddp(tmp_path, model, setup, settings):
    on_two_ranks(train_and_resume, tmp_path, model, setup, settings)


def load_the_best(folder, model, only_model):
    # With the highest loss counted as the best, the best is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    settings = best | {"eval_steps": 1, "save_steps": 1, "max_steps": 3, "warmup_steps": 0, "save_total_limit": 2}
    settings["save_only_model"] = only_model
    expected = outcome(build(Trainer, folder / "ddp", MODELS[model](), settings, eval_dataset=token_rows()))
    keywords = {"eval_dataset": token_rows(), "processing_class": build_tokenizer(), "data_collator": default_collate}
    trainer = build(ShardedOffloadTrainer, folder / "ours", MODELS[model](), settings, **keywords)
    assert_close(outcome(trainer), expected)
    assert trainer.state.best_global_step == 1

    trainer.save_model(saved := folder / "saved")
    opened = (
        PeftModel.from_pretrained(tiny_llama(), saved) if model == "lora" else LlamaForCausalLM.from_pretrained(saved)
    )
    assert_close(weights_of(opened), weights_of(trainer.model), rtol=0, atol=0)
    torch.distributed.barrier()
    assert {"tokenizer.json", "training_args.bin"} <= {path.name for path in saved.iterdir()}


@pytest.mark.parametrize("only_model", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_the_best_model_is_loaded_and_saved(tmp_path, model, only_model):
    on_two_ranks(load_the_best, tmp_path, model, only_model)


def resume_with_a_new_head(folder):
    def trainer(head_seed):
        model = tiny_llama(LlamaForSequenceClassification, pad_token_id=0)
        torch.manual_seed(head_seed)
        torch.nn.init.normal_(model.score.weight)
        rows = [{"input_ids": row["input_ids"], "labels": at % 2} for at, row in enumerate(token_rows())]
        model = get_peft_model(model, LoraConfig(r=2, task_type="SEQ_CLS"))
        return build(ShardedOffloadTrainer, folder, model, train_dataset=rows, eval_dataset=rows)

    expected = outcome(trainer(head_seed=1))
    assert_close(outcome(trainer(head_seed=2), folder / "checkpoint-3"), expected, rtol=0, atol=0)
    base_bytes = sum(each.nbytes for each in tiny_llama().parameters())
    assert sum(path.stat().st_size for path in folder.glob("checkpoint-3/shards/*.safetensors")) < 1.5 * base_bytes


def test_adapters_resume_though_an_unseeded_script_draws_another_head(tmp_path):
    on_two_ranks(resume_with_a_new_head, tmp_path)


def bring_the_model_another_way(folder):
    settings = {"save_strategy": "no"}
    # A stock Trainer that evaluates first then trains without DDP, so another one does that.
    at_first = build(Trainer, folder, tiny_llama(), settings).evaluate()["eval_loss"]
    stock = build(Trainer, folder, tiny_llama(), settings)
    expected = [at_first, outcome(stock), stock.predict(token_rows(3)).predictions, outcome(stock)]
    if stock.is_world_process_zero():
        tiny_llama().save_pretrained(folder / "start")
    torch.distributed.barrier()

    ours = build(
        ShardedOffloadTrainer, folder, shardoffload.ShardedOffloadModel.from_pretrained(folder / "start"), settings
    )
    found = [ours.evaluate()["eval_loss"], outcome(ours), ours.predict(token_rows(3)).predictions, outcome(ours)]
    assert_close(found, expected)

    from_a_function = partial(build, folder=folder, model=None, settings=settings, model_init=lambda: tiny_llama())
    assert_close(outcome(from_a_function(ShardedOffloadTrainer)), outcome(from_a_function(Trainer)))


def test_from_pretrained_model_init_and_training_twice(tmp_path):
    on_two_ranks(bring_the_model_another_way, tmp_path)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, features, labels):
        return {"loss": (self.linear(features)[:, 0] - labels).square().mean().float()}


def compute_in_bf16(folder):
    rows = [{"features": torch.randn(3), "labels": 1.0, "unused": 0} for _ in range(16)]
    keywords = {"train_dataset": rows, "eval_dataset": rows, "compute_dtype": torch.bfloat16}
    trainer = build(ShardedOffloadTrainer, folder, Regression(), {"bf16_full_eval": True}, **keywords)
    found = outcome(trainer)
    assert trainer.evaluate()["eval_loss"] < found["eval_loss"][0]
    assert found["weights"]["linear.weight"].dtype == torch.float32


def test_a_plain_modules_fp32_inputs_meet_its_bf16_weights(tmp_path):
    on_two_ranks(compute_in_bf16, tmp_path)


def resume_with_new_tokens(folder):
    def trainer(seed):
        model = LlamaForCausalLM.from_pretrained(folder / "start")
        torch.manual_seed(seed)
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
        return build(ShardedOffloadTrainer, folder, get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM")))

    expected = outcome(trainer(seed=1))
    assert_close(outcome(trainer(seed=2), folder / "checkpoint-3"), expected, rtol=0, atol=0)


def test_adapters_resume_though_an_unseeded_script_draws_other_new_embeddings(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "start")
    on_two_ranks(resume_with_new_tokens, tmp_path)


def reuse_the_folder_for_weights_alone(folder):
    outcome(build(ShardedOffloadTrainer, folder, tiny_llama(seed=1), {"max_steps": 3}))
    settings = {"max_steps": 3, "save_only_model": True}
    expected = outcome(build(ShardedOffloadTrainer, folder / "new", tiny_llama(), settings))
    found = outcome(build(ShardedOffloadTrainer, folder, tiny_llama(), settings | {"load_best_model_at_end": True}))
    assert_close(found, expected, rtol=0, atol=0)


def test_an_earlier_runs_shards_are_not_taken_for_the_best_model(tmp_path):
    on_two_ranks(reuse_the_folder_for_weights_alone, tmp_path)


def load_a_stock_optimizer(folder, settings):
    stock = build(Trainer, folder, tiny_llama(), settings | {"max_steps": 3})
    stock.train()
    ours = build(ShardedOffloadTrainer, folder, tiny_llama(), settings)
    ours.create_optimizer_and_scheduler(5)
    torch.distributed.barrier()
    with patch.object(TrainingArguments, "device", torch.device("meta")):  # What is sent there loses its values.
        ours._load_optimizer_and_scheduler(str(folder / "checkpoint-3"))
    for parameter, plain in zip(ours.model.parameters(), stock.model.parameters(), strict=True):
        state = ours.optimizer.state[parameter]
        whole = {key: value if key == "step" else value.whole() for key, value in state.items()}
        assert_close(whole, stock.optimizer.state[plain], rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {"optim": "rmsprop"}])
def test_a_stock_trainers_optimizer_state_goes_straight_into_shards(tmp_path, settings):
    on_two_ranks(load_a_stock_optimizer, tmp_path, settings)


def save_a_prompt(folder):
    def model():
        return get_peft_model(tiny_llama(), PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))

    settings = {"max_steps": 3, "eval_strategy": "no"}
    trainer = build(ShardedOffloadTrainer, folder, model(), settings, **SETUPS["simulated"]())
    expected = outcome(trainer)["weights"]
    trainer.sharded_model.step_summary()
    trainer._save_optimizer_and_scheduler(str(folder / "again"))
    assert trainer.sharded_model.step_summary().bytes["to_device"] == 0
    shardoffload.load_checkpoint(folder / "again/shards", other := shardoffload.ShardedOffloadModel(model()))
    assert_close(weights_of(other), expected, rtol=0, atol=0)


def test_saving_a_prompt_runs_nothing_on_the_device(tmp_path):
    on_two_ranks(save_a_prompt, tmp_path)
