"""Trains every causal language model that transformers can build small, and compares it with plain PyTorch.

    python -m benchmarks.sweep_architectures sweep.json

Each model takes two steps on two ranks beside a simulated device, and then generates. Results are saved
as they come, so the same command resumes. A model that plain PyTorch cannot train at this size is skipped.
"""

import argparse
import copy
import json
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardoffload.testing import SimulatedDevice
from tests.ranks import close_shared_ranks, run_on_ranks
from tests.reference import wrap_with_reference
from tests.scenarios.architectures import loss_on, small_settings, text_for, train_alike

MOST_PARAMETERS = 20_000_000
# Some configs tie one size to another, so each of these is tried in turn as the sizes to leave alone.
LAYER_COUNTS = ("num_hidden_layers", "num_layers")
HEAD_SIZES = ("head_dim", "qk_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
LEFT_ALONE = [(), LAYER_COUNTS, HEAD_SIZES, LAYER_COUNTS + HEAD_SIZES]
# What plain transformers needs besides, where a default config is incomplete or does not shrink evenly.
SETTINGS = {
    "bailing_hybrid": {"use_cache": False, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kimi_linear": {"use_cache": False, "num_experts_per_token": 2},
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
    if not trains(copy.deepcopy(module)):
        raise ValueError("its gradients are not finite")
    return module


def trains(module):
    loss_on(text_for)(module, 0, 0).backward()
    return all(each.grad.isfinite().all() for each in module.parameters() if each.grad is not None)


def trains_with_checkpointing(module):
    module.gradient_checkpointing_enable()
    return trains(module)


def generate(model):
    return model.eval().generate(text_for(0, 0)["input_ids"], max_new_tokens=1 + dist.get_rank(), do_sample=False)


def works_plainly(action, module):
    try:
        return action(copy.deepcopy(module)) is not False
    except Exception:
        return False


def compare(name):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    reasons = []
    for keep in LEFT_ALONE:
        try:
            module = build_small(name, keep)
            break
        except Exception as error:
            reasons.append(repr(error))
    else:
        return "skipped", reasons[0]
    checkpointing, generation = (works_plainly(each, module) for each in (trains_with_checkpointing, generate))
    model, reference = wrap_with_reference(module, device=SimulatedDevice())
    with torch.no_grad():  # Some models rebuild layers on their first call, which draws random numbers.
        torch.testing.assert_close(*(loss_on(text_for)(each, 0, 0) for each in (model, reference)))
    train_alike(model, reference, loss_on(text_for), checkpointing)
    if generation := all(model.ranks.gather("agree to generate", generation)):
        assert torch.equal(generate(model), generate(reference)), "the generated tokens differ"
    return "matches", "trained" + ", checkpointed" * checkpointing + ", generated" * generation


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON file to keep the results in")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this long")
    parser.add_argument("--again", nargs="+", default=[], help="model types, or outcomes such as 'fails', to repeat")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    results = {name: result for name, result in results.items() if not {name, result[0]} & set(options.again)}
    # Several model types can share one class.
    names = {model_class: name for name, model_class in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}.values()
    deadline = time.monotonic() + options.seconds
    for name in (name for name in names if name not in results and time.monotonic() < deadline):
        try:
            results[name] = run_on_ranks(2, compare, name)[0]
        except (AssertionError, EOFError) as error:
            results[name] = "fails", str(error)
        options.results.write_text(json.dumps(results, indent=1))
        print(name, results[name][0], sep=": ", flush=True)
    outcomes = Counter(outcome for outcome, _ in results.values())
    print(f"transformers {transformers.__version__}, {len(results)} of {len(names)} classes: {dict(outcomes)}")
    return outcomes["fails"] > 0


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    finally:
        close_shared_ranks()
