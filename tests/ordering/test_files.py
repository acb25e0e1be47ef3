"""The threads that write to disk are waited for."""

import threading
from unittest.mock import patch

import psutil
import torch

from shardoffload import load_checkpoint, save_checkpoint
from shardoffload.checkpoint import save
from shardoffload.memory import Event, Slab, window
from shardoffload.memory.disk import Scratch
from shardoffload.memory.slabs import ALL, DiskStorage
from shardoffload.meter import Meter
from tests.ordering.support import on_strict_ranks
from tests.ordering.threads import LateExecutor, starting_when_joined
from tests.ordering.training import ShardedRun, layers
from tests.ranks import DEADLINE_SECONDS

MIB = 2**20


def test_a_slow_disk_does_not_overfill_the_window(tmp_path):
    with patch.object(window, "ThreadPoolExecutor", LateExecutor):
        scratch = Scratch(tmp_path, 16 * MIB, 6 * MIB)
    for storage in [DiskStorage(scratch, 2 * MIB, torch.uint8) for _ in range(8)]:
        storage.view(ALL, read_ahead=False).fill_(1)
        mappings = psutil.Process().memory_maps()
        assert sum(each.rss for each in mappings if each.path.startswith(str(tmp_path))) <= 6 * MIB


def save_lazily(folder, model, extra):
    """Starts a background save that writes only when it is waited for, and ends only when it is joined."""
    with starting_when_joined("shardoffload-save") as threads:
        save_checkpoint(folder, model, extra=extra, background=True)
    (thread,) = threads
    written = save._unfinished[-1]._written
    joined = threading.Event()
    join = thread.join

    def start_and_wait():
        threading.Thread.start(thread)
        assert threading.Event.wait(written, DEADLINE_SECONDS)

    def set_and_pause():
        threading.Event.set(written)
        assert joined.wait(DEADLINE_SECONDS)

    def resume_and_join():
        joined.set()
        join()

    written.wait = start_and_wait
    written.set = set_and_pause
    thread.join = resume_and_join
    return thread


@on_strict_ranks(1)
def test_a_load_follows_a_background_save(tmp_path):
    model = ShardedRun(layers(1)).model
    thread = save_lazily(tmp_path, model, "saved")
    assert load_checkpoint(tmp_path, model) == "saved"
    assert not thread.is_alive()


@on_strict_ranks(1)
def test_the_main_thread_publishes_a_background_save_only_once_it_is_written(tmp_path):
    """That falls to the main thread when the other ranks' receipts come late."""
    model = ShardedRun(layers(1)).model
    with patch.object(save._BackgroundSave, "_await_outcomes", return_value=None):
        save_lazily(tmp_path, model, "saved")
        assert load_checkpoint(tmp_path, model) == "saved"


@on_strict_ranks(1)
def test_a_background_save_does_not_overtake_the_next_save(tmp_path):
    model = ShardedRun(layers(1)).model
    save_lazily(tmp_path, model, "older")
    save_checkpoint(tmp_path, model, extra="newer")
    assert load_checkpoint(tmp_path, model) == "newer"


@on_strict_ranks(1)
def test_no_thread_renews_a_lease_after_its_save(tmp_path):
    with starting_when_joined("shardoffload-lease") as threads:
        save_checkpoint(tmp_path, ShardedRun(layers(1)).model)
    assert threads
    assert all(thread.ident and not thread.is_alive() for thread in threads)


def test_a_slab_on_disk_is_discarded_only_after_its_last_reader(tmp_path):
    nbytes = 2**16
    scratch = Scratch(tmp_path, 2 * nbytes, nbytes)
    slab, other = (Slab(DiskStorage(scratch, nbytes, torch.uint8), "grads", Meter()) for _ in range(2))
    slab.write().fill_(7)
    other.write().fill_(1)  # The window has room for one, so the first is written out.
    seen = []

    class LateReader(Event):
        def synchronize(self):
            seen.append(slab.storage.view(ALL, read_ahead=False).unique().tolist())

    slab.read_until(LateReader(), reader="an update")
    assert slab.discard()
    slab.write()
    assert seen == [[7]]
