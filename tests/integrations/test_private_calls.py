"""Pins what the adapters take from the frameworks' private parts. An override of a renamed method would do nothing."""

import inspect

import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.strategies import DDPStrategy
from transformers import Trainer

import shardoffload
from shardoffload.integrations import adapting
from shardoffload.integrations.accelerate import ShardedOffloadAccelerator
from shardoffload.integrations.lightning import ShardedOffloadStrategy
from shardoffload.integrations.transformers import ShardedOffloadMixin

NEW_METHODS = {
    "shard",
    "_follow_simulated_device",
    "_handling_shards",
    "_sharded_models",
    "_clip_grad_by_norm",
    "_restore_shards",
}
OVERRIDES = [
    pytest.param(method, adapter.__base__, id=method.__qualname__)
    for adapter in (ShardedOffloadMixin, ShardedOffloadAccelerator, ShardedOffloadStrategy)
    for name, method in vars(adapter).items()
    if inspect.isfunction(method) and name not in NEW_METHODS
]


@pytest.mark.parametrize(("method", "base"), OVERRIDES)
def test_an_override_has_the_parameters_of_what_it_overrides(method, base):
    ours, theirs = (inspect.signature(each).parameters for each in (method, getattr(base, method.__name__)))
    named = [name for name, each in ours.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert named == list(theirs)[: len(named) if len(named) < len(ours) else None]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (Trainer.create_accelerator_and_postprocess, "self.accelerator = Accelerator("),
        (Trainer.__init__, "self._move_model_to_device("),
        (Trainer.__init__, 'getattr(model, "is_distributed_loading_by_transformers"'),
        (Trainer._save_checkpoint, "run_dir = self._get_output_dir(trial=trial)"),
        (Trainer._save_checkpoint, "self._push_from_checkpoint(output_dir)"),
        (Trainer._save_checkpoint, "use_mtime=True"),
        (Accelerator.save_state, 'f"checkpoint_{self.save_iteration}"'),
        (Accelerator.prepare_model, 'getattr(model, "_is_accelerate_prepared"'),
        (Accelerator.prepare_model, "self._models.append(model)"),
        (Accelerator.save_state, "optimizers = self._optimizers"),
        (Accelerator.load_state, "optimizers = self._optimizers"),
        (DDPStrategy.__init__, "self._ddp_kwargs = kwargs"),
        (DDPStrategy.__init__, "self._start_method = start_method"),
        (DDPStrategy.setup, "self._layer_sync.apply("),
        (DDPStrategy.setup_distributed, "self._timeout"),
        (torch.nn.parallel.DistributedDataParallel.__init__, 'hasattr(module, "_ddp_params_and_buffers_to_ignore")'),
        (torch.amp.GradScaler.step, "_step_supports_amp_scaling"),
    ],
)
def test_a_private_name_is_still_in_use(function, text):
    assert text in inspect.getsource(function)


@pytest.mark.filterwarnings("error")
@given(steps_before=st.integers(0, 2), scheduled=st.booleans(), fused=st.booleans(), amsgrad=st.booleans())
def test_a_stock_adamw_carries_on_as_ours(steps_before, scheduled, fused, amsgrad):
    def train(speed_up):
        weight, steps_seen = torch.nn.Parameter(torch.linspace(-1, 1, 5)), []
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=fused, amsgrad=amsgrad)
        optimizer.register_step_post_hook(lambda *_: steps_seen.append(None))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if scheduled else None
        for step in range(4):
            if speed_up and step == steps_before:
                adapting.speed_up_optimizer(optimizer)
            weight.grad = weight.detach().cos() / (1 + step)
            optimizer.step()
            if schedule:
                schedule.step()
        assert (type(optimizer) is shardoffload.AdamW) == speed_up
        return weight, len(steps_seen)

    torch.testing.assert_close(train(speed_up=True), train(speed_up=False))
