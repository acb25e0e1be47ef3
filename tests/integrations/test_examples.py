"""The scripts in launch/ train, and leave a model that transformers opens."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.integrations.support import on_two_ranks
from tests.launch.tiny import build_tokenizer, save_model

LAUNCH = Path(__file__).parents[2] / "launch"
EXAMPLES = ["with_trainer", "with_trl", "with_accelerate", "with_lightning"]


@pytest.fixture
def start(tmp_path):
    folder, tokenizer = save_model(tmp_path / "start"), build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return folder


def assert_trained(start, output):
    result = output / "dpo" if (output / "dpo").exists() else output
    before, after = (AutoModelForCausalLM.from_pretrained(each).parameters() for each in (start, result))
    for old, new in zip(before, after, strict=True):
        assert 0 < (old - new).abs().max() < 0.01


def run_main(example, *arguments):
    with patch("accelerate.Accelerator.end_training"):  # It would end the group that later tests use.
        import_module(example).main(*map(str, arguments))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests' ranks are on gloo; the slow test covers GPUs")
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_trains(tmp_path, start, example):
    on_two_ranks(run_main, example, start, tmp_path / "output")
    assert_trained(start, tmp_path / "output")


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs_as_its_docstring_says(tmp_path, start, example):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={torch.cuda.device_count() or 2}"]
    command = [sys.executable, *torchrun * (example != "with_lightning"), LAUNCH / f"{example}.py", start, "output"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert_trained(start, tmp_path / "output")
