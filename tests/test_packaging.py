"""The package installs, and trains, with nothing but its core dependencies."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXTRAS = ["transformers", "peft", "accelerate", "trl", "lightning", "matplotlib"]
TRAIN = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))  # Importing any of them now fails.
import torch
import shardoffload
assert not {{"numba", "torch._dynamo"}} & set(sys.modules), "a slow import"

model = shardoffload.ShardedOffloadModel(torch.nn.Linear(4, 1), device="cpu")
optimizer = shardoffload.AdamW(model.parameters(), lr=0.01)
losses = []
for _ in range(5):
    losses.append((model(torch.ones(4)) - 9).square().sum())
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
assert losses[-1] < losses[0]
shardoffload.save_checkpoint("checkpoint", model, optimizer)
model.export("exported")
print(shardoffload.__file__)
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_core_needs_no_extra(tmp_path):
    run(sys.executable, "-c", TRAIN, cwd=tmp_path)
    assert (tmp_path / "exported" / "model.safetensors").exists()


def wheel(folder):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", ".", "clone", cwd=folder)
    (built,) = folder.glob("*.whl")
    assert "shardoffload/py.typed" in zipfile.ZipFile(built).namelist()
    return built


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_last_commit_installs_and_trains_in_a_new_environment(source, tmp_path):
    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    programs, same_torch = tmp_path / "environment" / "bin", f"torch=={torch.__version__.partition('+')[0]}"
    run(programs / "pip", "install", "--quiet", "--no-compile", same_torch, source(tmp_path), cwd=tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)
    assert "site-packages" in run(programs / "torchrun", "--standalone", "--nproc-per-node=2", "train.py", cwd=tmp_path)
    run(programs / "shardoffload", "inspect", "checkpoint", cwd=tmp_path)
