"""Say from a transformers config whether a job fits, what it holds and moves, and how fast it should be."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import Any, get_args

import torch
from humanfriendly import format_size
from tabulate import tabulate
from torch import nn

from shardoffload.cli import speed
from shardoffload.errors import MemoryBudgetError
from shardoffload.plan import (
    Kind,
    Layout,
    Machine,
    MemoryPlan,
    Placement,
    Tier,
    Workload,
    automatic_groups,
    lay_out,
    plan_memory,
    predict,
)
from shardoffload.plan.costs import total
from shardoffload.plan.placement import size_text

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_UNLIMITED = 2**60
_GPU_OVERHEAD = 2**30  # the CUDA context, NCCL and library workspaces
_FRAGMENTATION = 1.1
_ROUTES = {
    "to_device": "host to GPU",
    "to_host": "GPU to host",
    "sent": "to its shard group",
    "between_replicas": "to other replicas",
    "disk_read": "from disk",
    "disk_written": "to disk",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a model on the Hub, a folder, or a config.json")
    add("--ranks", type=_count, default=1, help="in all (default: 1)")
    add("--ranks-per-host", type=_count, help="default: all of them, up to 8")
    add("--shard-size", type=_count, help="shard within groups of this many ranks (default: all)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="where compute runs (default: cuda)")
    add("--no-gpu-link", dest="peer_access", action="store_false", help="the GPUs cannot reach each other directly")
    add("--dtype", choices=_DTYPES, default="bf16", help="to compute in (default: bf16)")
    add("--device-memory", metavar="SIZE", help="per GPU, such as 24GB; state moves there as far as it fits")
    add("--host-memory", metavar="SIZE", help="per host (default: unlimited)")
    add("--disk-path", metavar="FOLDER", help="lets state beyond --host-memory spill")
    for kind in ("params", "grads", "optimizer"):
        add(f"--{kind}", choices=get_args(Tier), default="cpu", help="their tier (default: cpu)")
    add("--update", choices=["auto", "cpu", "device"], default="auto", help="what steps state (default: both)")
    add("--batch-size", type=_count, default=1, help="sequences per rank and micro-batch (default: 1)")
    add("--sequence-length", type=_count, default=2048, help="default: 2048")
    add("--accumulation", type=_count, default=1, help="micro-batches per step (default: 1)")
    add("--lora-rank", type=_count, help="freeze the model, and adapt every linear layer but the head")
    add("--activation-checkpointing", action="store_true", help="recompute each block in backward")
    speed.add_arguments(parser)


def run(arguments: Namespace) -> None:
    try:
        _report(arguments)
    except MemoryBudgetError as error:
        raise SystemExit(f"It does not fit. {error}") from None
    except ValueError as error:
        raise SystemExit(f"shardoffload plan: {error}") from None


def _report(arguments: Namespace) -> None:
    ranks, on_gpu = arguments.ranks, arguments.device == "cuda"
    per_host, shard_size = arguments.ranks_per_host or min(ranks, 8), arguments.shard_size or ranks
    if ranks % per_host or ranks % shard_size:
        raise ValueError(f"--ranks {ranks} must be a multiple of --ranks-per-host and --shard-size.")
    typed: dict[str, Any] = {each.name: getattr(arguments, each.name, each.default) for each in fields(Placement)}
    if Placement(**typed).device_memory == "auto":
        raise ValueError("'auto' needs the GPU itself to measure. Give its size, such as --device-memory 24GB.")
    rates = speed.rates_of(arguments, per_host)
    model: Any = empty_model(arguments.model, arguments.lora_rank)
    layout = lay_out(model, automatic_groups(model, None), _DTYPES[arguments.dtype], shard_size)
    config = model.config.get_text_config()
    activations = _activation_memory(config, layout, arguments)
    typed["activation_memory"] = size_text(activations)
    placement = Placement(**typed)
    counts = [sum(p.numel() for p in model.parameters() if p.requires_grad or every) for every in (True, False)]
    print(f"{counts[0]:,} parameters, {counts[1]:,} trainable. Activations: about {_size(activations)} per rank.\n")

    host_memory: Any = placement.host_memory or _UNLIMITED
    machine = Machine(
        accelerator=on_gpu,
        host_memory=host_memory // per_host,
        shared_memory=shard_size > 1 and per_host % shard_size == 0,
        replicated=ranks > shard_size,
        peer_access=arguments.peer_access,
        ranks_per_host=per_host,
        rates=rates,
        accumulates=arguments.accumulation > 1,
    )
    workload = Workload(
        tokens=arguments.batch_size * arguments.sequence_length,
        micro_batches=arguments.accumulation,
        recomputes=arguments.activation_checkpointing,
        flops_per_token=speed.flops_per_token(config, layout, arguments.sequence_length),
    )
    plan = plan_memory(layout, placement, machine, workload, may_start_accumulating=False)
    prediction = predict(layout, plan.tiers, plan.machine, workload, replicas=ranks // shard_size)
    traffic = prediction.traffic
    print(_memory_table(plan, placement), end="\n\n")
    rows = [(name, _size(traffic[route])) for route, name in _ROUTES.items() if traffic[route]] or [("none", "")]
    print(tabulate(rows, headers=("traffic per rank and step", ""), colalign=("left", "right")), end="\n\n")
    if on_gpu:
        print(speed.describe(prediction, arguments), end="\n\n")
    print("State is exact for shardoffload.AdamW, and buffers are a peak. Activations (~) and times are estimates.")
    budgeted = placement.host_memory and (placement.device_memory or not on_gpu)
    print("It fits" if budgeted else "It needs the totals above", f"with {_as_code(typed)}.")


def empty_model(name: str, lora_rank: int | None) -> nn.Module:
    """The model that `from_pretrained` would wrap, on the meta device."""
    import transformers  # It is optional, and so is peft.

    config = transformers.AutoConfig.from_pretrained(name)
    (class_name, *_) = config.architectures or [""]
    build = getattr(transformers, class_name, transformers.AutoModelForCausalLM.from_config)
    with torch.device("meta"):
        model = build(config).to(config.dtype or torch.float32)
        if lora_rank:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    return model


def saved_bytes(config: Any, tokens: int, itemsize: int, checkpointing: bool) -> int:
    """What a Llama-like decoder with fused attention keeps for backward, not counting its logits."""
    width, depth = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * width
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    block = itemsize * (8 * width + 4 * inner) + 8 * width  # Each of two norms keeps its input in fp32.
    return tokens * (depth * itemsize * width + block if checkpointing else depth * block)


def _activation_memory(config: Any, layout: Layout, arguments: Namespace) -> int:
    if missing := [key for key in ("hidden_size", "num_hidden_layers", "vocab_size") if not hasattr(config, key)]:
        raise ValueError(f"Only language models' activations can be estimated, and this config has no {missing[0]}.")
    tokens, itemsize = arguments.batch_size * arguments.sequence_length, _DTYPES[arguments.dtype].itemsize
    saved = saved_bytes(config, tokens, itemsize, arguments.activation_checkpointing)
    logits = tokens * config.vocab_size * (itemsize + 12)  # In fp32: a copy, its log-softmax, and a gradient.
    if arguments.device == "cuda":
        return math.ceil((saved + logits) * _FRAGMENTATION) + _GPU_OVERHEAD
    # On a CPU the plan leaves out autograd's whole gradients: a unit's, and a tied weight's until its last use.
    whole = [(each.tied, each.size * itemsize * each.trainable) for each in layout.buckets]
    gradients = max(size for _, size in whole) + sum(size for tied, size in whole if tied)
    return math.ceil((saved + logits + gradients) * _FRAGMENTATION)


def _memory_table(plan: MemoryPlan, placement: Placement) -> str:
    per_host, on_gpu = plan.machine.ranks_per_host, plan.machine.accelerator
    columns: dict[Tier, tuple[str, int, Any]] = {
        "device": ("each GPU", 1, placement.device_memory),
        "cpu": ("each host", per_host, placement.host_memory),
        "disk": ("its disk", per_host, None),
    }
    table = {"memory": [*get_args(Kind), "activations", "total", "budget"]}
    for tier, (title, ranks, budget) in columns.items():
        activations: Any = placement.activation_memory if tier == ("device" if on_gpu else "cpu") else 0
        if everything := ranks * (total(plan.planned, tier) + activations):
            about = "~" * bool(activations)
            exact = [_size(ranks * plan.planned[tier, kind]) for kind in get_args(Kind)]
            table[title] = [*exact, about + _size(ranks * activations), about + _size(everything), _size(budget)]
    return tabulate(table, headers="keys", colalign=("left", *["right"] * (len(table) - 1)))


def _as_code(typed: dict[str, Any]) -> str:
    defaults = vars(Placement())
    return f"Placement({', '.join(f'{key}={value!r}' for key, value in typed.items() if value != defaults[key])})"


def _size(nbytes: int | None) -> str:
    return format_size(nbytes, binary=True) if nbytes else ""


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
