"""Jobs that share a folder lose nothing, and one that is killed or suspended blocks nobody."""

import errno
import fcntl
import os
import shutil
import signal
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shardoffload import CheckpointError, ShardedOffloadModel, load_checkpoint, save_checkpoint, wait_for_save
from shardoffload.checkpoint import export, leases, load, manifest, save
from shardoffload.checkpoint.leases import FolderInUseError, lock_folder
from shardoffload.checkpoint.reader import Checkpoint
from shardoffload.cli import main
from tests.checkpoint.runs import listing
from tests.checkpoint.test_format import VERSION_1, fixture_model
from tests.ranks import CONTEXT, Ranks, run_on_ranks

DEADLINE_SECONDS = 120


def filled(value, model=None):
    """Every number in the model is `value`, so a mix of two saves would show."""
    model = model or ShardedOffloadModel(torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(2))))
    for parameter in model.parameters():
        parameter.detach().fill_(value)
    return model


def only_value(tensors):
    (value,) = {number for tensor in tensors for number in tensor.flatten().tolist()}
    return value


def loaded_value(folder, model=None):
    model = model or filled(-1)
    value = load_checkpoint(folder, model)
    assert only_value(each.whole() for each in model.parameters()) == value
    return value


def exported_value(folder):
    return only_value(tensor for path in folder.glob("*.safetensors") for tensor in load_file(path).values())


@contextmanager
def jobs(*calls):
    """Each call runs in a process of its own, as a job of one rank."""
    processes = [CONTEXT.Process(target=function, args=arguments) for function, *arguments in calls]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_jobs(*calls):
    with jobs(*calls) as processes:
        for process in processes:
            process.join(2 * DEADLINE_SECONDS)
        assert [process.exitcode for process in processes] == [0] * len(calls)


def saves_in_rounds(folder, job, barrier, rounds, keeps_distance):
    model = filled(0)
    with ExitStack() as stack:
        stack.callback(barrier.abort)
        if keeps_distance:
            no_locks = OSError(errno.ENOLCK, "No locks available")
            stack.enter_context(patch.object(leases, "_this_machine", lambda: f"{job:016x}"))
            stack.enter_context(patch.object(fcntl, "flock", side_effect=no_locks))
            stack.enter_context(patch.object(fcntl, "lockf", side_effect=no_locks))
        for number in range(rounds):
            value = 2 * number + job
            filled(value, model)
            barrier.wait()
            save_checkpoint(folder, model, extra=value, background=number % 4 >= 2 - job)
            wait_for_save()
            assert loaded_value(folder, model) // 2 == number  # The other job may still be saving.
            barrier.wait()
            assert loaded_value(folder, model) // 2 == number
        stack.pop_all()


@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("hosts", ["one host", "two hosts without locks"])
def test_two_jobs_save_and_load_at_once(tmp_path, rounds, hosts):
    barrier = CONTEXT.Barrier(2, timeout=DEADLINE_SECONDS)
    run_jobs(*((saves_in_rounds, tmp_path / "run", job, barrier, rounds, hosts != "one host") for job in range(2)))
    assert len(listing(tmp_path / "run")) == 2


def exports_in_rounds(root, job, barrier):
    model = filled(0)
    export.MAX_FILE_BYTES = 1100 if job else 1050
    for number in range(15):
        folder = root / str(number // 3)  # In some rounds it does not exist yet.
        filled(2 * number + job, model)
        barrier.wait()
        model.export(folder)
        barrier.wait()
        assert exported_value(folder) // 2 == number
        assert not [name for name in listing(folder) + listing(root) if name.startswith((".", "_"))]


def test_two_jobs_export_at_once(tmp_path):
    barrier = CONTEXT.Barrier(2, timeout=DEADLINE_SECONDS)
    run_jobs(*((exports_in_rounds, tmp_path, job, barrier) for job in range(2)))


def stands_still_with_a_worker(root, worker_pids):
    """It stops in the middle of a save, an export and a lock, having forked as a data loader does."""

    def fork_and_stop(*arguments, **keywords):
        worker = os.fork()
        if worker == 0:
            time.sleep(DEADLINE_SECONDS)
            os._exit(0)
        worker_pids.send(worker)
        os.kill(os.getpid(), signal.SIGSTOP)

    def write_and_export(*arguments, **keywords):
        written = write(*arguments, **keywords)
        with patch.object(export, "_write_split", fork_and_stop):
            model.export(root / "export")
        return written

    model = filled(1)
    write = save.write_safetensors
    with lock_folder(root / "export", 0), patch.object(save, "write_safetensors", write_and_export):
        save_checkpoint(root / "run", model, extra=1)


@pytest.mark.parametrize("fate", ["killed", "killed on another host", "suspended"])
def test_a_job_that_has_stopped_blocks_nobody_and_its_files_go(tmp_path, fate):
    (tmp_path / "export").mkdir()
    heard, announce = CONTEXT.Pipe(duplex=False)
    with jobs((stands_still_with_a_worker, tmp_path, announce)) as (job,), ExitStack() as stack:
        assert heard.poll(DEADLINE_SECONDS)
        stack.callback(os.kill, heard.recv(), signal.SIGKILL)
        if fate != "suspended":
            job.kill()
            stack.enter_context(patch.object(leases, "EXPIRY_SECONDS", 10**6))
        if fate == "killed on another host":
            stack.enter_context(patch.object(leases, "_this_machine", lambda: "0" * 16))
        if fate != "killed":
            stack.enter_context(patch.object(leases, "EXPIRY_SECONDS", 0.3))
        with lock_folder(tmp_path / "export", patience=DEADLINE_SECONDS):
            pass
        for path in tmp_path.rglob("*.lease") if fate != "killed" else ():
            os.utime(path, (0, 0))
        save_checkpoint(tmp_path / "run", filled(2), extra=2)
        filled(2).export(tmp_path / "export")
    assert loaded_value(tmp_path / "run") == exported_value(tmp_path / "export") == 2
    assert len(listing(tmp_path / "run")) == 2 and listing(tmp_path / "export") == ["model.safetensors"]


def test_a_live_holder_is_refused_or_waited_for_and_a_lease_from_the_future_expires(tmp_path):
    with patch.object(leases, "RENEWAL_SECONDS", 0.01), lock_folder(tmp_path, 0) as held:
        with pytest.raises(FolderInUseError, match="Another job is using"), lock_folder(tmp_path, 0):
            pass
        with lock_folder(tmp_path, DEADLINE_SECONDS, progress=held.release):
            pass
    stray = tmp_path / f".lock-{'0' * 16}-{'0' * 16}-1.lease"
    stray.touch()
    os.utime(stray, (2**33, 2**33))
    with patch.object(leases, "EXPIRY_SECONDS", 0.1), lock_folder(tmp_path, 0):
        assert not stray.exists()


@contextmanager
def once_before(owner, name, action):
    """Runs `action` just before the first call of a function."""
    original = getattr(owner, name)
    waiting = [action]

    def call(*arguments, **keywords):
        while waiting:
            waiting.pop()()
        return original(*arguments, **keywords)

    with patch.object(owner, name, call):
        yield
    assert not waiting


@pytest.mark.parametrize(("owner", "name"), [(save, "write_safetensors"), (manifest, "checksum"), (os, "replace")])
def test_a_save_that_was_taken_for_dead_fails_and_harms_nothing(tmp_path, owner, name):
    def take_over():
        with patch.object(leases, "EXPIRY_SECONDS", -(10**6)), patch.object(manifest, "Lease", Unbothered):
            save_checkpoint(tmp_path, filled(2), extra=2)

    class Unbothered(leases.Lease):
        def revoke_if_expired(self, other):
            return other != self.path and super().revoke_if_expired(other)

    with once_before(owner, name, take_over), pytest.raises(CheckpointError, match="has stood still"):
        save_checkpoint(tmp_path, filled(1), extra=1)
    assert loaded_value(tmp_path) == 2 and len(listing(tmp_path)) == 2


def test_an_export_that_was_taken_for_dead_fails_and_harms_nothing(tmp_path):
    def take_over():
        for path in tmp_path.glob("*.lease"):
            path.unlink()
        filled(2).export(tmp_path)

    with once_before(export, "make_folder", take_over), pytest.raises(CheckpointError, match="has stood still"):
        filled(1).export(tmp_path)
    assert exported_value(tmp_path) == 2 and listing(tmp_path) == ["model.safetensors"]


def saves(folder, value):
    save_checkpoint(folder, filled(value), extra=value)


def put_in_place(folder, other):
    """What another job's save does, with no ranks to talk to."""
    old = list(folder.glob("*.safetensors"))
    shutil.copytree(other, folder, dirs_exist_ok=True)
    for path in old:
        path.unlink()


def loads_while_replaced(root, moment):
    def replace():
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            put_in_place(root / "run", root / "next")
        torch.distributed.barrier()

    saves(root / "run", 1)
    saves(root / "next", 2)
    model = filled(-1)
    moments = {
        "opening": (Checkpoint, "verify_share"),
        "checking": (Checkpoint, "verify"),
        "copying": (load._Load, "apply"),
        # Rank 0 has opened the old one by then, and rank 1 opens the new.
        "between ranks": (Checkpoint, "held_open") if torch.distributed.get_rank() else (Checkpoint, "verify_share"),
    }
    owner, name = moments[moment]
    if moment == "between ranks" and torch.distributed.get_rank() == 0:
        opened = Checkpoint.held_open(root / "run")
        replace()
        with patch.object(Checkpoint, "held_open", side_effect=[opened, Checkpoint(root / "run")]):
            return loaded_value(root / "run", model)
    with once_before(owner, name, replace):
        return loaded_value(root / "run", model)


@pytest.mark.parametrize(("moment", "value"), [("opening", 2), ("between ranks", 2), ("checking", 1), ("copying", 1)])
def test_all_ranks_load_one_save_while_another_job_replaces_it(tmp_path, moment, value):
    assert run_on_ranks(2, loads_while_replaced, tmp_path, moment) == [value] * 2


def test_the_command_exports_one_save_while_another_job_replaces_it(tmp_path):
    run_on_ranks(2, saves, tmp_path / "run", 1)
    with once_before(Checkpoint, "read", lambda: saves(tmp_path / "run", 2)):
        main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    assert exported_value(tmp_path / "export") == 1


def test_loading_writes_nothing_and_leaves_nothing_open(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "read-only")
    os.utime(folder, (0, 0))
    folder.chmod(0o555)
    load_checkpoint(folder, fixture_model())
    assert folder.stat().st_mtime == 0  # This holds for root too, whom the mode does not stop.
    assert not [each for each in psutil.Process().memory_maps() if str(folder) in each.path]


def test_an_interrupted_wait_keeps_the_background_save_and_its_turn(tmp_path):
    release = threading.Event()
    with once_before(save, "write_safetensors", lambda: release.wait(DEADLINE_SECONDS)):
        save_checkpoint(tmp_path, filled(1), extra=1, background=True)
        written = save._unfinished[0]._written
        with patch.object(written, "wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            wait_for_save()
        release.set()
        assert loaded_value(tmp_path) == 1


def saves_with_others(folder, job):
    model = filled(0)
    for number in range(20):
        save_checkpoint(folder, filled(2 * number + job, model), extra=2 * number + job, background=number % 2 == 1)
        loaded_value(folder, model)


@pytest.mark.slow
def test_two_jobs_of_two_ranks(tmp_path):
    with closing(Ranks(2)) as first, closing(Ranks(2)) as second:
        first.start(saves_with_others, tmp_path, 0)
        second.start(saves_with_others, tmp_path, 1)
        first.results()
        second.results()
    assert loaded_value(tmp_path) in (38, 39) and len(listing(tmp_path)) == 3
