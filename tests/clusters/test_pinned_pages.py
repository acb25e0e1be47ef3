"""Pinning against a stand-in for CUDA's runtime, and pinned weights in real forks. tests/gpu has the real runtime."""

import gc
import mmap
import multiprocessing
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardoffload import ForwardBackwardOffloadHookContext, MemoryBudgetError, RankError, ShardedOffloadModel
from shardoffload.memory import forks, pages
from shardoffload.memory.pinning import pin_for_cuda
from shardoffload.testing import SimulatedDevice
from tests.ranks import run_on_ranks

PAGE = mmap.PAGESIZE
WIDTH = 512


class Runtime:
    """Registers up to `room` bytes. Like CUDA, it reports a failure again at the next kernel's launch."""

    def __init__(self, room):
        self.room = room
        self.ranges = {}
        self.last_error = 0

    def cudaHostRegister(self, address, nbytes, flags):
        if sum(self.ranges.values()) + nbytes > self.room:
            self.last_error = 2
            return 2
        self.ranges[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):
        del self.ranges[address]
        return 0

    def launch(self, *_, **__):
        if self.last_error:
            self.last_error = 0
            raise RuntimeError("CUDA error: out of memory")

    def pin(self, tensor):
        return pin_for_cuda(tensor, torch.device("cuda", 0))


@contextmanager
def cuda_runtime(room, at_once):
    runtime = Runtime(room)
    with (
        patch.multiple(torch.cuda, cudart=lambda: runtime, device=nullcontext, synchronize=lambda: None),
        patch.object(torch, "ones", runtime.launch),
        patch.object(pages, "MOST_BYTES_PINNED_AT_ONCE", at_once),
    ):
        yield runtime


def test_a_huge_range_is_pinned_in_pieces_that_end_with_a_region():
    with cuda_runtime(room=99 * PAGE, at_once=4 * PAGE) as runtime:
        regions = [count * PAGE for count in (1, 2, 2, 2, 5, 1)]
        unpin = pages.pinned(pages.anonymous_pages(sum(regions)), runtime.pin, regions)
        assert [nbytes // PAGE for nbytes in runtime.ranges.values()] == [3, 4, 5, 1]
        unpin()
        assert not runtime.ranges


def test_a_failure_leaves_nothing_pinned_and_no_error_for_the_next_kernel():
    with cuda_runtime(room=2 * PAGE, at_once=PAGE) as runtime:
        with pytest.raises(MemoryBudgetError, match="pin_memory=False"):
            pages.pinned(pages.anonymous_pages(3 * PAGE), runtime.pin, [PAGE] * 3)
        assert not runtime.ranges
        runtime.launch()


def pinning_device(pin, **keywords):
    device = SimulatedDevice(**keywords)
    device.pin = pin
    return device


def blocks():
    return nn.Sequential(*(nn.Linear(33, 33) for _ in range(4)))


def shared_weights_in_pieces():
    pieces = []

    def pin(piece):
        pieces.append(range(piece.data_ptr(), piece.data_ptr() + piece.nbytes))
        return lambda: None

    device = pinning_device(pin, peer_access=False)
    with patch.object(pages, "MOST_BYTES_PINNED_AT_ONCE", PAGE):
        model = ShardedOffloadModel(blocks(), device=device, no_split_module_classes=[nn.Linear])
    buckets = [shard.weights.shared.values for shard in model._sharded.shards]
    homes = {next(each for each in pieces if bucket.data_ptr() in each): bucket for bucket in buckets}
    assert len(homes) == 4
    for piece, bucket in homes.items():
        assert piece.start % PAGE == 0
        assert bucket.data_ptr() + bucket.nbytes <= piece.stop


def test_no_bucket_of_shared_weights_spans_two_pieces():
    run_on_ranks(2, shared_weights_in_pieces)


def cannot_pin_on_one_rank():
    def pin(_):
        if dist.get_rank():
            raise MemoryBudgetError("CUDA could not pin")
        return lambda: None

    module = blocks()
    with pytest.raises((MemoryBudgetError, RankError), match="CUDA could not pin"):
        ShardedOffloadModel(module, device=pinning_device(pin, peer_access=False))
    ShardedOffloadModel(module, device=pinning_device(None, peer_access=False))


def test_all_ranks_hear_that_one_could_not_pin_and_can_retry_without():
    run_on_ranks(2, cannot_pin_on_one_rank)


@contextmanager
def forked(function):
    """Forks now. Yields a call that runs `function` in the child, and returns its result."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(theirs.recv() or function()))
    child.start()

    def result():
        ours.send(None)
        assert ours.poll(60)
        return ours.recv()

    try:
        yield result
    finally:
        child.kill()
        child.join()


def offloaded_model():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.ones_(model.weight)
    with ForwardBackwardOffloadHookContext(model, device=pinning_device(lambda _: lambda: None)), torch.no_grad():
        model(torch.ones(WIDTH))
    return model


def anonymous_bytes_at(address):
    """What this process holds, apart from any file, in the mapping that contains `address`."""
    mappings = psutil.Process().memory_maps(grouped=False)
    bounds = ([int(each, 16) for each in mapping.addr.split("-")] for mapping in mappings)
    return next(each.anonymous for each, (start, end) in zip(mappings, bounds, strict=True) if start <= address < end)


def worker_reads_weights():
    weight = offloaded_model().weight.detach()
    with forked(lambda: (weight.min().item(), anonymous_bytes_at(weight.data_ptr()))) as in_worker:
        weight.add_(1)
        assert in_worker() == (2, 0)


def test_a_worker_reads_the_weights_and_has_no_copy_of_them():
    run_on_ranks(1, worker_reads_weights)


def worker_writes_weights():
    weight = offloaded_model().weight.detach()

    def write_and_fork_again():
        weight.mul_(5)
        with forked(lambda: weight.min().item()) as in_grandchild:
            return in_grandchild()

    with forked(write_and_fork_again) as in_worker:
        assert in_worker() == 5
    assert weight.max() == 1


def test_a_workers_writes_stay_its_own():
    run_on_ranks(1, worker_writes_weights)


def worker_outlives_the_weights():
    models = [offloaded_model()]
    with forked(lambda: models[0].weight.min().item()) as in_worker:
        models.clear()
        gc.collect()
        assert in_worker() == 1


def test_a_worker_keeps_the_weights_that_its_parent_drops():
    run_on_ranks(1, worker_outlives_the_weights)


def memory_files():
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path for path in links if "shardoffload-weights" in str(path.readlink())]


def takes_and_drops_pages():
    gc.collect()
    before = set(memory_files())
    held = [forks.pages_shared_with_forks(16 * PAGE) for _ in range(50)]
    (file,) = set(memory_files()) - before
    assert file.stat().st_blocks * 512 >= 50 * 16 * PAGE
    del held[1:]
    assert file.stat().st_blocks * 512 < 25 * 16 * PAGE
    held.clear()
    assert set(memory_files()) == before


def test_shared_pages_take_one_descriptor_and_go_back_to_the_system():
    run_on_ranks(1, takes_and_drops_pages)
