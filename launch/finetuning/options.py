"""The command line."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from shardoffload import Placement
from shardoffload.testing import SimulatedDevice

DEVICES = ["cuda", "cpu", "simulated"]
DTYPES = {
    **dict.fromkeys(["fp32", "float32"], torch.float32),
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16"], torch.float16),
}
LEARNING_RATE, LORA_LEARNING_RATE = 2e-5, 2e-4


def _number(kind: type, wanted: str, accepts: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


_count = _number(int, "a whole number from 1", lambda value: value >= 1)
_whole = _number(int, "a whole number from 0", lambda value: value >= 0)
_positive = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
_amount = _number(float, "a number from 0", lambda value: 0 <= value < math.inf)
_share = _number(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)


def parse_options(arguments: list[str] | None = None) -> Namespace:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.eval_data and options.hold_out:
        parser.error("--eval-data and --hold-out both choose the evaluation data. Pass one of them.")
    if options.lora_rank is None and (options.lora_alpha or options.lora_dropout or options.lora_modules):
        parser.error("--lora-alpha, --lora-dropout and --lora-modules need --lora-rank.")
    if options.learning_rate is None:
        options.learning_rate = LORA_LEARNING_RATE if options.lora_rank else LEARNING_RATE
    if options.lora_rank and options.lora_alpha is None:
        options.lora_alpha = 2.0 * options.lora_rank
    options.dtype = DTYPES[options.dtype or _fastest_safe_dtype(options.device)]
    options.timeout = timedelta(seconds=options.timeout)
    try:
        names = vars(options).keys() & {field.name for field in fields(Placement)}
        options.placement = Placement(**{name: getattr(options, name) for name in names})
    except ValueError as error:
        parser.error(str(error))
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none. Leave it out, or try --device simulated.")
    if options.device == "simulated":
        budget = options.placement.device_memory
        options.device = SimulatedDevice(None if budget == "auto" else budget, strict=True)
    return options


def _fastest_safe_dtype(device: str | None) -> str:
    if device not in (None, "cuda") or not torch.cuda.is_available():
        return "fp32"
    major, _ = torch.cuda.get_device_capability()
    return "bf16" if major >= 8 else "fp32"  # Older GPUs only emulate bf16.


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="finetune.py",
        usage="torchrun --nproc-per-node N launch/finetune.py --model NAME [options]",
        description="Fine-tunes a causal language model. The same command resumes an interrupted run.",
        allow_abbrev=False,
    )
    for title, add_options in {
        "model": _model_options,
        "data": _data_options,
        "training": _training_options,
        "output": _output_options,
        "placement": _placement_options,
    }.items():
        add_options(_adder(parser, title))
    return parser


Add = Callable[..., None]


def _adder(parser: ArgumentParser, title: str) -> Add:
    group = parser.add_argument_group(title)

    def add(flag: str, meaning: str, **keywords: Any) -> None:
        if keywords.get("default"):
            meaning += " (default: %(default)s)"
        if keywords.get("type") in (_count, _whole, _positive, _amount, _share):
            keywords["metavar"] = "N"
        group.add_argument(flag, help=meaning, **keywords)

    return add


def _model_options(add: Add) -> None:
    add("--model", "a name on the Hugging Face Hub, or a folder", required=True, metavar="NAME")
    add("--dtype", "of forward and backward (default: bf16 on a GPU that has it, else fp32)", choices=DTYPES)
    add("--device", "where forward and backward run (default: a GPU if there is one)", choices=DEVICES)
    add("--activation-checkpointing", "recompute each block in backward, to save memory", action="store_true")
    add("--lora-rank", "train LoRA adapters of this rank, and freeze the model", type=_count)
    add("--lora-alpha", "scale of the adapters (default: twice the rank)", type=_positive)
    add("--lora-dropout", "dropout before the adapters (default: 0)", type=_share, default=0.0)
    add("--lora-modules", "layers to adapt (default: all linear ones but the head)", nargs="+", metavar="NAME")


def _data_options(add: Add) -> None:
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add("--data", "text or JSON Lines files (default: Python's own documentation)", **files)
    add("--eval-data", "files to measure the evaluation loss on", **files)
    add("--hold-out", "or, this many examples taken out of the training data", type=_whole, default=0)
    add("--sequence-length", "tokens per example", type=_count, default=512)


def _training_options(add: Add) -> None:
    add("--steps", "optimizer steps in the whole run", type=_count, default=100)
    add("--batch-size", "examples per rank in one forward pass", type=_count, default=1)
    add("--accumulation", "forward passes per step", type=_count, default=1)
    add("--learning-rate", f"peak (default: {LEARNING_RATE}; LoRA: {LORA_LEARNING_RATE})", type=_positive)
    add("--schedule", "of the learning rate after warm-up", choices=["cosine", "constant"], default="cosine")
    add("--warmup-steps", "steps over which the learning rate rises", type=_whole, default=10)
    add("--weight-decay", "on matrices only (default: 0)", type=_amount, default=0.0)
    add("--max-grad-norm", "clip to this norm; 0 turns clipping off", type=_amount, default=1.0)
    add("--max-skipped-steps", "stop at this many non-finite steps in a row", type=_count, default=5)
    add("--seed", "of the data's order, dropout and new weights (default: 0)", type=_whole, default=0)


def _output_options(add: Add) -> None:
    add("--output", "for checkpoints and the model (default: nothing is saved)", type=Path, metavar="FOLDER")
    add("--save-every", "steps between checkpoints", type=_count, default=100)
    add("--keep", "checkpoints to keep", type=_count, default=2)
    add("--eval-every", "steps between evaluations", type=_count, default=100)
    add("--log-every", "steps between printed lines", type=_count, default=10)


def _placement_options(add: Add) -> None:
    tier: dict[str, Any] = {"choices": ["device", "cpu", "disk"], "default": "cpu"}
    add("--params-on", "where the weights' shards live", dest="params", **tier)
    add("--grads-on", "where the gradients' shards live", dest="grads", **tier)
    add("--optimizer-on", "where the optimizer's state lives", dest="optimizer", **tier)
    add(
        "--activations-on",
        "where activations wait for backward",
        dest="activations",
        choices=["device", "cpu"],
        default="device",
    )
    add("--update-on", "which processor runs AdamW", dest="update", choices=["auto", "cpu", "device"], default="auto")
    add("--device-memory", "per GPU, such as 20GiB, or auto; state moves there as far as it fits", metavar="SIZE")
    add("--activation-memory", "the part of --device-memory that is kept for activations", metavar="SIZE")
    add("--host-memory", "per host; state beyond it spills to --disk-path", metavar="SIZE")
    add("--disk-path", "a folder on a fast local disk", type=Path, metavar="FOLDER")
    add("--shard-size", "shard within groups of this many ranks, replicate across them", type=_count)
    add("--no-shared-memory", "use the process group alone", dest="shared_memory", action="store_false")
    add("--timeout", "seconds to wait for a rank that is stuck", type=_positive, default=600)
