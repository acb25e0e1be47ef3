"""The same script under ShardedOffloadStrategy and under Lightning's DDP."""

from argparse import Namespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import shardoffload
from shardoffload.errors import CheckpointError
from shardoffload.integrations.lightning import ShardedOffloadStrategy
from tests.checkpoint.runs import listing
from tests.integrations.support import ADAM, MAX_NORM, assert_close, is_sharded, on_two_ranks, weights_of
from tests.reference import SETUPS, TinyModel, tokens_for


class Module(LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = TinyModel()
        self.mean_loss = MeanMetric()
        self.register_buffer("batches_seen", torch.zeros(()))
        self.example_input_array = tokens_for(0, 0)
        self.losses = []

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, tokens):
        self.batches_seen += 1
        self.losses.append((loss := self(tokens)).item())
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, tokens):
        self.mean_loss(self(tokens))
        self.log("validation_loss", self.mean_loss)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    def train_dataloader(self):
        return DataLoader([tokens_for(row, 0)[0] for row in range(16)], batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader([tokens_for(row, 1)[0] for row in range(4)])


class HoldsAWrappedModel(Module):
    def configure_model(self):
        if isinstance(self.trainer.strategy, ShardedOffloadStrategy) and not is_sharded(self):
            self.net = shardoffload.ShardedOffloadModel(self.net)


class StepsByHand(Module):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.automatic_optimization = False

    def training_step(self, tokens):
        for _ in range(2):
            self.manual_backward(super().training_step(tokens))
            self.clip_gradients(self.optimizers(), MAX_NORM)
            self.optimizers().step()
            self.optimizers().zero_grad()


def build(strategy, folder, automatic=True, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    clipping = {"accumulate_grad_batches": 2, "gradient_clip_val": MAX_NORM} if automatic else {}
    defaults = {"max_epochs": 2, "callbacks": ModelCheckpoint(folder, "{epoch}", save_top_k=-1)}
    return Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet | clipping | defaults | options)


def fit(strategy, folder, module, checkpoint=None, **options):
    trainer = build(strategy, folder, module.automatic_optimization, **options)
    trainer.fit(module, ckpt_path=checkpoint)
    return trainer


def outcome(trainer):
    module = trainer.lightning_module
    return {
        "last losses": module.losses[-4:],
        "validation": trainer.callback_metrics["validation_loss"],
        "weights": list(weights_of(module).values()),
        "batches": module.batches_seen,
    }


def train_and_resume(folder, module_class, setup):
    def strategy():
        return ShardedOffloadStrategy(**SETUPS[setup]())

    stock, ours = fit("ddp", folder / "ddp", module_class()), fit(strategy(), folder / "ours", module_class())
    assert is_sharded(ours.lightning_module) and type(ours.optimizers[0]) is shardoffload.AdamW
    assert_close(ours.lightning_module.losses, stock.lightning_module.losses)
    assert_close(outcome(ours), outcome(stock))

    resumed = fit(strategy(), folder / "resumed", module_class(seed=1), folder / "ours/epoch=0.ckpt")
    assert_close(outcome(resumed), outcome(ours), rtol=0, atol=0)
    if module_class is not HoldsAWrappedModel:
        migrated = fit(strategy(), folder / "migrated", module_class(seed=1), folder / "ddp/epoch=0.ckpt")
        assert_close(outcome(migrated), outcome(stock))


@pytest.mark.parametrize(
    ("module_class", "setup"),
    [
        (Module, "shared-memory"),
        (Module, "simulated"),
        (HoldsAWrappedModel, "shared-memory"),
        (StepsByHand, "simulated"),
    ],
)
def test_training_and_resuming_match_ddp(tmp_path, module_class, setup):
    on_two_ranks(train_and_resume, tmp_path, module_class, setup)


def validate(folder):
    results = []
    for name, strategy in {"ddp": "ddp", "ours": ShardedOffloadStrategy(**SETUPS["simulated"]())}.items():
        # With the highest loss counted as the best, the best is not the last.
        best = ModelCheckpoint(folder / name, monitor="validation_loss", mode="max", save_last=True)
        trainer, module = build(strategy, folder, callbacks=best, max_epochs=3), Module()
        # Lightning evaluates in inference mode under NCCL, but not under gloo.
        with patch("lightning.pytorch.loops.utilities._distributed_is_initialized", return_value=False):
            before = trainer.validate(module, verbose=False)
            with patch("torch.nn.utils.clip_grad_norm_", wraps=torch.nn.utils.clip_grad_norm_) as stock_clipping:
                trainer.fit(module)
            after = [trainer.validate(module, ckpt_path=path, verbose=False) for path in (None, "best", "last")]
        assert after[0] != after[1]
        assert stock_clipping.called == (name == "ddp")
        results.append([before, after, module(tokens_for(0, 0))])
    assert_close(*results)
    assert len(list((folder / "ours").iterdir())) == 2


def test_validation_before_during_and_after_fitting(tmp_path):
    on_two_ranks(validate, tmp_path)


def use_precision(folder, precision):
    def options():
        if precision == "scaled":  # Lightning makes a scaler only beside a GPU.
            return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**10))}
        return {"precision": precision}

    # One step, because a second would round nearly equal weights to different 16-bit numbers.
    stock = fit("ddp", folder / "ddp", Module(), max_steps=1, **options())
    ours = fit(ShardedOffloadStrategy(compute_dtype=None), folder / "ours", Module(), max_steps=1, **options())
    assert_close(ours.lightning_module.losses, stock.lightning_module.losses)
    assert_close(weights_of(ours.lightning_module), weights_of(stock.lightning_module))
    assert precision != "scaled" or type(ours.precision_plugin.scaler) is shardoffload.GradScaler

    implied = fit(ShardedOffloadStrategy(), folder / "implied", Module(), max_steps=1, **options())
    dtypes = {"bf16-mixed": torch.bfloat16, "64-true": torch.float64, "scaled": torch.float16}
    assert implied.strategy.sharded_model.dtype == dtypes[precision]
    assert_close(implied.lightning_module.losses, stock.lightning_module.losses, rtol=2**-7, check_dtype=False)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true", "scaled"])
def test_precision_matches_ddp(tmp_path, precision):
    on_two_ranks(use_precision, tmp_path, precision)


def save_by_hand(folder):
    module = Module()
    module.hparams["options"] = Namespace(anything=range(3))
    trainer = fit(ShardedOffloadStrategy(), folder, module, max_epochs=1, enable_checkpointing=False, callbacks=[])
    trainer.save_checkpoint(folder / "weights", weights_only=True)
    with pytest.raises(CheckpointError, match="file system that all ranks share"):
        trainer.save_checkpoint("memory://bucket/last.ckpt")

    other = Module(seed=1)
    build(ShardedOffloadStrategy(), folder).validate(other, ckpt_path=folder / "weights", weights_only=False)
    assert_close(weights_of(other), weights_of(module), rtol=0, atol=0)

    shardoffload.save_checkpoint(folder / "plain", trainer.strategy.sharded_model)
    with pytest.raises(CheckpointError, match="not saved by Lightning"):
        trainer.validate(module, ckpt_path=folder / "plain")
    dist.barrier()


def test_a_checkpoint_of_weights_and_arbitrary_hyperparameters(tmp_path):
    on_two_ranks(save_by_hand, tmp_path)


def take_over_from_ddp(folder):
    def fit_until(epochs, strategy, checkpoint=None):
        last = ModelCheckpoint(folder, save_top_k=0, save_last=True)
        return fit(strategy, folder, Module(), checkpoint, max_epochs=epochs, callbacks=last)

    fit_until(1, "ddp")
    from_ddp = (folder / "last.ckpt").read_bytes()
    (folder / "last-replaced.ckpt").write_text("an earlier one")
    dist.barrier()
    with (
        patch("shardoffload.checkpoint.save.write_safetensors", side_effect=OSError("disk full")),
        pytest.raises(CheckpointError, match="disk full"),
    ):
        fit_until(2, ShardedOffloadStrategy(), folder / "last.ckpt")
    assert (folder / "last.ckpt").read_bytes() == from_ddp

    fit_until(2, ShardedOffloadStrategy(), folder / "last.ckpt")
    assert listing(folder) == ["last-replaced-replaced.ckpt", "last-replaced.ckpt", "last.ckpt"]
    assert (folder / "last-replaced-replaced.ckpt").read_bytes() == from_ddp
    resumed = fit_until(3, ShardedOffloadStrategy(), "last")
    assert len(resumed.lightning_module.losses) == 4 and resumed.global_step == 6


def test_a_save_replaces_a_file_from_ddp_and_never_loses_it(tmp_path):
    on_two_ranks(take_over_from_ddp, tmp_path)


def leave_a_parameter_outside(folder):
    module = HoldsAWrappedModel()
    module.stray = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"'stray\.weight' is outside"):
        fit(ShardedOffloadStrategy(), folder, module)


def test_a_parameter_outside_the_wrapped_model_is_refused(tmp_path):
    on_two_ranks(leave_a_parameter_outside, tmp_path)


@pytest.mark.parametrize("sharded", [False, True])
def test_only_parameters_and_gradients_stay_off_the_device(sharded):
    strategy = ShardedOffloadStrategy(parallel_devices=[torch.device("meta")])
    with strategy.tensor_init_context():
        module = Module()
    if sharded:
        shardoffload.ShardedOffloadModel(module, device="cpu")(tokens_for(0, 0)).backward()
    strategy.connect(module)
    strategy.model_to_device()
    assert all(parameter.is_cpu for parameter in module.parameters())
    assert module.batches_seen.is_meta and module.mean_loss.mean_value.is_meta and module.device.type == "meta"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"find_unused_parameters": True}, "takes no find_unused_parameters"),
        ({"placment": None}, "takes no placment"),
        ({"ddp_comm_hook": print}, "takes no ddp_comm_hook"),
        ({"start_method": "spawn"}, "Leave start_method out"),
    ],
)
def test_options_that_would_do_nothing_are_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShardedOffloadStrategy(**keywords)
