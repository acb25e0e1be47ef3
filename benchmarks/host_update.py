"""Times the mixed-precision host update beside DeepSpeedCPUAdam.

The work is the same for all: bf16 gradients in, a clip factor, AdamW on fp32 state, and bf16 weights out.
"""

import argparse
import os
import time
from collections.abc import Callable
from statistics import median

import torch
from tabulate import tabulate
from torch import Tensor, nn

from shardoffload.memory.pages import anonymous_pages
from shardoffload.optim import kernel

CLIP_FACTOR = 0.5
SETTINGS = kernel.Hyperparameters(1e-4, 0.9, 0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)

Update = Callable[[int], None]  # takes the step's number


def host_zeros(numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Every system gets the huge pages that ours would."""
    return torch.frombuffer(anonymous_pages(numel * dtype.itemsize), dtype=dtype)


def ours(master: Tensor, gradient: Tensor, recast: Tensor, update: Callable = kernel.adamw_update) -> Update:
    moments = [host_zeros(len(master)) for _ in range(2)]
    return lambda step: update(master, gradient, moments, recast, CLIP_FACTOR, step, SETTINGS)


def deepspeed(master: Tensor, gradient: Tensor, recast: Tensor, fused: bool) -> Update:
    """Its kernel takes gradients in the masters' dtype. It can fold in the clip factor and the recast."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    parameter = nn.Parameter(master)
    parameter.grad = wide = host_zeros(len(master))
    optimizer = DeepSpeedCPUAdam([parameter], lr=SETTINGS.lr, weight_decay=SETTINGS.weight_decay)
    optimizer.state[parameter].update(step=0, exp_avg=host_zeros(len(master)), exp_avg_sq=host_zeros(len(master)))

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


SYSTEMS: dict[str, Callable[[Tensor, Tensor, Tensor], Update]] = {
    "shardoffload": ours,
    "shardoffload, tiled torch kernel": lambda *tensors: ours(*tensors, update=kernel._tiled),
    "DeepSpeedCPUAdam, clip and recast fused": lambda *tensors: deepspeed(*tensors, fused=True),
    "DeepSpeedCPUAdam, separate passes": lambda *tensors: deepspeed(*tensors, fused=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_update", description=__doc__)
    parser.add_argument("--parameters", type=int, default=2**26, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=15, help="default: %(default)s")
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"

    start, gradient = torch.randn(arguments.parameters), host_zeros(arguments.parameters, torch.bfloat16).normal_()
    masters = {name: host_zeros(len(start)).copy_(start) for name in SYSTEMS}
    recast = host_zeros(len(start), torch.bfloat16)
    updates = {name: build(masters[name], gradient, recast) for name, build in SYSTEMS.items()}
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
