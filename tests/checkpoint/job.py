"""Jobs that tests start under torchrun: `-m tests.checkpoint.job NAME FOLDER`."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

from shardoffload import CheckpointError, ShardedOffloadModel, save_checkpoint, wait_for_save
from tests.checkpoint.runs import NoisyModel, Run, listing


def killed_in_mid_step(folder):
    run = Run.start(NoisyModel)
    if (folder / "checkpoint" / "manifest.json").exists():
        run.load(folder / "checkpoint")
    (folder / f"started-at-{run.step}").touch()
    while run.step < 6:
        if (run.step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "1", "0"):
            run.model.blocks[1].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        run.train(1).save(folder / "checkpoint")
    run.model.export(folder / "resumed")


def ends_during_a_background_save(folder):
    Run.start().train(1).save(folder, background=True)


def ends_during_a_failing_save(folder):
    run = Run.start()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    run.save(folder, background=True)


def fills_the_disk(folder):
    """`folder` has room for one checkpoint of this model, and not for two."""
    run = Run.start(lambda: torch.nn.Linear(512, 300)).save(folder)
    expected, files = run.state(), listing(folder)
    for background in (False, True):
        with pytest.raises(CheckpointError, match="No space left"):
            save_checkpoint(folder, ShardedOffloadModel(torch.nn.Linear(512, 300)), background=background)
            wait_for_save()
        assert run.load(folder).state() == expected
        assert listing(folder) == files
    with pytest.raises(CheckpointError, match="No space left"):
        run.model.export(folder / "export")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
