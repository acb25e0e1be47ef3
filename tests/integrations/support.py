"""Tiny models and data, and ranks that each framework finds as a fresh script would."""

import os
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from transformers import LlamaConfig, LlamaForCausalLM

from shardoffload.sharding import ShardedParameter
from tests.ranks import run_on_ranks

VOCABULARY = 258  # as many as the launcher's test tokenizer has

# Adam divides by the gradient's size, so with a tiny epsilon it would magnify rounding in gradients near zero.
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
MAX_NORM = 0.2  # below every norm in these tests, so that clipping acts


def on_two_ranks(function, *arguments, **keywords):
    return run_on_ranks(2, as_a_fresh_script, function, *arguments, **keywords)


def as_a_fresh_script(function, *arguments, **keywords):
    """The frameworks keep state in the environment and in singletons, and the ranks outlive the test."""
    with (
        patch.dict(os.environ, OMP_NUM_THREADS="1"),
        patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
        patch("accelerate.utils.memory.gc"),  # Its collections would take longer than the training.
    ):
        try:
            return function(*arguments, **keywords)
        finally:
            forget_accelerate()


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def tiny_llama(model_class=LlamaForCausalLM, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    return model_class(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes, **settings))


def token_rows(count=16, seed=0):
    """Rows count different numbers of labels, so that a wrong average over ranks or micro-batches shows."""
    tokens = torch.randint(VOCABULARY, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < at % 5, -100)} for at, row in enumerate(tokens)
    ]


def weights_of(module):
    """Whole copies on every rank, of a plain module or a sharded one."""
    return {
        name.replace("_orig_mod.", ""): each.whole() if isinstance(each, ShardedParameter) else each.detach().clone()
        for name, each in module.named_parameters()
    }


def is_sharded(module):
    return all(
        isinstance(each, ShardedParameter) and each.shard.ranks.shard_size == dist.get_world_size()
        for each in module.parameters()
    )


def assert_close(ours, theirs, **tolerances):
    """Python floats get float32's tolerances, since that is what they were computed in."""
    torch.testing.assert_close(ours, theirs, **({"rtol": 1e-5, "atol": 1e-6} | tolerances))
