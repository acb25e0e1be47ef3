"""What is measured: the headline case, and variations that each change one thing."""

from dataclasses import dataclass, replace
from typing import Literal

Device = Literal["cpu", "cuda", "simulated"]


@dataclass(frozen=True)
class Case:
    """A model and a loop. The defaults are the headline case."""

    model: str = "smollm2-135m"
    ranks: int = 2
    batch_size: int = 1  # per rank and micro-batch
    sequence_length: int = 128  # image models ignore it
    micro_batches: int = 1
    task: Literal["train", "evaluate", "generate"] = "train"
    dtype: Literal["float32", "bfloat16"] = "float32"
    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    learning_rate: float = 1e-4
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    lora: bool = False
    activation_checkpointing: bool = False
    extra_systems: tuple[str, ...] = ()  # run beside the usual ones
    only_systems: tuple[str, ...] = ()  # run instead of them
    # For `shardoffload-same-memory`: Reflow's peak on the GPU, and the part of it that activations need.
    device_memory: str | None = None
    activation_memory: str | None = None


CPU_CASES = {
    "headline": Case(),
    # Models.
    "gpt2": Case(model="gpt2"),
    "t5": Case(model="t5-small"),
    "vit": Case(model="vit-base"),
    # At the usual rate, batch norm over four images amplifies rounding until no two systems' losses agree.
    "resnet": Case(model="resnet-50", batch_size=4, learning_rate=1e-5),
    "mixture-of-experts": Case(model="mixture-of-experts"),
    "tiny-layers": Case(model="tiny-layers"),
    "8000-tiny-layers": Case(model="8000-tiny-layers"),
    "huge-embedding": Case(model="huge-embedding"),
    "three-times-larger": Case(model="llama-400m"),
    "ten-times-larger": Case(model="llama-1.3b", extra_systems=("shardoffload-disk",)),
    # Loops.
    "32-tokens": Case(sequence_length=32),
    "512-tokens": Case(sequence_length=512),
    "2048-tokens": Case(sequence_length=2048),
    "accumulation": Case(micro_batches=4),
    "bf16": Case(dtype="bfloat16"),
    "lora": Case(lora=True, learning_rate=1e-3),
    "activation-checkpointing": Case(activation_checkpointing=True),
    "sgd": Case(optimizer="sgd", learning_rate=1e-2),
    "muon": Case(optimizer="muon", learning_rate=1e-3),
    "evaluate": Case(task="evaluate"),
    "generate": Case(task="generate"),
    "one-rank": Case(ranks=1),
    "disk": Case(extra_systems=("shardoffload-disk",)),
}

# Checkpointing lets the systems that do not offload fit an 80 GB device too. A system takes up to a minute on one of
# these, so each case names few enough to run in under ten.
_BESIDE_REFLOW = ("floor", "shardoffload", "shardoffload-same-memory", "deepspeed-reflow")
_LLAMA_3B = Case(
    model="llama-3b",
    ranks=1,
    batch_size=2,
    sequence_length=2048,
    dtype="bfloat16",
    activation_checkpointing=True,
    only_systems=_BESIDE_REFLOW,
    device_memory="14.6GB",
    activation_memory="4.5GB",
)
_LORA_8B = replace(_LLAMA_3B, model="llama-8b", lora=True, only_systems=("floor", "shardoffload", "fsdp2-offload"))
CUDA_CASES = {
    "llama-3b-4096-tokens": replace(
        _LLAMA_3B, only_systems=(*_BESIDE_REFLOW, "shardoffload-stock-loop", "deepspeed-zero2", "fsdp2-offload")
    ),
    "llama-3b-16384-tokens": replace(_LLAMA_3B, batch_size=8, device_memory="36GB", activation_memory="27GB"),
    "llama-3b-accumulation": replace(_LLAMA_3B, micro_batches=4),
    "llama-3b-auto": replace(_LLAMA_3B, only_systems=("floor", "shardoffload-auto", "fsdp2-on-device")),
    "llama-8b-lora-4096-tokens": _LORA_8B,
    "llama-8b-lora-16384-tokens": replace(_LORA_8B, batch_size=8),
}

# The CUDA cases' loop, small enough to check the harness without a GPU. Its timings mean nothing.
_OURS = ("shardoffload", "shardoffload-same-memory", "shardoffload-auto", "shardoffload-stock-loop")
_TINY = replace(_LLAMA_3B, model="tiny-llama", ranks=2, sequence_length=32, device_memory="1MB", activation_memory=None)
SIMULATED_CASES = {
    "tiny-llama": replace(_TINY, only_systems=("floor", *_OURS, "fsdp2-offload")),
    "tiny-llama-lora": replace(_TINY, lora=True, only_systems=_LORA_8B.only_systems),
}

# The first case of each device is its default.
CASES_BY_DEVICE: dict[Device, dict[str, Case]] = {"cpu": CPU_CASES, "cuda": CUDA_CASES, "simulated": SIMULATED_CASES}
CASES = CPU_CASES | CUDA_CASES | SIMULATED_CASES
