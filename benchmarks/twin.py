"""A small twin of Llama 3.2 3B on a simulated device, whose virtual seconds are those of the full model.

It installs the device type "sim", so tests must build it in a strict rank.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import shardoffload
from benchmarks.models import Batch, llama
from shardoffload.plan.rates import Rates
from shardoffload.testing import Clock, SimulatedDevice

SEQUENCE_LENGTH = 2048
_BUDGETS = ("device_memory", "host_memory", "activation_memory")

Step = Callable[[list[Batch]], Tensor]  # Takes a step's micro-batches, and returns the last loss.


@dataclass(frozen=True)
class Timing:
    """A steady step, at full size."""

    seconds: float
    peak_bytes: int
    busy_seconds: dict[str, float]  # of compute, each direction of the link, and the cores


class Twin:
    """Owns the device and its clock. All sizes that go in or come out are those of the full model.

    Depth and the number of heads stay. Widths, vocabulary and sequence length are divided by `shrink`, so weights,
    activations and logits keep their proportions.
    """

    def __init__(self, rates: Rates, capacity: int | None = None, *, shrink: int = 32, depth: int = 28) -> None:
        if shrink < 1 or 64 % shrink:
            raise ValueError(f"shrink={shrink} would leave heads of an odd or fractional width. It must divide 64.")
        self.shrink = shrink
        self.depth = depth
        self.clock = Clock(rates, shrink=shrink)
        self.device = SimulatedDevice(capacity and self.shrunk(capacity), strict=True, clock=self.clock)

    def shrunk(self, nbytes: int) -> int:
        return nbytes // self.shrink**2

    def full_size(self, nbytes: int) -> int:
        return nbytes * self.shrink**2

    def plain_model(self) -> nn.Module:
        """In fp32 on the host, with activation checkpointing."""
        torch.manual_seed(0)
        widths = {"width": 3072 // self.shrink, "mlp_width": 8192 // self.shrink}
        model: Any = llama(self._vocabulary, depth=self.depth, heads=24, kv_heads=8, **widths)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def sharded_model(self, **placement: Any) -> shardoffload.ShardedOffloadModel:
        """Computes in bf16. The keywords are those of `Placement`."""
        given = shardoffload.Placement(**placement)  # It parses sizes such as "24GB".
        budgets = {name: getattr(given, name) for name in _BUDGETS}
        shrunk = {name: self.shrunk(size) for name, size in budgets.items() if isinstance(size, int)}
        return shardoffload.ShardedOffloadModel(
            self.plain_model(), device=self.device, compute_dtype=torch.bfloat16, placement=replace(given, **shrunk)
        )

    def batch(self, tokens: int) -> Batch:
        sequences, left_over = divmod(tokens, SEQUENCE_LENGTH)
        if left_over or not sequences:
            raise ValueError(f"{tokens} tokens are not a whole number of sequences of {SEQUENCE_LENGTH}.")
        ids = torch.randint(self._vocabulary, (sequences, SEQUENCE_LENGTH // self.shrink)).to(self.device.torch_device)
        return {"input_ids": ids, "labels": ids}

    def floor_step(self) -> Step:
        """Forward and backward alone, with bf16 weights on the device. Each gradient is dropped when it is done."""
        model = self.plain_model()
        for parameter in model.parameters():  # Buffers, such as rotary tables, keep their precision.
            parameter.data = parameter.data.bfloat16()
        model.to(self.device.torch_device)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
        return partial(_forward_and_backward, model)

    def training_step(self, model: shardoffload.ShardedOffloadModel, stock: bool = False) -> Step:
        """With clipping at 1.0 and AdamW: shardoffload's, or with `stock` torch's own."""
        if stock:
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
            clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()))
        else:
            optimizer = shardoffload.AdamW(model.parameters(), lr=1e-4)
            clip = model.clip_grad_norm_

        def step(micro_batches: list[Batch]) -> Tensor:
            # Stock code does not report its bytes to `device.cores`.
            with self.clock.charging_host_operations() if stock else nullcontext():
                loss = _forward_and_backward(model, micro_batches)
                clip(1.0)
                optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    def time(self, step: Step, tokens: int, micro_batches: int = 1, *, warm_up: int = 2, steps: int = 2) -> Timing:
        """Steps run end to end, as in the GPU benchmarks, so host work that one leaves running is paid by the next."""
        batches = [self.batch(tokens) for _ in range(micro_batches)]

        def run(count: int) -> None:
            for _ in range(count):
                step(batches).item()
                torch.accelerator.synchronize()

        run(warm_up)
        self.device.peak = self.device.allocated
        start = self.clock.now()
        busy_before = self.clock.busy_seconds()
        run(steps)
        busy = {name: (seconds - busy_before[name]) / steps for name, seconds in self.clock.busy_seconds().items()}
        return Timing((self.clock.now() - start) / steps, self.full_size(self.device.peak), busy)

    @property
    def _vocabulary(self) -> int:
        return 128256 // self.shrink


def _forward_and_backward(model: nn.Module, micro_batches: list[Batch]) -> Tensor:
    for batch in micro_batches:
        loss = model(**batch)["loss"]
        (loss / len(micro_batches)).backward()
    return loss.detach()


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None
