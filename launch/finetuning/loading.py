"""Streams the pretrained model into the shards, with the options' adapters and placement."""

from argparse import Namespace
from functools import partial

import torch
import transformers

from finetuning import JobError
from shardoffload import ShardedOffloadModel


def load_model(options: Namespace) -> ShardedOffloadModel:
    torch.manual_seed(options.seed)
    # An export has the dtype that the model was loaded in, which must not round away what training learnt.
    stored_dtype = "auto" if options.lora_rank or options.dtype == torch.bfloat16 else torch.float32
    try:
        return ShardedOffloadModel.from_pretrained(
            options.model,
            model_class=transformers.AutoModelForCausalLM,
            prepare=partial(_prepare, options=options),
            dtype=stored_dtype,
            device=options.device,
            compute_dtype=options.dtype,
            placement=options.placement,
            shard_size=options.shard_size,
            shared_memory=options.shared_memory,
            timeout=options.timeout,
        )
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot load --model {options.model}: {error}") from error


def _prepare(module: "transformers.PreTrainedModel", options: Namespace) -> torch.nn.Module:
    if options.activation_checkpointing:
        module.activation_checkpointing_enable()
    if not options.lora_rank:
        return module
    import peft  # It takes seconds, which a mistake in the data should not have to wait for.

    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_modules or "all-linear",
    )
    return peft.get_peft_model(module, adapters)
