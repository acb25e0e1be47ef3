"""Trains every causal language model that transformers can build small, and compares it with plain PyTorch.

    python -m benchmarks.sweep_architectures sweep.json

Each model runs on two ranks beside a simulated device, in three variants. It takes two steps in fp32, two steps with
LoRA on all linear layers, and one forward and backward in bf16, and generates after each. A variant that plain
PyTorch cannot train at this size is skipped. Results are saved as they come, so the same command resumes.
"""

import argparse
import copy
import json
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardoffload.testing import SimulatedDevice
from tests.ranks import close_shared_ranks, run_on_ranks
from tests.reference import wrap_with_reference
from tests.scenarios.architectures import (
    WRITING,
    backward_alike_in_bf16,
    cast_as_laid_out,
    loss_on,
    small_settings,
    text_for,
    train_alike,
    with_lora,
)

MOST_PARAMETERS = 20_000_000
# Some configs tie one size to another, so each of these is tried in turn as the sizes to leave alone.
LAYER_COUNTS = ("num_hidden_layers", "num_layers")
HEAD_SIZES = ("head_dim", "qk_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
LEFT_ALONE = [(), LAYER_COUNTS, HEAD_SIZES, LAYER_COUNTS + HEAD_SIZES]
# What plain transformers needs besides, where a default config is incomplete or does not shrink evenly.
SETTINGS = WRITING | {
    "bailing_hybrid": {"use_cache": False, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kimi_linear": {"use_cache": False, "num_experts_per_token": 2, "linear_head_dim": 16, "linear_num_heads": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "hidden_dropout_prob": 0.0,  # It reseeds its dropout from the system, so two runs would never agree.
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 9, "attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def build_small(name, keep):
    default = transformers.AutoConfig.for_model(name)
    config = transformers.AutoConfig.for_model(name, **small_settings(default, keep) | SETTINGS.get(name, {}))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    check_that_it_trains(module)
    return module


def trains(module):
    loss_on(text_for)(module, 0, 0).backward()
    return all(each.grad.isfinite().all() for each in module.parameters() if each.grad is not None)


def trains_with_checkpointing(module):
    module.gradient_checkpointing_enable()
    return trains(module)


def generate(model):
    prompt = text_for(0, 0)["input_ids"]
    return model.eval().generate(input_ids=prompt, max_new_tokens=1 + dist.get_rank(), do_sample=False)


def works_plainly(action, module):
    try:
        return action(copy.deepcopy(module)) is not False
    except Exception:
        return False


class PlainFailure(Exception):
    """Plain PyTorch cannot run a variant, so there is nothing to compare it with."""


@contextmanager
def running_plainly():
    try:
        yield
    except Exception as error:
        raise PlainFailure(repr(error)) from error


def check_that_it_trains(module):
    if not trains(copy.deepcopy(module)):
        raise ValueError("its gradients are not finite")


@lru_cache(maxsize=1)
def first_that_builds(name):
    """The small model, which all variants copy, or else why the first attempt failed."""
    reasons = []
    for keep in LEFT_ALONE:
        try:
            return build_small(name, keep)
        except Exception as error:
            reasons.append(repr(error))
    return reasons[0]


def compare_generation(model, reference):
    """Returns whether the plain model can generate on every rank."""
    if not all(model.ranks.gather("agree to generate", works_plainly(generate, reference))):
        return False
    assert torch.equal(generate(model), generate(reference)), "the generated tokens differ"
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.whole().to(theirs.dtype), theirs), f"{name} differs after generating"
    return True


def compare_in_fp32(module):
    checkpointing = works_plainly(trains_with_checkpointing, module)
    model, reference = wrap_with_reference(module, device=SimulatedDevice())
    with torch.no_grad():  # Some models rebuild layers on their first call, which draws random numbers.
        torch.testing.assert_close(*(loss_on(text_for)(each, 0, 0) for each in (model, reference)))
    train_alike(model, reference, loss_on(text_for), checkpointing)
    return "trained" + ", checkpointed" * checkpointing + ", generated" * compare_generation(model, reference)


def compare_with_lora(module):
    with running_plainly():
        module = with_lora(module)
        check_that_it_trains(module)
    return compare_in_fp32(module)


def compare_in_bf16(module):
    model, reference = wrap_with_reference(module, device=SimulatedDevice(), compute_dtype=torch.bfloat16)
    cast_as_laid_out(reference, model.layout)
    with running_plainly():
        check_that_it_trains(reference)
    with torch.no_grad():
        torch.testing.assert_close(*(loss_on(text_for)(each, 0, 0) for each in (model, reference)), rtol=0, atol=0)
    backward_alike_in_bf16(model, reference, loss_on(text_for))
    return "trained" + ", generated" * compare_generation(model, reference)


VARIANTS = {"fp32": compare_in_fp32, "lora": compare_with_lora, "bf16": compare_in_bf16}


def compare(name, variant):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    built = first_that_builds(name)
    if isinstance(built, str):
        return "skipped", built
    try:
        return "matches", VARIANTS[variant](copy.deepcopy(built))
    except PlainFailure as reason:
        return "skipped", str(reason)


def result_on_ranks(name, variant):
    try:
        return run_on_ranks(2, compare, name, variant)[0]
    except (AssertionError, EOFError) as error:
        return "fails", str(error)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON file to keep the results in")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this long")
    parser.add_argument("--only", nargs="+", help="the model types to try, instead of all")
    parser.add_argument(
        "--again", nargs="+", default=[], help="model types, variants, or outcomes such as 'fails', to repeat"
    )
    return parser.parse_args()


def main():
    options = parse_options()
    saved = json.loads(options.results.read_text()) if options.results.exists() else {}
    results = {variant: saved.get(variant, {}) for variant in VARIANTS}
    # Several model types can share one class.
    names = {model_class: name for name, model_class in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}.values()
    deadline = time.monotonic() + options.seconds
    for name in (name for name in options.only or names if time.monotonic() < deadline):
        for variant, by_name in results.items():
            if name in by_name and not {name, variant, by_name[name][0]} & set(options.again):
                continue
            by_name[name] = result_on_ranks(name, variant)
            options.results.write_text(json.dumps(results, indent=1))
            print(f"{name}, {variant}: {by_name[name][0]}", flush=True)
    outcomes = {variant: Counter(outcome for outcome, _ in by_name.values()) for variant, by_name in results.items()}
    print(f"transformers {transformers.__version__} has {len(names)} classes.")
    for variant, counts in outcomes.items():
        print(f"{variant}: {dict(counts)}")
    return any(counts["fails"] for counts in outcomes.values())


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    finally:
        close_shared_ranks()
