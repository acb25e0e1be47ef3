"""Processes that are killed, run out of disk or end early lose no checkpoint."""

import itertools
import multiprocessing
import random
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from shardoffload import AdamW, ShardedOffloadModel, load_checkpoint, save_checkpoint
from tests.checkpoint.runs import NoisyModel, Run, listing
from tests.ranks import Ranks, run_on_ranks

REPOSITORY = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def start_counting():
    model = ShardedOffloadModel(nn.Sequential(*(nn.Linear(256, 255) for _ in range(3))))
    optimizer = AdamW(model.parameters())
    state = [
        each for parameter in model.parameters() for each in (parameter, *optimizer.init_state(parameter).values())
    ]
    return model, optimizer, state


def save_counts_forever(path, first, background, announce):
    """Every number in a checkpoint is its count, so a mix of two saves would show."""
    model, optimizer, state = start_counting()
    for count in itertools.count(first):
        for tensor in state:
            tensor.detach().fill_(count)
        save_checkpoint(path, model, optimizer, count, background=background)
        if dist.get_rank() == 0:
            announce.send(count - background)  # the newest that is known to be complete


def load_count(path):
    model, optimizer, state = start_counting()
    count = load_checkpoint(path, model, optimizer)
    state = [*model.parameters(), *(each for entry in optimizer.state.values() for each in entry.values())]
    assert all(bool((tensor.detach() == count).all()) for tensor in state)
    return count


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_kills_at_random_points_of_a_save_leave_the_old_or_the_new_checkpoint(tmp_path, kills):
    chance, interrupted = random.Random(0), 0
    for kill in range(kills):
        heard, announce = multiprocessing.Pipe(duplex=False)
        with closing(Ranks(2)) as ranks:
            ranks.start(save_counts_forever, tmp_path, 1000 * kill, kill % 2 == 1, announce)
            for _ in range(2):
                assert heard.poll(120)
                complete = heard.recv()
            time.sleep(chance.uniform(0, 0.05))
            chance.choice(ranks.processes).kill()
            time.sleep(chance.choice([0, 0.02]))  # The other rank may outlive it for a while.
        while heard.poll():
            complete = heard.recv()
        interrupted += len(listing(tmp_path)) > 3
        assert complete <= load_count(tmp_path) <= complete + 2
    assert interrupted >= kills // 4 - 1
    Run.start().save(tmp_path)
    assert len(listing(tmp_path)) == 2


def run_job(launcher, name, folder):
    command = [*launcher, "-m", "tests.checkpoint.job", name, str(folder)]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=200)


def uninterrupted(folder):
    Run.start(NoisyModel).train(6).model.export(folder)


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_to_the_same_weights(tmp_path):
    job = run_job([*TORCHRUN, "--max-restarts=1"], "killed_in_mid_step", tmp_path)
    assert job.returncode == 0, job.stderr
    assert {"started-at-0", "started-at-3"} < set(listing(tmp_path))
    run_on_ranks(2, uninterrupted, tmp_path / "uninterrupted")
    resumed, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("resumed", "uninterrupted"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize("launcher", [[sys.executable], pytest.param(TORCHRUN, marks=pytest.mark.slow)])
def test_a_program_that_ends_first_finishes_its_background_save(tmp_path, launcher):
    job = run_job(launcher, "ends_during_a_background_save", tmp_path)
    assert job.returncode == 0, job.stderr
    assert Run.start().load(tmp_path).step == 1


def test_a_background_save_that_fails_at_exit_fails_the_program(tmp_path):
    job = run_job([sys.executable], "ends_during_a_failing_save", tmp_path)
    assert job.returncode == 1
    assert "was not completed" in job.stderr and "File too large" in job.stderr


@pytest.mark.slow
def test_a_full_disk_keeps_the_old_checkpoint(tmp_path):
    on_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', str(tmp_path)]
    if subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("needs a private mount namespace")
    job = run_job([*on_small_disk, *TORCHRUN], "fills_the_disk", tmp_path)
    assert job.returncode == 0, job.stderr
