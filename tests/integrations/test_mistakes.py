"""A sharded model in stock classes, and settings that cannot work, give errors that say what to do."""

from unittest.mock import PropertyMock, patch

import pytest
import torch
from accelerate import Accelerator, DistributedType
from torch import nn
from transformers import Trainer, TrainingArguments

from shardoffload import ShardedOffloadModel
from shardoffload.integrations import adapting
from shardoffload.integrations.accelerate import ShardedOffloadAccelerator
from shardoffload.integrations.transformers import ShardedOffloadTrainer
from tests.integrations.support import forget_accelerate, on_two_ranks, tiny_llama
from tests.integrations.test_lightning import Module, fit


def use_stock_classes(folder):
    model = ShardedOffloadModel(tiny_llama())
    arguments = TrainingArguments(str(folder), use_cpu=True)
    with pytest.raises(TypeError, match="ShardedOffloadTrainer"):
        Trainer(model, arguments)
    with pytest.raises(TypeError, match="ShardedOffloadAccelerator"):
        Accelerator(cpu=True).prepare(model)
    for module in (model, model.module, nn.Sequential(model)):
        for wrapper in (nn.parallel.DistributedDataParallel, nn.DataParallel):
            with pytest.raises(TypeError, match="Call it directly"):
                wrapper(module)
    module = Module()
    module.net = ShardedOffloadModel(module.net)
    with pytest.raises(TypeError, match="ShardedOffloadStrategy"):
        fit("ddp", folder, module)


def test_stock_classes_name_the_one_to_use(tmp_path):
    on_two_ranks(use_stock_classes, tmp_path)


def use_impossible_settings(folder):
    def trainer(**settings):
        forget_accelerate()
        return ShardedOffloadTrainer(tiny_llama(), TrainingArguments(str(folder), **{"use_cpu": True} | settings))

    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="use_cpu=True"):
            trainer(use_cpu=False)
    with pytest.raises(ValueError, match=r"compute_dtype=torch\.bfloat16"):
        trainer(bf16_full_eval=True).train()
    with patch.object(TrainingArguments, "n_gpu", 2), pytest.raises(ValueError, match="torchrun"):
        trainer()
    fsdp = PropertyMock(return_value=DistributedType.FSDP)
    with patch.object(Accelerator, "distributed_type", fsdp), pytest.raises(ValueError, match="does not combine"):
        ShardedOffloadAccelerator(cpu=True)

    accelerator, spread = ShardedOffloadAccelerator(cpu=True), tiny_llama()
    spread.hf_device_map = {"model": 0, "lm_head": "cpu"}
    with pytest.raises(ValueError, match="device_map=None"):
        accelerator.prepare_model(spread)
    with pytest.raises(RuntimeError, match="even_batches=True"):
        accelerator.join_uneven_inputs([])
    with pytest.raises(ValueError, match="computes on cpu, but its batches go to cuda:1"):
        adapting.shard_once(accelerator.prepare(tiny_llama()), torch.device("cuda:1"), {}, None)


def test_impossible_settings_are_refused(tmp_path):
    on_two_ranks(use_impossible_settings, tmp_path)
