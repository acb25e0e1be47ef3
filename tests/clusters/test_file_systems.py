"""Saves and loads on a local disk that is made to answer as network file systems do."""

import errno
import os
import stat
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from shardoffload import CheckpointError, ShardedOffloadModel, load_checkpoint, save_checkpoint
from shardoffload.checkpoint import files, manifest
from tests.ranks import run_on_ranks


def wrapped(seed):
    torch.manual_seed(seed)
    return ShardedOffloadModel(torch.nn.Linear(8, 8), device="cpu")


def assert_loads(folder, saved):
    loaded = wrapped(seed=2)
    load_checkpoint(folder, loaded)
    torch.testing.assert_close(loaded.full_state_dict(), saved.full_state_dict(), rtol=0, atol=0)


@contextmanager
def answering_stat(answer):
    """`answer(path, truth)` stands in for every `stat` by name. Open files still give the truth."""
    with ExitStack() as stack:
        for name in "stat", "lstat":

            def cached(path, real=getattr(os, name), **keywords):  # noqa: B008 (it binds this turn's function)
                return answer(Path(path), real(path, **keywords))

            stack.enter_context(patch.object(os, name, cached))
        yield


def saves_with_stale_sizes(folder):
    def empty_if_another_ranks(path, truth):
        stale = os.stat_result([*truth[: stat.ST_SIZE], 0, *truth[stat.ST_SIZE + 1 :]])
        return stale if path.name.endswith("rank00001.safetensors") else truth

    model = wrapped(seed=1)
    with answering_stat(empty_if_another_ranks):
        save_checkpoint(folder, model)
        assert_loads(folder, model)


def test_a_cached_size_does_not_condemn_a_good_save(tmp_path):
    run_on_ranks(2, saves_with_stale_sizes, tmp_path / "checkpoint")


@contextmanager
def remembered_as_missing(*patterns):
    """Names that match stay missing until their folder is listed."""
    listed = set()
    scandir = os.scandir

    def missing_until_listed(path, truth):
        if any(map(path.match, patterns)) and path.parent not in listed:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return truth

    with answering_stat(missing_until_listed), patch.object(os, "scandir", lambda at: listed.add(at) or scandir(at)):
        yield


def saves_and_loads_with_stale_names(folder):
    model = wrapped(seed=1)
    with remembered_as_missing("*-rank00001.safetensors", "*.lease"):
        save_checkpoint(folder, model)
    with remembered_as_missing("manifest.json"):
        manifest.Draft(folder).close()
    with remembered_as_missing("manifest.json", "*.safetensors", folder.name):
        assert_loads(folder, model)


def test_a_name_that_is_remembered_as_missing_is_looked_up_again(tmp_path):
    run_on_ranks(2, saves_and_loads_with_stale_names, tmp_path / "checkpoint")


def failing_sync(code, is_affected):
    fsync = os.fsync

    def sync(descriptor):
        if is_affected(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    return patch.object(os, "fsync", sync)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_mount_that_cannot_sync_folders_or_take_advice(tmp_path, code):
    model = wrapped(seed=1)
    no_advice = patch.object(os, "posix_fadvise", side_effect=OSError(code, os.strerror(code)))
    with failing_sync(code, stat.S_ISDIR), no_advice, patch.object(files, "_BATCH_BYTES", 1):
        save_checkpoint(tmp_path / "new/checkpoint", model)
        model.export(tmp_path / "export")
    assert_loads(tmp_path / "new/checkpoint", model)
    assert (tmp_path / "export/model.safetensors").exists()


@pytest.mark.parametrize(("code", "is_affected"), [(errno.EIO, stat.S_ISDIR), (errno.EINVAL, stat.S_ISREG)])
def test_other_failures_to_sync_still_fail_the_save(tmp_path, code, is_affected):
    with failing_sync(code, is_affected), pytest.raises(CheckpointError, match=os.strerror(code)):
        save_checkpoint(tmp_path / "checkpoint", wrapped(seed=1))
