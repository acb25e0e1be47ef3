"""Exports hold the plain model's state, and shards never pass for it."""

import json
import os
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardoffload import CheckpointError, ShardedOffloadModel, save_checkpoint
from shardoffload.checkpoint import export
from shardoffload.checkpoint.reader import Checkpoint
from shardoffload.cli import main
from shardoffload.sharding.tensors import batches
from tests.checkpoint.runs import NoisyModel, Run, listing
from tests.checkpoint.test_pretrained import MODELS
from tests.ranks import run_on_ranks
from tests.reference import assert_same_weights


def mixed_dtypes():
    module = NoisyModel()
    module.blocks[2].bfloat16()
    module.codes = torch.nn.Parameter(torch.arange(5, dtype=torch.int8), requires_grad=False)
    return module


def exports_and_saves(root):
    run = Run.start(mixed_dtypes, compute_dtype=torch.float32).train(2).save(root / "checkpoint")
    with patch.object(batches, "BATCH_BYTES", 1500):
        run.model.export(root / "exported")
    module = mixed_dtypes()
    module.load_state_dict(load_file(root / "exported" / "model.safetensors"), strict=True, assign=True)
    assert_same_weights(run.model, module, rtol=0, atol=0)
    assert module.blocks[2].up.weight.dtype == torch.bfloat16


def test_an_export_loads_strictly_and_the_command_makes_the_same_from_a_checkpoint(tmp_path):
    run_on_ranks(3, exports_and_saves, tmp_path)
    main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "converted")])
    exported, converted = (load_file(tmp_path / name / "model.safetensors") for name in ("exported", "converted"))
    torch.testing.assert_close(converted, exported, rtol=0, atol=0)


def exports_in_parts_and_whole(folder):
    model = ShardedOffloadModel(MODELS["fused-experts"]())
    model.export(folder)
    with patch.object(export, "MAX_FILE_BYTES", 12_000):
        model.export(folder)
    parts = set(json.loads((folder / export.INDEX).read_text())["weight_map"].values())
    assert len(parts) > 2 and {path.name for path in folder.glob("*.safetensors")} == parts
    assert_same_weights(model, type(model.module).from_pretrained(folder), rtol=0, atol=0)
    model.export(folder)


def test_a_large_export_is_split_and_replaces_only_the_one_before(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    run_on_ranks(2, exports_in_parts_and_whole, tmp_path)
    assert listing(tmp_path) == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]


def fails_to_export(folder):
    run = Run.start()
    run.model.export(folder)
    before = (folder / "model.safetensors").read_bytes()
    run.train(1)
    with (
        patch.object(os, "fsync", side_effect=[None, OSError("disk gone")]),
        pytest.raises(CheckpointError, match="disk gone"),
    ):
        run.model.export(folder)
    assert listing(folder) == ["model.safetensors"] and (folder / "model.safetensors").read_bytes() == before
    run.train(1)


def test_a_failed_export_raises_on_every_rank_and_keeps_the_one_before(tmp_path):
    run_on_ranks(2, fails_to_export, tmp_path)


def saves_the_ordinary_ways(folder):
    model, file = ShardedOffloadModel(MODELS["tied"]()), folder / f"rank{dist.get_rank()}"
    for attempt in (
        lambda: torch.save(model.state_dict(), file),
        lambda: save_file(model.state_dict(), file),
        lambda: model.save_pretrained(folder),
        lambda: model.module.save_pretrained(folder),
    ):
        with pytest.raises(RuntimeError, match=r"model\.export"):
            attempt()
    torch.save(model.full_state_dict().get("model.norm.weight"), file)
    assert file.stat().st_size < 2000  # No bucket comes with it.


def test_ordinary_saving_names_the_way_that_works(tmp_path):
    run_on_ranks(2, saves_the_ordinary_ways, tmp_path)


def test_the_command_cannot_export_what_was_left_out(tmp_path, capsys):
    Run.start(NoisyModel).save(tmp_path / "checkpoint", frozen=False)
    with pytest.raises(SystemExit, match="1"):
        main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")])
    assert "frozen=False, and lacks blocks.1.up.weight" in capsys.readouterr().err
    assert listing(tmp_path) == ["checkpoint"]


def test_the_command_builds_no_class_from_outside_transformers(tmp_path, capsys):
    module = MODELS["tied"]()
    module.__class__ = type("Custom", (type(module),), {})
    save_checkpoint(tmp_path / "checkpoint", ShardedOffloadModel(module))
    arguments = ["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert "--plain" in capsys.readouterr().err
    main([*arguments, "--plain"])
    assert load_file(tmp_path / "exported" / "model.safetensors").keys() == module.state_dict().keys()


def renames_its_keys(kind):
    def rename(module, state, prefix, metadata):
        for key in list(state):
            state[key.replace("blocks.", "layers.")] = state.pop(key)

    module = NoisyModel()
    if kind == "hook":
        module.blocks[0].norm = torch.nn.Identity()
        module.register_state_dict_post_hook(rename)
    else:
        module.blocks[0] = checkpoint_wrapper(module.blocks[0])
    return module


def saves_renamed_keys(root, kind):
    build = partial(renames_its_keys, kind)
    run = Run.start(build).train(1).save(root / "checkpoint")
    stored = [key for key, each in Checkpoint(root / "checkpoint").tensors.items() if each["sharded"]]
    assert not [key for key in stored if key.startswith("buffers/")]
    run.model.export(root / "exported")
    assert load_file(root / "exported" / "model.safetensors").keys() == build().state_dict().keys()
    assert Run.start(build, seed=1).load(root / "checkpoint").state() == run.state()


@pytest.mark.parametrize("kind", ["checkpoint-wrapper", "hook"])
def test_weights_are_written_once_under_the_keys_of_the_state_dict(tmp_path, kind):
    run_on_ranks(2, saves_renamed_keys, tmp_path, kind)


def test_the_command_exports_a_compiled_model(tmp_path):
    model = ShardedOffloadModel(MODELS["tied"]())
    model.module = torch.compile(model.module, backend="eager")
    save_checkpoint(tmp_path / "checkpoint", model)
    main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")])
    assert "config.json" in listing(tmp_path / "exported")


def test_the_command_names_the_extra_that_it_lacks(tmp_path, capsys):
    with patch.dict(sys.modules, transformers=None), pytest.raises(SystemExit, match="1"):
        main(["plan", str(tmp_path)])
    assert "shardoffload[transformers]" in capsys.readouterr().err
