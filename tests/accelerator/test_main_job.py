"""SmolLM2-135M-Instruct with activation checkpointing, in less device memory than its training state needs.

The strict device has exactly the budget as its capacity, activations included, so passing the plan is an error.
"""

import pydoc_data.topics

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

from shardoffload import Placement
from shardoffload.testing import SimulatedDevice
from tests.accelerator.support import planned_on_device
from tests.integrations.support import as_a_fresh_script
from tests.integrations.test_trl import ShardedSFTTrainer
from tests.launch import running
from tests.launch.tiny import chat, save_model, write_rows
from tests.ranks import run_on_strict_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def launch(ranks, options):
    outcomes = run_on_strict_ranks(
        ranks, running.main, f"--device simulated --activation-checkpointing {options}".split()
    )
    assert [outcome.status for outcome in outcomes] == [0] * ranks, outcomes
    return outcomes[0]


def test_the_launcher_gives_the_cpus_losses_on_the_simulated_device(tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", [chat(f"{at} is", "odd" if at % 2 else "even") for at in range(12)])
    options = f"--model {save_model(tmp_path / 'model', tied=False)} --data {data} --steps 4"
    losses = launch(2, f"{running.QUICK} {options} --device-memory 1MB --activation-memory 900kB").losses()
    assert len(losses) == 4
    assert losses == running.run(2, f"{options} --device cpu").losses()


@pytest.mark.slow
def test_the_launcher():
    memory = "--device-memory 600MiB --activation-memory 150MiB"
    outcome = launch(2, f"--model {MODEL} --sequence-length 128 --hold-out 4 --steps 12 --learning-rate 1e-4 {memory}")
    first, last = outcome.losses("evaluation loss").values()
    print(outcome.out, outcome.err[-200:])
    assert last < first - 0.1


def sft_with_an_untied_head(folder):
    module = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    module.config.tie_word_embeddings = False
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.detach().clone())
    rows = Dataset.from_list([{"text": text} for text in list(pydoc_data.topics.topics.values())[:4]])
    short = {"max_length": 32, "per_device_train_batch_size": 1, "num_train_epochs": 2, "logging_strategy": "epoch"}
    device = SimulatedDevice(600 * 2**20, strict=True)
    trainer = ShardedSFTTrainer(
        module,
        SFTConfig(str(folder), use_cpu=True, learning_rate=1e-4, save_strategy="no", **short),
        train_dataset=rows,
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        device=device,
        placement=Placement(device_memory=device.capacity, activation_memory="200MiB"),
    )
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return losses, device.peak, planned_on_device(trainer.sharded_model)


@pytest.mark.slow
def test_trls_sft(tmp_path):
    ((first, last), peak, planned), _ = run_on_strict_ranks(2, as_a_fresh_script, sft_with_an_untied_head, tmp_path)
    print(f"loss {first:.2f} to {last:.2f}, peak {peak >> 20} MiB, of which {planned >> 20} planned for the library")
    assert last < first - 0.1
