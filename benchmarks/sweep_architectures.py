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


def build_small(name, keep):
    default = transformers.AutoConfig.for_model(name)
    config = transformers.AutoConfig.for_model(name, **small_settings(default, keep))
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
