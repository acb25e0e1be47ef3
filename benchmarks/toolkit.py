"""Times the offload contexts and the gradient tools: python -m benchmarks.toolkit"""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from shardoffload import (
    ForwardBackwardOffloadHookContext,
    GradientMixer,
    GradientMonitor,
    GradientOffloadHookContext,
    ModelOffloadHookContext,
)
from shardoffload.memory import Device, Stream
from shardoffload.memory.linux import libc

PARAMETER_STEPS = 30_000
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class CopyingDevice(Device, Stream):
    """Takes a GPU's code path, but copies on the calling thread, so that the copies can be timed and subtracted."""

    accelerator = True
    seconds = 0.0

    def new_stream(self) -> Stream:
        return self

    def copy(self, destination: Tensor, source: Tensor) -> None:
        self.seconds += seconds_of(partial(destination.copy_, source))


def keep_freed_memory() -> None:
    """As a GPU's allocator does. Otherwise page faults are a quarter of a step, and vary by more than we measure."""
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step(model: nn.Module, loss: Callable[[], Tensor], context: AbstractContextManager) -> None:
    with context:
        loss().backward()
    model.zero_grad()


def hooks(options: argparse.Namespace) -> None:
    columns = [hook_costs(count) for count in (100, 1000, 10_000)]
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    print(tabulate(rows, headers=("added µs per parameter", "100", "1,000", "10,000"), floatfmt=".1f"))


def hook_costs(count: int) -> dict[str, float]:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count // 2)))
    contexts = {
        "plain": nullcontext(),
        "GradientOffloadHookContext": GradientOffloadHookContext(model, {}, device=CopyingDevice()),
        "ModelOffloadHookContext, block": ModelOffloadHookContext(model, device=CopyingDevice()),
        "ModelOffloadHookContext, module": ModelOffloadHookContext(model, device=CopyingDevice(), strategy="module"),
        "GradientMonitor": GradientMonitor(model.named_parameters())("loss"),
        "GradientMixer": GradientMixer(model.named_parameters(), {"loss": 1.0})("loss"),
    }
    run = partial(step, model, lambda: model(torch.ones(4)).sum())
    # Every size does the same work in all, and a mean leaves no garbage collection out.
    steps, seconds = PARAMETER_STEPS // count, {}
    for name, context in contexts.items():
        run(context)
        gc.collect()
        seconds[name] = statistics.fmean(seconds_of(partial(run, context)) for _ in range(steps))
    plain = seconds.pop("plain")
    return {name: (each - plain) / count * 1e6 for name, each in seconds.items()}


def contexts(options: argparse.Namespace) -> None:
    keep_freed_memory()
    original, loss = language_model(options)
    device = CopyingDevice()
    cases = {
        "plain": nullcontext,
        "weights, 8 blocks": partial(ForwardBackwardOffloadHookContext, device=device, num_block=8),
        "weights and activations, 8 blocks": partial(ModelOffloadHookContext, device=device, num_block=8),
        "weights and activations, modules": partial(ModelOffloadHookContext, device=device, strategy="module"),
        "device='cpu', modules": partial(ModelOffloadHookContext, device="cpu", strategy="module"),
    }
    models = {name: copy.deepcopy(original) for name in cases}
    offloading = {name: make(models[name]) for name, make in cases.items()}
    samples = {name: [] for name in cases}
    for _ in range(1 + options.repeats):  # The first flattens the weights and fills the pools.
        for name, model in models.items():  # In turns, so that drift in the machine's speed is shared.
            with offloading[name]:
                device.seconds = 0.0
                total = seconds_of(partial(step, model, partial(loss, model), nullcontext()))
            if name == "plain":
                plain = total
            samples[name].append((total, device.seconds, (total - device.seconds) / plain - 1))
    rows = [(name, *map(statistics.median, zip(*each[1:], strict=True))) for name, each in samples.items()]
    headers = ("forward and backward", "seconds", "of which copies", "beyond")
    print(tabulate(rows, headers, floatfmt=("", ".3f", ".3f", "+.1%")))


def stats(options: argparse.Namespace) -> None:
    model, loss = language_model(options)
    with (monitor := GradientMonitor(model.named_parameters()))("loss"):
        loss(model).backward()

    def one_by_one() -> None:
        for gradient in (each.grad for each in model.parameters()):
            size = gradient.abs()
            reductions = (gradient.norm, gradient.max, gradient.min, gradient.mean, gradient.median)
            for reduce in (*reductions, size.mean, size.max, size.median):
                reduce().item()

    theirs, ours = (min(seconds_of(work) for _ in range(2)) for work in (one_by_one, partial(monitor.stats, "loss")))
    print(f"stats: {ours:.2f} s; eight torch reductions: {theirs:.2f} s; {theirs / ours:.1f} times as fast")


def language_model(options: argparse.Namespace) -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), generator=torch.Generator().manual_seed(0))
    return model, lambda called: called(tokens, labels=tokens, use_cache=False).loss


def main() -> None:
    benchmarks = {each.__name__: each for each in (hooks, stats, contexts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    for name in options.only:
        benchmarks[name](options)
        print()


if __name__ == "__main__":
    main()
