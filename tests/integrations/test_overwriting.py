"""Whenever a job is killed, a framework resumes from one save, and never from parts of two."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from shardoffload import CheckpointError, save_checkpoint
from shardoffload.integrations import lightning
from shardoffload.integrations.accelerate import ShardedOffloadAccelerator
from shardoffload.integrations.lightning import ShardedOffloadStrategy
from shardoffload.integrations.transformers import ShardedOffloadMixin, ShardedOffloadTrainer
from tests.checkpoint.kills import copies_at_each_change, copies_in
from tests.checkpoint.runs import listing, on_first_rank
from tests.checkpoint.test_two_jobs import once_before
from tests.integrations import test_lightning, test_trainer
from tests.integrations.support import assert_close, forget_accelerate, on_two_ranks, tiny_llama, weights_of


class Counting:
    """An Accelerate script in which every part of the state tells which save it is from."""

    def __init__(self, **keywords):
        forget_accelerate()
        self.accelerator = ShardedOffloadAccelerator(cpu=True, **keywords)
        models = [torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)]
        optimizer = torch.optim.SGD(models[0].parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        self.models = self.accelerator.prepare(*models, optimizer, self.schedule)[:2]
        self.accelerator.register_for_checkpointing(self)
        self.accelerator.register_save_state_pre_hook(self.write_note)
        self.accelerator.register_load_state_pre_hook(self.read_note)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def write_note(self, models, weights, folder):
        Path(folder, f"note-{dist.get_rank()}").write_text(str(self.count))

    def read_note(self, models, folder):
        self.note = int(Path(folder, f"note-{dist.get_rank()}").read_text())

    def set(self, count):
        self.count = self.schedule.last_epoch = self.accelerator.step = count
        for model in self.models:
            model.weight.detach().fill_(count)
        torch.manual_seed(count)
        return self.accelerator

    def load(self, folder=None):
        self.set(99).load_state(folder)
        weights = [number for model in self.models for number in model.weight.whole().flatten().tolist()]
        parts = [self.count, self.note, self.schedule.last_epoch, self.accelerator.step, torch.initial_seed()]
        (count,) = {*weights, *parts}
        return count


def overwrite_a_state(root):
    script = Counting()
    script.set(1).save_state(root / "state")
    (root / "state/mine.txt").touch()
    with copies_at_each_change(root / "state", root / "killed"):
        assert script.set(2).save_state(root / "state") == root / "state"
    counts = [script.load(copy) for copy in copies_in(root / "killed")]
    assert counts == sorted(counts) and set(counts) == {1, 2}
    assert len(listing(root / "state/sharded_model_0")) == 3 and (root / "state/mine.txt").exists()


def test_an_accelerate_state_is_replaced_whole(tmp_path):
    on_two_ranks(overwrite_a_state, tmp_path)


def keep_one_state(root):
    naming = ProjectConfiguration(str(root / "run"), automatic_checkpoint_naming=True, total_limit=1)
    script = Counting(project_config=naming)
    script.set(1).save_state()
    with copies_at_each_change(root / "run", root / "killed"):
        script.set(2).save_state()
    assert listing(root / "run/checkpoints") == ["checkpoint_1"]
    counts = []
    for copy in copies_in(root / "killed"):
        naming.project_dir = str(copy)
        counts.append(script.load())
    assert counts == sorted(counts) and set(counts) == {1, 2}
    naming.total_limit = None
    naming.iteration = 1
    with pytest.raises(ValueError, match="checkpoint_1 already exists"):
        script.accelerator.save_state()


def test_an_old_state_goes_only_once_the_new_one_is_whole(tmp_path):
    on_two_ranks(keep_one_state, tmp_path)


def fail_or_race(root):
    script = Counting()
    script.set(1).save_state(root / "state")
    names = listing(root / "state")
    full = patch(
        "accelerate.checkpointing.torch.save", side_effect=OSError("disk full") if dist.get_rank() else torch.save
    )
    with full, pytest.raises(CheckpointError, match=r"disk full \[rank 1"):
        script.set(2).save_state(root / "state")
    assert script.load(root / "state") == 1 and listing(root / "state") == names

    def replace():
        on_first_rank(lambda: ((root / "state").rename(root / "old"), (root / "next").rename(root / "state")))

    script.set(3).save_state(root / "next")
    with once_before(script.schedule, "load_state_dict", replace):
        assert script.load(root / "state") == 3


def test_a_failed_save_and_another_jobs_save_leave_one_state(tmp_path):
    on_two_ranks(fail_or_race, tmp_path)


def use_a_state_written_in_place(folder):
    script = Counting()
    accelerator = script.set(1)
    with accelerator._handling_shards(accelerator.register_save_state_pre_hook, save_checkpoint):
        folder.mkdir(exist_ok=True)
        Accelerator.save_state(accelerator, str(folder))
    on_first_rank(lambda: shutil.copy(folder / "random_states_1.pkl", folder / "random_states_2.pkl"))
    assert script.load(folder) == 1
    script.set(2).save_state(folder)
    assert script.load(folder) == 2
    assert listing(folder / "_replaced/1") == ["random_states_2.pkl"]


def test_a_state_of_an_earlier_release_loads_and_another_ranks_generator_does_not_outlive_it(tmp_path):
    on_two_ranks(use_a_state_written_in_place, tmp_path)


def trainer_in(folder, seed, trainer_class=ShardedOffloadTrainer, **settings):
    settings = {"max_steps": 1, "save_steps": 1, "warmup_steps": 0, "eval_strategy": "no", "seed": seed} | settings
    return test_trainer.build(trainer_class, folder, tiny_llama(seed=seed), settings)


def resumed_from(trainer, checkpoint):
    """What resuming reads, without the training that would follow."""
    trainer._load_from_checkpoint(str(checkpoint))
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    trainer._load_optimizer_and_scheduler(str(checkpoint))
    trainer._load_rng_state(str(checkpoint))
    return trainer.model.lm_head.weight.tolist(), state["log_history"], torch.get_rng_state().tolist()


def overwrite_a_checkpoint(root):
    checkpoint = root / "run/checkpoint-1"
    (root / "run").mkdir(exist_ok=True)
    trainer = trainer_in(root / "run", seed=1)
    with copies_at_each_change(root / "run", root / "first"):
        trainer.train()
    old = resumed_from(trainer, checkpoint)
    last = [get_last_checkpoint(copy) for copy in copies_in(root / "first")]
    assert last[0] is None and all(resumed_from(trainer, Path(each)) == old for each in last if each)

    trainer = trainer_in(root / "run", seed=2)
    with copies_at_each_change(checkpoint, root / "second"):
        trainer.train()
    new = resumed_from(trainer, checkpoint)
    found = [resumed_from(trainer, copy) for copy in copies_in(root / "second")]
    assert found[0] == old != new == found[-1] and all(each in (old, new) for each in found)

    trainer._load_from_checkpoint(str(checkpoint))
    weights_only = trainer_in(root / "run", seed=3, save_only_model=True)
    weights_only.train()
    with pytest.raises(CheckpointError, match="Another job has replaced it"):
        trainer._load_rng_state(str(checkpoint))
    trainer._load_from_checkpoint(str(checkpoint))
    trainer._load_optimizer_and_scheduler(str(checkpoint))
    assert_close(weights_of(trainer.model), weights_of(weights_only.model), rtol=0, atol=0)
    assert "shards" in listing(checkpoint / "_replaced/1")


def test_a_trainers_checkpoint_appears_and_is_replaced_whole(tmp_path):
    on_two_ranks(overwrite_a_checkpoint, tmp_path)


class KeepsItsOwnState(Trainer):
    """As TRL's GRPOTrainer does for its entropy coefficient."""

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, f"own-{dist.get_rank()}").write_text("saved")

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.own = checkpoint and Path(checkpoint, f"own-{dist.get_rank()}").read_text()


def resume_a_subclass(folder):
    class Sharded(ShardedOffloadMixin, KeepsItsOwnState):
        pass

    trainer_in(folder, 1, Sharded).train()
    resumed = trainer_in(folder, 1, Sharded, max_steps=2)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.own == "saved"


def test_a_subclass_of_trainer_resumes_its_own_state(tmp_path):
    on_two_ranks(resume_a_subclass, tmp_path)


def save_with_lightning(root):
    def fit(seed, checkpoint=None, **options):
        last = ModelCheckpoint(root / "run", "best", enable_version_counter=False, **options)
        module = test_lightning.Module(seed)
        return test_lightning.fit(ShardedOffloadStrategy(), root, module, checkpoint, max_epochs=1, callbacks=last)

    (root / "run").mkdir(exist_ok=True)
    with copies_at_each_change(root / "run", root / "killed"):
        first = fit(seed=1, save_last="link")
    for copy in copies_in(root / "killed"):
        assert all((path / "manifest.json").exists() for path in copy.glob("*.ckpt"))

    best = (root / "run/best.ckpt/manifest.json").read_bytes()
    second = fit(seed=2, save_last=True, save_top_k=0)
    assert (root / "run/best.ckpt/manifest.json").read_bytes() == best

    def make_the_folder_first():
        on_first_rank(lambda: shutil.copytree(root / "run/best.ckpt", root / "raced.ckpt"))

    with once_before(lightning, "save_checkpoint", make_the_folder_first):
        second.save_checkpoint(root / "raced.ckpt")
    assert (root / "raced.ckpt/manifest.json").read_bytes() != best and len(listing(root / "raced.ckpt")) == 3

    # Another job saves after Lightning has read its own state, and before the weights are loaded.
    with once_before(ShardedOffloadStrategy, "setup", lambda: second.save_checkpoint(root / "run/best.ckpt")):
        resumed = fit(seed=3, checkpoint=root / "run/best.ckpt", save_top_k=0)
    assert_close(weights_of(resumed.lightning_module), weights_of(first.lightning_module), rtol=0, atol=0)


def test_lightning_sees_only_whole_checkpoints_and_resumes_from_one(tmp_path):
    on_two_ranks(save_with_lightning, tmp_path)


class SavesAnotherWeight(test_lightning.Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.blocks.0.gain"] = torch.tensor(5.0)


def resume_from_a_hooks_weight(folder):
    outcomes = []
    for name, strategy in {"ddp": lambda: "ddp", "ours": ShardedOffloadStrategy}.items():
        test_lightning.fit(strategy(), folder / name, SavesAnotherWeight(), max_epochs=1)
        resumed = test_lightning.fit(strategy(), folder / name, SavesAnotherWeight(), folder / name / "epoch=0.ckpt")
        outcomes.append(test_lightning.outcome(resumed))
    assert_close(*outcomes)


def test_a_weight_that_a_lightning_hook_saves_is_loaded_as_under_ddp(tmp_path):
    on_two_ranks(resume_from_a_hooks_weight, tmp_path)
