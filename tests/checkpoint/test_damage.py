"""An unsound or unfitting checkpoint is named before anything changes."""

import json
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardoffload import AdamW, CheckpointError, ShardedOffloadModel, load_checkpoint, save_checkpoint
from shardoffload.checkpoint import manifest
from shardoffload.checkpoint.reader import Checkpoint
from shardoffload.cli import main
from tests.checkpoint.runs import NoisyModel, Run, listing, plain
from tests.ranks import run_on_ranks
from tests.reference import TinyModel


def save_twice(root):
    Run.start().train(1).save(root / "other").train(1).save(root / "sound")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    run_on_ranks(2, save_twice, root)
    return root


@pytest.fixture
def path(saves, tmp_path):
    return shutil.copytree(saves / "sound", tmp_path / "checkpoint")


def last_file(folder):
    return max(folder.glob("*.safetensors"))


def flip(file, offset, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)


def flip_a_moment(file, saves):
    flip(file, Checkpoint(file.parent).tensors["optimizers/0/blocks.2.down.weight/exp_avg"]["pieces"][-1]["offset"])


def link_outside(file, saves):
    file.unlink()
    file.symlink_to(saves / "sound" / file.name)


def replace_with_pipe(file, saves):
    file.unlink()
    os.mkfifo(file)


DAMAGE = {
    "is missing": lambda file, saves: file.unlink(),
    "is truncated": lambda file, saves: os.truncate(file, file.stat().st_size - 1),
    "is from another save": lambda file, saves: shutil.copy(last_file(saves / "other"), file),
    "is damaged": flip_a_moment,
    "is a link": link_outside,
    "is a link or a special file": replace_with_pipe,
}


def refuses(path, message, **options):
    run = Run.start(seed=1, **options).train(1)
    before = run.state(), plain(torch.get_rng_state())
    with pytest.raises(CheckpointError, match=message):
        run.load(path)
    assert (run.state(), plain(torch.get_rng_state())) == before


@pytest.mark.parametrize("fault", DAMAGE)
def test_an_unsound_file_is_named_on_every_rank_and_by_inspect(saves, path, fault, capsys):
    file = last_file(path)
    DAMAGE[fault](file, saves)
    for size in (1, 2):
        run_on_ranks(size, refuses, path, f"{file.name} {fault}")
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", str(path)])
    assert f"{file.name} {fault}" in capsys.readouterr().err


@given(st.data())
def test_any_flipped_bit_is_found(saves, data):
    file = saves / "other" / data.draw(st.sampled_from(range(3)).map(listing(saves / "other").__getitem__))
    offset, bit = data.draw(st.integers(0, 2**20)) % file.stat().st_size, data.draw(st.integers(0, 7))
    flip(file, offset, bit)
    try:
        with pytest.raises(SystemExit, match="1"):
            main(["inspect", str(file.parent)])
    finally:
        flip(file, offset, bit)


def test_a_newer_format_is_neither_read_nor_overwritten(path):
    (path / "manifest.json").write_text(json.dumps({"format": manifest.FORMAT, "version": 2}))
    refuses(path, "version 2.*Upgrade")
    with pytest.raises(CheckpointError, match="Upgrade"):
        Run.start().save(path)


def test_a_folder_without_a_manifest_is_no_checkpoint(path):
    (path / "manifest.json").unlink()
    refuses(path, "holds no checkpoint")
    refuses(path / "nowhere", "holds no checkpoint")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda pieces: pieces[0].update(file=f"../checkpoint/{pieces[0]['file']}"), "not a file of a checkpoint"),
        (lambda pieces: pieces[0].update(offset=10**9), "truncated"),
        (lambda pieces: pieces.pop(), "does not cover"),
    ],
)
def test_a_manifest_cannot_point_outside_the_files_or_leave_gaps(path, edit, message):
    content = manifest.read_manifest(path)
    del content["checksum"]
    edit(content["tensors"]["parameters/embedding.weight"]["pieces"])
    manifest.Draft(path).publish(content)
    refuses(path, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": lambda: TinyModel(blocks=4)}, "only the model has blocks.3"),
        ({"build": lambda: TinyModel(blocks=2)}, "only the checkpoint has blocks.2"),
        ({"build": lambda: TinyModel(width=12)}, r"\[23, 11\] in the checkpoint and \[23, 12\]"),
        ({"build": lambda: TinyModel(tied=False)}, "only the model has head.weight"),
        ({"build": NoisyModel}, "blocks.0.norm"),
        ({"optimizer": "sgd"}, "holds AdamW with 1 parameter groups, not SGD"),
        ({"optimizer": "ours-amsgrad-groups"}, "not AdamW with 2"),
        ({"optimizer": "muon-and-nadam"}, "holds 1 optimizers, not 2"),
    ],
)
def test_another_model_or_optimizer_is_refused(path, options, message):
    refuses(path, message, **options)


def test_other_buffers_groups_or_kinds_of_number_are_refused(tmp_path):
    def build(buffer=2, dtype=torch.int8):
        module = nn.Linear(2, 2)
        module.codes = nn.Parameter(torch.ones(2, dtype=dtype), requires_grad=False)
        module.register_buffer("table", torch.ones(buffer) if buffer else None)
        return ShardedOffloadModel(module)

    model = build()
    save_checkpoint(tmp_path, model, AdamW([model.weight]))
    for arguments, message in [
        ([build(buffer=0)], "only the checkpoint has table"),
        ([build(buffer=1)], r"table has shape \[2\]"),
        ([build(dtype=torch.float32)], "codes is torch.int8"),
        ([model, AdamW([model.bias])], "group differ"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(tmp_path, *arguments)


def loads_different_saves(saves):
    refuses(saves / ("other" if torch.distributed.get_rank() else "sound"), "not the checkpoint that rank 0 sees")


def test_ranks_that_see_different_checkpoints_are_refused(saves):
    run_on_ranks(2, loads_different_saves, saves)
