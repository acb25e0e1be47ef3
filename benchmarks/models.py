"""Models and batches, seeded and built from configs, so every system gets the same ones with no network.

Dropout is off throughout, because losses are compared between systems.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.cases import Case

Batch = dict[str, Tensor]

IMAGE_SIZE = 224
IMAGE_CLASSES = 1000


class TinyLayers(nn.Module):
    """So many small layers that any cost per module or per parameter dominates."""

    def __init__(self, vocabulary: int, depth: int = 2000, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Batch:
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh() / len(self.layers) ** 0.5
        return {"loss": nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


class HugeEmbedding(nn.Module):
    """One table holds nearly all the weights, and there is almost no computation to hide behind."""

    def __init__(self, vocabulary: int, width: int = 128, classes: int = 100) -> None:
        super().__init__()
        self.classes = classes
        self.embedding = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, classes)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Batch:
        logits = self.head(self.embedding(input_ids))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten() % self.classes)}


def llama(
    vocabulary: int, *, depth: int, width: int, mlp_width: int, heads: int, kv_heads: int, tied: bool = True
) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=depth,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _gpt2(vocabulary: int) -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=vocabulary, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def _t5(vocabulary: int) -> nn.Module:
    config = transformers.T5Config(vocab_size=vocabulary, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


def _mixtral(vocabulary: int) -> nn.Module:
    config = transformers.MixtralConfig(
        vocab_size=vocabulary,
        num_hidden_layers=8,
        hidden_size=512,
        intermediate_size=1024,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_local_experts=8,
        num_experts_per_tok=2,
        use_cache=False,
    )
    return transformers.MixtralForCausalLM(config)


def _vit(classes: int) -> nn.Module:
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=classes))


def _resnet(classes: int) -> nn.Module:
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=classes))


def _skewed_integers(limit: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Zipf-like, so there is something to learn and a wrong update shows in the next loss."""
    return (limit ** torch.rand(shape, generator=generator)).long() - 1


def _text_batch(vocabulary: int, case: Case, generator: torch.Generator) -> Batch:
    tokens = _skewed_integers(vocabulary, (case.batch_size, case.sequence_length), generator)
    return {"input_ids": tokens, "labels": tokens}


def _image_batch(classes: int, case: Case, generator: torch.Generator) -> Batch:
    return {
        "pixel_values": torch.randn(case.batch_size, 3, IMAGE_SIZE, IMAGE_SIZE, generator=generator),
        "labels": _skewed_integers(classes, (case.batch_size,), generator),
    }


@dataclass(frozen=True)
class Architecture:
    build: Callable[[int], nn.Module]
    classes: int  # the vocabulary, for text
    batch: Callable[[int, Case, torch.Generator], Batch] = _text_batch


ARCHITECTURES = {
    "smollm2-135m": Architecture(partial(llama, depth=30, width=576, mlp_width=1536, heads=9, kv_heads=3), 49152),
    "llama-400m": Architecture(partial(llama, depth=30, width=1024, mlp_width=2816, heads=16, kv_heads=8), 49152),
    "llama-1.3b": Architecture(partial(llama, depth=28, width=2048, mlp_width=5632, heads=32, kv_heads=4), 49152),
    "llama-3b": Architecture(partial(llama, depth=28, width=3072, mlp_width=8192, heads=24, kv_heads=8), 128256),
    "llama-8b": Architecture(
        partial(llama, depth=32, width=4096, mlp_width=14336, heads=32, kv_heads=8, tied=False), 128256
    ),
    "tiny-llama": Architecture(partial(llama, depth=4, width=64, mlp_width=128, heads=4, kv_heads=2), 256),
    "gpt2": Architecture(_gpt2, 50257),
    "t5-small": Architecture(_t5, 32128),
    "mixture-of-experts": Architecture(_mixtral, 32000),
    "vit-base": Architecture(_vit, IMAGE_CLASSES, _image_batch),
    "resnet-50": Architecture(_resnet, IMAGE_CLASSES, _image_batch),
    "tiny-layers": Architecture(TinyLayers, 256),
    "8000-tiny-layers": Architecture(partial(TinyLayers, depth=8000), 256),
    "huge-embedding": Architecture(HugeEmbedding, 1_000_000),
}


def build_model(case: Case, device: torch.device) -> nn.Module:
    """The case's model on the host, with trainable weights in fp32. `device` only draws them, as a GPU does faster."""
    architecture = ARCHITECTURES[case.model]
    torch.manual_seed(0)
    with device:
        model: Any = architecture.build(architecture.classes)
    if case.lora:  # Frozen weights are loaded as they are computed with.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, case.dtype))
    model.cpu()
    if case.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora:
        import peft  # Only here, so that the other cases' memory does not include it.

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    if case.optimizer == "muon":  # Muon updates matrices only.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.requires_grad and parameter.ndim == 2)
    return model.train(case.task == "train")


def build_batches(case: Case, steps: int, rank: int, device: torch.device) -> list[list[Batch]]:
    """This rank's micro-batches for each step."""
    architecture = ARCHITECTURES[case.model]
    generator = torch.Generator().manual_seed(rank)

    def next_batch() -> Batch:
        batch = architecture.batch(architecture.classes, case, generator)
        return {name: tensor.to(device) for name, tensor in batch.items()}

    return [[next_batch() for _ in range(case.micro_batches)] for _ in range(steps)]
