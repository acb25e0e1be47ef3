"""No rank holds the whole model. Memory is the kernel's peak resident set, mapped files included."""

import gc
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from shardoffload import Placement, ShardedOffloadModel, load_checkpoint, save_checkpoint
from shardoffload.checkpoint.files import Source, write_safetensors
from shardoffload.memory.host import return_freed_memory
from tests.checkpoint.test_pretrained import lora
from tests.ranks import run_on_ranks
from tests.reference import TinyModel, assert_same_weights

SMALL = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "vocab_size": 8000,
}
BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "vocab_size": 32000}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(action):
    gc.collect()  # An earlier test's model, freed midway, would hide the growth.
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    result = action()
    return status("VmHWM") - before, result


def on_meta(sizes):
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, dtype="bfloat16")).bfloat16()


def publish(folder, sizes):
    module = on_meta(sizes)
    module.config.architectures = [type(module).__name__]
    module.config.save_pretrained(folder)
    sources = {
        key: Source.of(torch.ones((), dtype=each.dtype).expand(each.shape)) for key, each in module.state_dict().items()
    }
    write_safetensors(folder / "model.safetensors", sources)


def measure(root, sizes, prepare):
    """The peak of each operation beyond this rank's shards, in largest units."""
    ShardedOffloadModel.from_pretrained(root / "tiny", prepare=prepare).export(root / "tiny-export")  # imports
    peaks, roomy = {}, Placement(host_memory="1TB")  # Gradients and moments are planned, but never made.

    def load():
        model = ShardedOffloadModel.from_pretrained(root / "large", prepare=prepare, placement=roomy)
        with model.join():  # as a forward would, makes the compute-dtype shards from their masters
            return model

    peaks["from_pretrained"], model = peak_growth(load)
    shards = sum(count for (_, kind), count in model.memory_report().held.items() if kind in ("params", "masters"))
    peaks["from_pretrained"] -= shards
    peaks["export"], _ = peak_growth(lambda: model.export(root / "export"))
    peaks["save"], _ = peak_growth(lambda: save_checkpoint(root / "checkpoint", model))
    peaks["load"], _ = peak_growth(lambda: load_checkpoint(root / "checkpoint", model))
    units = [sum(model.layout.buckets[at].size for at in unit) for unit in model.layout.units.values()]
    largest_unit = max(units) * torch.bfloat16.itemsize
    return {name: round(peak / largest_unit, 2) for name, peak in peaks.items()} | {
        "shards MB": shards // 10**6,
        "unit MB": largest_unit // 10**6,
    }


@pytest.mark.parametrize("sizes", [SMALL, pytest.param(BILLION, marks=pytest.mark.slow)], ids=["small", "1.2B"])
@pytest.mark.parametrize("prepare", [None, lora], ids=["trainable", "lora"])
def test_loading_saving_and_exporting_peak_at_the_shards_plus_two_units(tmp_path, sizes, prepare):
    publish(tmp_path / "tiny", SMALL | {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1})
    publish(tmp_path / "large", sizes)
    try:
        peaks = run_on_ranks(2, measure, tmp_path, sizes, prepare)
    finally:
        shutil.rmtree(tmp_path)
    print(peaks)
    assert min(each["from_pretrained"] for each in peaks) > -0.1  # The shards were counted.
    assert max(each[name] for each in peaks for name in ("from_pretrained", "export", "save", "load")) <= 2


def wraps_rank_0s_weights():
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(1500, 1500) for _ in range(8)))

    with torch.device("cpu" if dist.get_rank() == 0 else "meta"):
        module = build()
    peak, model = peak_growth(lambda: ShardedOffloadModel(module))
    if dist.get_rank():
        assert peak < (4 + 2) * 1500 * 1500 * 4  # its half of the layers, and two
    torch.manual_seed(0)
    assert_same_weights(model, build(), rtol=0, atol=0)


def test_ranks_on_meta_take_their_shards_from_rank_0_without_holding_the_model():
    run_on_ranks(2, wraps_rank_0s_weights)


def starts_from_rank_0():
    torch.manual_seed(dist.get_rank())
    model = ShardedOffloadModel(TinyModel())
    torch.manual_seed(0)
    assert_same_weights(model, TinyModel(), rtol=0, atol=0)


def test_differently_seeded_ranks_start_from_rank_0s_model():
    run_on_ranks(3, starts_from_rank_0)


def test_a_buffer_left_on_meta_is_named(tmp_path):
    tiny = SMALL | {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    publish(tmp_path, tiny)
    model = ShardedOffloadModel(on_meta(tiny))
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    with pytest.raises(RuntimeError, match=r"rotary_emb\.inv_freq"):
        model(torch.ones(1, 2, dtype=torch.long))
