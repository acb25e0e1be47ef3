"""Times the mixed-precision host update beside DeepSpeedCPUAdam.

The work is the same for all: bf16 gradients in, a clip factor, AdamW on fp32 state, and bf16 weights out.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from statistics import median

import torch
from tabulate import tabulate
from torch import Tensor, nn

from shardoffload.memory.pages import anonymous_pages
from shardoffload.memory.tiers import STAGGER
from shardoffload.optim import kernel

CLIP_FACTOR = 0.5
SETTINGS = kernel.Hyperparameters(1e-4, 0.9, 0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)

Update = Callable[[int], None]  # takes the step's number


_starts = cycle(range(0, 6 * STAGGER, STAGGER))


def our_zeros(numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """On staggered huge pages, as shardoffload keeps its state."""
    start = next(_starts)
    return torch.frombuffer(anonymous_pages(start + numel * dtype.itemsize), dtype=dtype, offset=start)


def ours(zeros: Callable, master: Tensor, gradient: Tensor, recast: Tensor, update: Callable) -> Update:
    moments = [zeros(len(master)) for _ in range(2)]
    return lambda step: update(master, gradient, moments, recast, CLIP_FACTOR, step, SETTINGS)


def deepspeed(zeros: Callable, master: Tensor, gradient: Tensor, recast: Tensor, fused: bool) -> Update:
    """Its kernel takes gradients in the masters' dtype. It can fold in the clip factor and the recast."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    parameter = nn.Parameter(master)
    parameter.grad = wide = zeros(len(master))
    optimizer = DeepSpeedCPUAdam([parameter], lr=SETTINGS.lr, weight_decay=SETTINGS.weight_decay)
    optimizer.state[parameter].update(step=0, exp_avg=zeros(len(master)), exp_avg_sq=zeros(len(master)))

    def update(_: int) -> None:
        wide.copy_(gradient)
        if fused:
            into_recast = (len(master), lambda _, start, count: recast[start : start + count], lambda *_: None)
            optimizer.step(grad_scale=CLIP_FACTOR, bf16_copy=into_recast)
        else:
            wide.mul_(CLIP_FACTOR)
            optimizer.step()
            recast.copy_(master)

    return update


# Each system's allocator, and its update.
SYSTEMS: dict[str, tuple[Callable[..., Tensor], Callable[..., Update]]] = {
    "shardoffload": (our_zeros, partial(ours, update=kernel.adamw_update)),
    "shardoffload, tiled torch kernel": (our_zeros, partial(ours, update=kernel._tiled)),
    "DeepSpeedCPUAdam, separate passes": (torch.zeros, partial(deepspeed, fused=False)),
    "DeepSpeedCPUAdam, clip and recast fused": (torch.zeros, partial(deepspeed, fused=True)),
    "the same, on our pages": (our_zeros, partial(deepspeed, fused=True)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_update", description=__doc__)
    parser.add_argument("--parameters", type=int, default=50_000_000, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=9, help="default: %(default)s")
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"

    start, masters, updates = torch.randn(arguments.parameters), {}, {}
    for name, (zeros, build) in SYSTEMS.items():
        masters[name] = zeros(len(start)).copy_(start)
        gradient, recast = (zeros(len(start), dtype=torch.bfloat16).copy_(start) for _ in range(2))
        updates[name] = build(zeros, masters[name], gradient, recast)
    seconds: dict[str, list[float]] = {name: [] for name in SYSTEMS}
    for step in range(1, arguments.steps + 1):
        for name, update in updates.items():  # They take turns, so a slow spell falls on all.
            began = time.perf_counter()
            update(step)
            seconds[name].append(time.perf_counter() - began)
            time.sleep(0.05)  # OpenMP's threads spin for a while, at the next system's cost.
    for master in masters.values():
        torch.testing.assert_close(master, masters["shardoffload"])

    typical = {name: median(each) for name, each in seconds.items()}
    rows = [
        (name, 1e3 * each, len(start) / each / 1e9, each / typical["shardoffload"]) for name, each in typical.items()
    ]
    print(f"{len(start):,} parameters on {torch.get_num_threads()} threads\n")
    print(tabulate(rows, headers=("system", "ms", "G parameters/s", "time against ours"), floatfmt=".2f"))


if __name__ == "__main__":
    main()
