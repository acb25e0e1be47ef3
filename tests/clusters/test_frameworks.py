"""The adapters refuse a launch that their framework would misread, and a framework that has changed under them."""

import inspect
import re
import runpy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch import Trainer as LightningTrainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from transformers import PreTrainedModel, Trainer, TrainingArguments

from shardoffload import ShardedOffloadModel
from shardoffload.integrations import accelerate, adapting, lightning, overrides, pretrained, transformers
from tests.clusters.jobs import open_mpi, parse, srun


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def make_accelerator(folder):
    return accelerate.ShardedOffloadAccelerator(cpu=True)


def make_trainer(folder):
    return transformers.ShardedOffloadTrainer(torch.nn.Linear(2, 2), TrainingArguments(folder, use_cpu=True))


def make_lightning_trainer(folder, **keywords):
    strategy = lightning.ShardedOffloadStrategy(cluster_environment=LightningEnvironment())
    return LightningTrainer(strategy=strategy, accelerator="cpu", devices=2, default_root_dir=folder, **keywords)


@pytest.mark.parametrize(
    ("make", "variables", "message"),
    [
        (make_accelerator, srun(2, 1), "srun started 2 processes .* Accelerate counts 1"),
        (make_trainer, srun(2, 1), "srun started 2 processes .* Accelerate counts 1"),
        (make_lightning_trainer, open_mpi(2, 1), "mpirun started 2 processes .* Lightning counts 1"),
    ],
)
def test_tasks_that_a_framework_does_not_see_are_refused_unless_independent(
    environment, tmp_path, make, variables, message
):
    environment.update(parse(variables))
    with pytest.raises(ValueError, match=message):
        make(tmp_path)
    environment["SHARDOFFLOAD_INDEPENDENT"] = "1"
    make(tmp_path)


def test_lightning_may_start_its_ranks_from_one_task_on_each_host(environment, tmp_path):
    environment.update(parse(f"{srun(2, 1)} NODE_RANK=1"))
    assert make_lightning_trainer(tmp_path, num_nodes=2).world_size == 4


def test_a_model_that_was_wrapped_before_the_ranks_started_is_refused(environment):
    model = ShardedOffloadModel(torch.nn.Linear(2, 2), device="cpu")
    with (
        patch.multiple(dist, is_initialized=lambda: True, get_world_size=lambda: 2),
        pytest.raises(ValueError, match="wrapped before the framework started its other ranks"),
    ):
        adapting.shard_once(model, model.device, {}, None)


@pytest.mark.parametrize(
    ("adapter", "owner", "name"),
    [
        (transformers, Trainer, "_save_optimizer_and_scheduler"),
        (pretrained, PreTrainedModel, "_load_pretrained_model"),
        (accelerate, Accelerator, "get_state_dict"),
        (lightning, DDPStrategy, "optimizer_state"),
        (lightning, Precision, "clip_grad_by_norm"),
    ],
)
def test_an_adapter_names_the_method_that_its_framework_has_lost(monkeypatch, adapter, owner, name):
    for base in owner.__mro__:
        if name in vars(base):
            monkeypatch.delattr(base, name)
    with pytest.raises(ImportError, match=rf"\d no longer uses {owner.__name__}.{name},"):
        runpy.run_path(adapter.__file__)


@pytest.mark.parametrize(("owner", "name"), [(Trainer, "_load_best_model"), (Accelerator, "_optimizers")])
def test_a_private_name_that_is_no_longer_used_counts_as_lost(owner, name):
    getsource = inspect.getsource
    with (
        patch.object(inspect, "getsource", lambda module: re.sub(rf"\.{name}\b", ".renamed", getsource(module))),
        pytest.raises(ImportError, match=f"no longer uses {owner.__name__}.{name},"),
    ):
        overrides.require_unchanged(owner)


def test_a_trainer_that_makes_its_accelerator_elsewhere_is_refused(environment, tmp_path):
    def create(trainer):
        trainer.accelerator = Accelerator(cpu=True)

    with (
        patch.object(Trainer, "create_accelerator_and_postprocess", create),
        pytest.raises(ImportError, match=r"no longer uses transformers\.trainer\.Accelerator"),
    ):
        make_trainer(tmp_path)


@pytest.mark.parametrize(
    "adapter",
    [transformers.ShardedOffloadMixin, accelerate.ShardedOffloadAccelerator, lightning.ShardedOffloadStrategy],
)
def test_every_override_is_checked(adapter):
    base = adapter.__base__
    overridden = {name for name, each in vars(adapter).items() if inspect.isfunction(each) and hasattr(base, name)}
    assert overridden - set(overrides.RELIED_ON[base.__name__].split()) == {"__init__"}
