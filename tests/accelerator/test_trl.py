"""TRL's trainers with their own defaults (bf16, activation checkpointing, the fused head) and an untied head."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests.gpu.test_gpu import torchrun
from tests.integrations.support import as_a_fresh_script, is_sharded, weights_of
from tests.integrations.test_trl import ShardedDPOTrainer, ShardedGRPOTrainer, ShardedSFTTrainer
from tests.launch.tiny import save_model
from tests.ranks import run_on_strict_ranks
from tests.reference import SETUPS


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


# The stock trainer, ours, their configuration, a row's columns, and what the method cannot do without.
METHODS = {
    "sft": (SFTTrainer, ShardedSFTTrainer, SFTConfig, ["completion"], {}),
    "dpo": (DPOTrainer, ShardedDPOTrainer, DPOConfig, ["chosen", "rejected"], {}),
    "grpo": (GRPOTrainer, ShardedGRPOTrainer, GRPOConfig, [], {"reward_funcs": reward}),
}
# A short run whose updates can be seen. With Adam's default epsilon, rounding would decide the sign of some.
SHORT = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "disable_tqdm": True}


def train(trainer_class, method, folder, setup, **keywords):
    _, _, config, columns, needs = METHODS[method]
    rows = [{"prompt": f"{at} is"} | {key: f" {key[: 2 + at % 5]}" for key in columns} for at in range(48)]
    short = SHORT | ({"max_completion_length": 6} if method == "grpo" else {})
    arguments = config(str(folder / trainer_class.__name__), use_cpu=setup == "strict", **short)
    assert arguments.bf16 and arguments.activation_checkpointing
    trainer = trainer_class(
        str(folder / "start"), args=arguments, train_dataset=Dataset.from_list(rows), **needs, **keywords
    )
    trainer.train()
    history = [row for row in trainer.state.log_history if "loss" in row]
    weights = {name: each.cpu() for name, each in weights_of(trainer.model).items()}
    return trainer, {"weights": weights} | {key: [row[key] for row in history] for key in ("loss", "grad_norm")}


def matches_ddp(method, folder, setup):
    device = SETUPS[setup]()["device"]
    with patch.dict(os.environ, {"ACCELERATE_TORCH_DEVICE": "sim:0"} if setup == "strict" else {}):
        stock, expected = train(METHODS[method][0], method, folder, setup)
    ours, outcome = train(
        METHODS[method][1], method, folder, setup, **({"device": device} if setup == "strict" else {})
    )
    assert is_sharded(ours.model)
    assert ours.sharded_model.device == stock.model.device != torch.device("cpu")
    torch.testing.assert_close(outcome, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_default_settings_match_ddp(method, tmp_path):
    save_model(tmp_path / "start", tied=False)
    run_on_strict_ranks(2, as_a_fresh_script, matches_ddp, method, tmp_path, "strict")


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_default_settings_match_ddp_on_every_gpu(method, tmp_path):
    save_model(tmp_path / "start", tied=False)
    torchrun(torch.cuda.device_count(), __name__, method, tmp_path)


if __name__ == "__main__":
    matches_ddp(sys.argv[1], Path(sys.argv[2]), "cuda")
