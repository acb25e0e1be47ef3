"""A save either replaces the checkpoint whole, or leaves it as it was and says why."""

import contextlib
import os
import resource
import socket
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardoffload import CheckpointError, Placement, save_checkpoint, wait_for_save
from shardoffload.checkpoint import save, snapshot
from tests.checkpoint.runs import NoisyModel, Run, listing
from tests.ranks import Ranks, run_on_ranks

EITHER_WAY = pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])


def overwrites(path, background):
    run = Run.start(NoisyModel).train(1).save(path, background=background)
    (path / "notes.txt").touch()
    wait_for_save()
    expected = run.train(1).save(path, background=background).state()
    assert run.train(1).load(path).state() == expected


@EITHER_WAY
def test_saving_over_a_checkpoint_removes_its_files_and_no_others(tmp_path, background):
    path = tmp_path / "new" / "folder"
    run_on_ranks(2, overwrites, path, background)
    assert [name.split("-")[-1] for name in listing(path) if "-" in name] == [
        "rank00000.safetensors",
        "rank00001.safetensors",
    ]
    assert {name for name in listing(path) if "-" not in name} == {"manifest.json", "notes.txt"}


def saves_replicas(path):
    Run.start(shard_size=1).train(1).save(path)


def test_files_are_plain_safetensors_and_nothing_is_written_twice(tmp_path):
    run_on_ranks(2, saves_replicas, tmp_path)
    first, second = map(load_file, sorted(tmp_path.glob("*.safetensors")))
    assert first["parameters/embedding.weight[0:253]"].shape == (253,)
    assert {key.split("/")[0] for key in second} == {"random"}


def test_data_reaches_the_disk_before_the_manifest_names_it(tmp_path):
    run, events = Run.start().train(1).save(tmp_path), []

    def name(path):
        if Path(path).suffix == ".lease":  # It is also the new manifest's draft.
            return "lease"
        return "folder" if Path(path) == tmp_path else Path(path).name.split("-")[-1]

    def noting(verb, function, describe=name):
        return lambda first, *rest: (events.append(f"{verb} {describe(first)}"), function(first, *rest))

    with (
        patch("os.fsync", noting("sync", os.fsync, lambda number: name(Path(f"/proc/self/fd/{number}").readlink()))),
        patch("os.replace", noting("rename", os.replace)),
        patch("os.unlink", noting("remove", os.unlink)),
    ):
        run.save(tmp_path)
    assert events[:5] == ["sync rank00000.safetensors", "sync lease", "sync folder", "rename lease", "sync folder"]
    assert events[-2:] == ["sync folder", "remove rank00000.safetensors"]


@contextlib.contextmanager
def files_limited_to(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fails_to_write(path, failing_rank, nbytes, background):
    run = Run.start().train(1).save(path)
    expected, files = run.state(), listing(path)
    run.train(1)
    limit = files_limited_to(nbytes) if dist.get_rank() == failing_rank else contextlib.nullcontext()
    with limit, pytest.raises(CheckpointError, match=f"File too large.*rank {failing_rank} on"):
        run.save(path, background=background)
        run.save(path.with_name("next"))
    dist.barrier()
    assert listing(path) == files
    assert run.load(path).state() == expected


@EITHER_WAY
@pytest.mark.parametrize(("rank", "nbytes"), [(0, 9000), (1, 9000), (1, 0)])
def test_one_ranks_failed_write_raises_on_all_and_keeps_the_old_checkpoint(tmp_path, rank, nbytes, background):
    run_on_ranks(2, fails_to_write, tmp_path / "checkpoint", rank, nbytes, background)


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json"])
def test_a_folder_that_holds_something_else_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(CheckpointError, match=f"not a checkpoint, and holds {name}"):
        Run.start().save(tmp_path)
    with pytest.raises(CheckpointError, match="is a file, and a folder is needed"):
        Run.start().save(tmp_path / name)
    assert listing(tmp_path) == [name]
    assert (tmp_path / name).read_text() == '{"mine": true}'


def test_a_damaged_checkpoint_can_be_saved_over(tmp_path):
    run = Run.start().save(tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    assert run.train(1).save(tmp_path).load(tmp_path).step == 1
    assert len(listing(tmp_path)) == 2


def saves_to_local_disks(root):
    (disk := root / str(dist.get_rank())).mkdir()
    with (
        contextlib.chdir(disk),
        patch.object(socket, "gethostname", lambda: f"node{disk.name}"),
        pytest.raises(CheckpointError, match=r"all hosts share. \[rank 1 on node1\]"),
    ):
        Run.start().save("checkpoint")


def test_a_folder_that_some_host_cannot_see_is_refused_by_host_name(tmp_path):
    run_on_ranks(2, saves_to_local_disks, tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def saves_bad_arguments(path):
    run = Run.start().train(1).save(path)
    files, first = listing(path), dist.get_rank() == 0
    with pytest.raises(CheckpointError, match=r"extra/scheduler is a MultiStepLR.*state_dict\(\)"):
        save_checkpoint(path, run.model, extra={"scheduler": None if first else run.scheduler})
    with pytest.raises(CheckpointError, match="same arguments on every rank"):
        save_checkpoint(path, run.model, run.optimizers if first else None)
    with pytest.raises(CheckpointError, match="same arguments on every rank"):
        save_checkpoint(path, run.model, None if first else run.optimizers)
    with run.model.summon_full_params(), pytest.raises(CheckpointError, match="summon_full_params"):
        run.save(path)
    with pytest.raises(TypeError, match="Pass the wrapper"):
        save_checkpoint(path, run.model.module)
    dist.barrier()
    assert listing(path) == files


def test_bad_arguments_raise_on_every_rank_and_change_nothing(tmp_path):
    run_on_ranks(2, saves_bad_arguments, tmp_path)


def saves_on_rank_0_only(path, how):
    run = Run.start()
    with pytest.raises(RuntimeError, match="Every rank must take part"):
        if dist.get_rank() == 0:
            run.save(path) if how == "save" else run.model.export(path)
        run.train(1)


@pytest.mark.parametrize("how", ["save", "export"])
def test_saving_on_one_rank_says_that_all_must_take_part(tmp_path, how):
    with contextlib.closing(Ranks(2)) as ranks:
        ranks.start(saves_on_rank_0_only, tmp_path, how)
        ranks.results()
    assert not listing(tmp_path)


def trains_during_the_save(path, setup):
    run, release, write = Run.start(NoisyModel, setup=setup).train(1), threading.Event(), save.write_safetensors

    def held_back(*arguments, **keywords):
        assert release.wait(60)
        return write(*arguments, **keywords)

    def buffers():
        return run.model.memory_report().held.get(("cpu", "buffers"), 0)

    expected, before = run.state(), buffers()
    with patch.object(save, "write_safetensors", held_back):
        run.save(path, background=True)
        snapshot_bytes = buffers() - before
        run.train(2)
        assert not (path / "manifest.json").exists()
        during = buffers()
        release.set()
        while not (path / "manifest.json").exists():  # It is published without the main thread.
            time.sleep(0.01)
    assert run.load(path).state() == expected
    assert during - buffers() == snapshot_bytes > 0
    assert not [thread for thread in threading.enumerate() if thread.name == "shardoffload-save"]


@pytest.mark.parametrize("setup", ["shared-memory", "simulated"])
def test_a_background_save_holds_the_state_at_the_call(tmp_path, setup):
    run_on_ranks(2, trains_during_the_save, tmp_path, setup)


def lacks_room_for_a_snapshot(path):
    run = Run.start(placement=Placement(host_memory="8MiB")).train(1)
    save_checkpoint(path / "budget", run.model, extra=torch.zeros(2**20 + 1), background=True)
    assert (path / "budget" / "manifest.json").exists() and not save._unfinished
    with patch.object(snapshot, "available_memory", lambda: 0 if dist.get_rank() else 2**40):
        run.save(path / "machine", background=True)
    assert (path / "machine" / "manifest.json").exists() and not save._unfinished


def test_a_snapshot_that_would_not_fit_on_some_rank_is_written_at_once(tmp_path):
    run_on_ranks(2, lacks_room_for_a_snapshot, tmp_path)


def test_later_snapshots_reuse_the_pages_of_the_first(tmp_path):
    run = Run.start().train(1)
    with patch.object(snapshot, "anonymous_pages", wraps=snapshot.anonymous_pages) as allocate:
        for _ in range(3):
            run.train(1).save(tmp_path, background=True)
        wait_for_save()
    assert allocate.call_count == 1


def saves_a_tensor_that_is_sharded_otherwise(path):
    run = Run.start().train(1).save(path)
    expected, replicated = run.state(), Run.start(shard_size=1).model
    with pytest.raises(CheckpointError, match="not sharded as the model is"):
        save_checkpoint(path, run.model, extra=replicated.state_dict())
    assert run.train(1).load(path).state() == expected


def test_a_checkpoint_that_could_not_be_loaded_never_replaces_one_that_can(tmp_path):
    run_on_ranks(2, saves_a_tensor_that_is_sharded_otherwise, tmp_path)
