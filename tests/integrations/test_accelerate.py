"""The same script under ShardedOffloadAccelerator and under a stock one, which uses DDP."""

import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, TorchDynamoPlugin
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

import shardoffload
from shardoffload.integrations.accelerate import ShardedOffloadAccelerator
from tests.integrations.support import (
    ADAM,
    MAX_NORM,
    assert_close,
    forget_accelerate,
    is_sharded,
    on_two_ranks,
    tiny_llama,
    token_rows,
    weights_of,
)
from tests.reference import SETUPS, sgd

adamw = partial(torch.optim.AdamW, **ADAM, fused=True)


class Script:
    def __init__(self, accelerator_class, model=None, optimizer=adamw, scaler=None, **keywords):
        forget_accelerate()
        self.accelerator = accelerator = accelerator_class(cpu=True, gradient_accumulation_steps=2, **keywords)
        accelerator.scaler = scaler
        model = model or tiny_llama(attention_dropout=0.1)
        optimizer = optimizer(model.parameters())
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=16)
        loader = DataLoader(token_rows(), batch_size=2)
        self.model, self.optimizer, self.schedule, self.loader = accelerator.prepare(model, optimizer, schedule, loader)

    def epoch(self):
        accelerator, log = self.accelerator, []
        for batch in self.loader:
            with accelerator.accumulate(self.model):
                log.append(loss := self.model(**batch).loss)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    log.append(accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM))
                    assert log[-1] > MAX_NORM
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return {"log": log, "weights": weights_of(accelerator.unwrap_model(self.model))}


def train_and_resume(folder, setup, optimizer):
    stock = Script(Accelerator, optimizer=optimizer)
    assert isinstance(stock.model, torch.nn.parallel.DistributedDataParallel)
    expected = [stock.epoch(), stock.epoch()]

    ours = Script(ShardedOffloadAccelerator, optimizer=optimizer, **SETUPS[setup]())
    assert is_sharded(ours.model)
    assert_close(ours.epoch(), expected[0])
    ours.accelerator.save_state(folder)
    assert_close(uninterrupted := ours.epoch(), expected[1])

    resumed = Script(ShardedOffloadAccelerator, tiny_llama(seed=1, attention_dropout=0.1), optimizer, **SETUPS[setup]())
    resumed.accelerator.load_state(folder)
    assert_close(resumed.epoch(), uninterrupted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setup", "optimizer"), [("shared-memory", adamw), ("simulated", adamw), ("process-group", sgd)], ids=lambda _: None
)
def test_training_and_resuming_match_ddp(tmp_path, setup, optimizer):
    on_two_ranks(train_and_resume, tmp_path, setup, optimizer)


def take_fast_paths():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step.*|.*overridden after.*")
        ours = Script(ShardedOffloadAccelerator)
        slow = {"side_effect": AssertionError("the slow path")}
        with patch("torch.nn.utils.clip_grad_norm_", **slow), patch("torch.optim.adam.adam", **slow):
            ours.epoch()
    assert type(ours.optimizer.optimizer) is shardoffload.AdamW


def test_stock_adamw_and_clipping_take_the_fast_paths():
    on_two_ranks(take_fast_paths)


def clip_a_part():
    results = []
    for script in (Script(Accelerator, tiny_llama()), Script(ShardedOffloadAccelerator, tiny_llama())):
        script.model(**next(iter(script.loader))).loss.backward()
        parameters = list(script.model.parameters())
        results.append([script.accelerator.clip_grad_norm_(each, 0.01) for each in (parameters[:3], parameters)])
    assert_close(*results)


def test_clipping_some_parameters_leaves_the_others():
    on_two_ranks(clip_a_part)


def train_with(**keywords):
    expected = Script(Accelerator, tiny_llama(), **keywords).epoch()
    ours = Script(ShardedOffloadAccelerator, tiny_llama(), compute_dtype=None, **keywords)
    assert_close(ours.epoch(), expected)
    return ours


def autocast():
    ours = train_with(mixed_precision="bf16", optimizer=partial(torch.optim.SGD, lr=1e-4))
    seen = []
    ours.model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    ours.accelerator.unwrap_model(ours.model)(**next(iter(ours.loader)))
    assert seen == [torch.bfloat16]


def test_mixed_precision_is_autocast_as_under_ddp():
    on_two_ranks(autocast)


def implied_dtypes():
    def dtype_for(module, **keywords):
        return Script(ShardedOffloadAccelerator, module, **keywords).model.dtype

    assert dtype_for(tiny_llama()) == torch.float32
    assert dtype_for(tiny_llama(), mixed_precision="bf16") == torch.bfloat16
    assert dtype_for(tiny_llama(), mixed_precision="bf16", compute_dtype=None) == torch.float32
    assert dtype_for(tiny_llama().double(), mixed_precision="bf16") == torch.float64


def test_mixed_precision_implies_the_compute_dtype():
    on_two_ranks(implied_dtypes)


def compiled(folder):
    expected = Script(Accelerator, tiny_llama()).epoch()
    ours = Script(ShardedOffloadAccelerator, tiny_llama(), dynamo_plugin=TorchDynamoPlugin(backend="eager"))
    assert_close(ours.epoch(), expected)
    ours.accelerator.save_state(folder)
    ours.accelerator.load_state(folder)


@pytest.mark.slow
def test_a_dynamo_backend(tmp_path):
    on_two_ranks(compiled, tmp_path)


def scale_the_loss():
    def stock_scaler(*_, **__):
        return torch.amp.GradScaler("cpu", init_scale=2.0**10)

    results = []
    for accelerator_class in (Accelerator, ShardedOffloadAccelerator):
        script = Script(accelerator_class, tiny_llama(), scaler=stock_scaler())
        # Accelerate makes a scaler only beside a GPU, so this stands in for mixed_precision="fp16".
        script.accelerator.native_amp, script.accelerator.state._mixed_precision = True, "fp16"
        results.append(script.epoch())
    assert_close(*results)


def test_a_loss_scaler_with_fused_adamw():
    on_two_ranks(scale_the_loss)


def use_a_wrapped_model():
    expected = Script(Accelerator, tiny_llama()).epoch()
    model = shardoffload.ShardedOffloadModel(tiny_llama())
    ours = Script(ShardedOffloadAccelerator, model, partial(shardoffload.AdamW, **ADAM))
    assert ours.model is model is ours.accelerator.prepare(model) is ours.accelerator.prepare(model.module)
    assert ours.accelerator._models == [model]
    assert_close(ours.epoch(), expected)


def test_a_model_is_wrapped_only_once():
    on_two_ranks(use_a_wrapped_model)


def save_weights(folder):
    ours = Script(ShardedOffloadAccelerator)
    accelerator, expected = ours.accelerator, ours.epoch()["weights"]
    accelerator.save_model(ours.model, folder / "exported")
    state = accelerator.get_state_dict(ours.model)
    unwrapped = accelerator.unwrap_model(ours.model)
    unwrapped.save_pretrained(folder / "saved", state_dict=state, is_main_process=accelerator.is_main_process)
    dist.barrier()
    for name in ("exported", "saved"):
        assert_close(weights_of(LlamaForCausalLM.from_pretrained(folder / name)), expected, rtol=0, atol=0)


def test_both_usual_ways_to_save_weights(tmp_path):
    on_two_ranks(save_weights, tmp_path)


def save_two_models(folder):
    def prepare(seed):
        forget_accelerate()
        naming = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
        accelerator = ShardedOffloadAccelerator(cpu=True, project_config=naming)
        models = [tiny_llama(seed=seed), tiny_llama(seed=seed + 1)]
        loose = torch.nn.Parameter(torch.ones(3))
        optimizers = [sgd(models[1].parameters()), sgd([loose]), sgd(models[0].parameters())]
        accelerator.prepare(*models, torch.nn.MSELoss(), *optimizers)
        return accelerator, models, loose, optimizers

    def step(models, loose, optimizers):
        for model in models:
            model(**next(iter(DataLoader(token_rows())))).loss.backward()
        loose.sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return [*map(weights_of, models), optimizers[1].state[loose]["momentum_buffer"].clone()]

    accelerator, *run = prepare(seed=0)
    step(*run)
    accelerator.save_state()
    accelerator_again, *resumed = prepare(seed=5)
    resumed[1].data.copy_(run[1])
    accelerator_again.load_state()
    assert_close(step(*resumed), step(*run), rtol=0, atol=0)


def test_state_of_several_models_under_automatic_names(tmp_path):
    on_two_ranks(save_two_models, tmp_path)


def generate_unevenly():
    accelerator = ShardedOffloadAccelerator(cpu=True, shared_memory=False)
    model = accelerator.unwrap_model(accelerator.prepare_model(tiny_llama(), evaluation_mode=True))
    assert is_sharded(model) and not any(each.requires_grad for each in model.parameters())
    options = {"inputs": torch.tensor([[5, 6]]), "max_new_tokens": 2 + 3 * dist.get_rank()}
    assert torch.equal(model.generate(**options), tiny_llama().generate(**options))


def test_an_unwrapped_model_generates_different_lengths_on_each_rank():
    on_two_ranks(generate_unevenly)
