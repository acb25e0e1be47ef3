"""An export loads as the model that was exported, whatever the folder held, and whenever the job is killed."""

import json
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaForCausalLM

from shardoffload import CheckpointError, ShardedOffloadModel
from shardoffload.checkpoint import export
from tests.checkpoint.kills import copies_at_each_change, copies_in
from tests.checkpoint.runs import listing
from tests.integrations.support import tiny_llama

TOKENS = torch.arange(8)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_llama(seed=9).save_pretrained(folder)
    return folder


def logits(module):
    with torch.no_grad():
        return module(TOKENS).logits.tolist()


def with_adapter(base, seed, name="default"):
    module = LlamaForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    config = LoraConfig(r=2, lora_alpha=seed, target_modules=["v_proj"], init_lora_weights=False)
    return get_peft_model(module, config, name)


def write(kind, folder, base, seed):
    """Exports a model of some kind, or saves it as other software would. Returns its logits."""
    settings = {"rms_norm_eps": 0.01 * seed} if "config" in kind else {}
    module = with_adapter(base, seed) if "adapter" in kind else tiny_llama(seed=seed, **settings)
    expected = logits(module)
    if kind == "pickled adapter":
        module.save_pretrained(folder, safe_serialization=False)
    elif kind == "pickled":
        module.config.save_pretrained(folder)
        torch.save(module.state_dict(), folder / "pytorch_model.bin")
    else:
        with patch.object(export, "MAX_FILE_BYTES", {"split": 17_000, "split finely": 7_000}.get(kind, 10**9)):
            ShardedOffloadModel(module).export(folder)
    return expected


def opened(folder):
    try:
        return logits(LlamaForCausalLM.from_pretrained(folder, local_files_only=True))
    except (OSError, ValueError):
        return None


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.suffix != ".md"}


@pytest.mark.parametrize(
    ("old", "new", "always_opens", "is_kept"),
    [
        ("whole", "whole", True, False),
        ("whole", "split", True, False),
        ("split", "whole", True, False),
        ("split", "split finely", True, False),
        ("split", "split", False, False),
        ("whole", "other config", False, False),
        ("adapter", "adapter", False, False),
        ("adapter", "whole", False, True),
        ("split", "adapter", False, True),
        ("pickled", "other config", False, True),
        ("pickled adapter", "adapter", False, True),
    ],
)
def test_a_folder_never_opens_as_a_mix_of_two_exports(tmp_path, base, old, new, always_opens, is_kept):
    folder = tmp_path / "export"
    before = write(old, folder, base, seed=1)
    old_weights = {name: data for name, data in contents(folder).items() if "model" in name}
    with copies_at_each_change(folder, tmp_path / "killed"):
        after = write(new, folder, base, seed=2)
    assert opened(folder) == after != before
    for copy in copies_in(tmp_path / "killed"):
        assert opened(copy) in ([before, after] if always_opens else [before, after, None]), listing(copy)
    write(new, tmp_path / "fresh", base, seed=2)
    assert contents(folder) == contents(tmp_path / "fresh")
    assert (folder / "_replaced").exists() == is_kept
    assert not is_kept or old_weights.items() <= contents(folder / "_replaced/1").items()


def test_the_next_export_clears_up_after_a_kill_at_any_point(tmp_path, base):
    folder = tmp_path / "export"
    write("adapter", folder, base, seed=1)
    adapter = contents(folder)
    with copies_at_each_change(folder, tmp_path / "killed"):
        write("split", folder, base, seed=2)
    model = ShardedOffloadModel(tiny_llama(seed=3))
    for copy in copies_in(tmp_path / "killed"):
        model.export(copy)
        assert listing(copy) == ["_replaced", "config.json", "generation_config.json", "model.safetensors"]
        assert contents(copy / "_replaced/1") == adapter


def test_an_adapter_keeps_its_own_base_and_other_folders_beside_it(tmp_path, caplog):
    tiny_llama().save_pretrained(tmp_path)
    other = with_adapter(tmp_path, seed=1, name="other")
    other.save_pretrained(tmp_path)
    with_adapter(tmp_path, seed=2).save_pretrained(tmp_path / "checkpoint-5")
    before = listing(tmp_path)
    expected = write("adapter", tmp_path, tmp_path, seed=3)
    assert opened(tmp_path) == expected
    assert set(listing(tmp_path)) - set(before) == {"adapter_config.json", "adapter_model.safetensors"}
    assert set(before) < set(listing(tmp_path))

    ShardedOffloadModel(other).export(tmp_path)
    assert "adapter_config.json, adapter_model.safetensors would have been loaded" in caplog.text


def test_a_stale_generation_config_goes_but_a_plain_modules_config_stays(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    ShardedOffloadModel(tiny_llama().model).export(tmp_path)
    assert listing(tmp_path / "_replaced/1") == ["generation_config.json"]
    ShardedOffloadModel(torch.nn.Linear(2, 2)).export(tmp_path)
    assert listing(tmp_path) == ["_replaced", "config.json", "model.safetensors"]


def test_a_folder_in_the_way_is_named_before_anything_moves(tmp_path):
    (tmp_path / "config.json").mkdir()
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(CheckpointError, match=r"config\.json is a folder"):
        ShardedOffloadModel(tiny_llama()).export(tmp_path)
    assert listing(tmp_path) == ["config.json", "model.safetensors"]
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_journal_moves_nothing_from_outside_its_folder(tmp_path):
    (tmp_path / "export/.incoming").mkdir(parents=True)
    (tmp_path / "export/.incoming/journal.json").write_text(json.dumps([["remove", "../mine", ".incoming/old/mine"]]))
    (tmp_path / "mine").touch()
    with pytest.raises(CheckpointError, match="names a file outside"):
        ShardedOffloadModel(torch.nn.Linear(2, 2)).export(tmp_path / "export")
    assert (tmp_path / "mine").exists()
