"""TRL's trainers with their own defaults (bf16, activation checkpointing, the fused head) and an untied head."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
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
    stock_class, our_class, *_ = METHODS[method]
    device = SETUPS[setup]() if setup == "strict" else {}
    with patch.dict(os.environ, {"ACCELERATE_TORCH_DEVICE": "sim:0"} if setup == "strict" else {}):
        stock, expected = train(stock_class, method, folder, setup)

    # With fp32 weights under autocast, as DDP has them, the arithmetic is the same.
    _, outcome = train(our_class, method, folder, setup, compute_dtype=None, **device)
    torch.testing.assert_close(outcome, expected, rtol=1e-5, atol=1e-6)

    # By default the weights are gathered in bf16, so activations and gradients round to 8 bits in more places.
    ours, outcome = train(our_class, method, folder, setup, **device)
    assert is_sharded(ours.model) and ours.sharded_model.dtype == torch.bfloat16
    assert ours.sharded_model.device == stock.model.device != torch.device("cpu")
    if method == "grpo":  # One token that is sampled differently changes all that follows.
        assert all(norm > 0 for norm in outcome["grad_norm"])
        return
    start = flat(load_file(folder / "start" / "model.safetensors"), expected["weights"])
    change, our_change = (flat(each["weights"], expected["weights"]) - start for each in (expected, outcome))
    assert (our_change - change).norm() < 0.03 * change.norm()
    torch.testing.assert_close(outcome["loss"], expected["loss"], rtol=2**-7, atol=0)


def flat(weights, order):
    return torch.cat([weights[name].flatten() for name in order])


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
