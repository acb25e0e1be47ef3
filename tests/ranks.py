"""Real rank processes that tests share: `run_on_ranks(2, function, *arguments)`.

The strict simulated device cannot be taken out of a process again, so `run_on_strict_ranks` has processes of its own.
"""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardoffload.testing import SimulatedDevice

DEADLINE_SECONDS = 180

# Ranks fork from a server that has paid for the imports once, so replacing them costs little.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "transformers.modeling_utils"])


def _serve(rank, size, rendezvous, connection, strict):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    if strict:
        SimulatedDevice(strict=True)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=size)
    gc.freeze()
    while True:
        try:
            function, arguments, keywords = connection.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            if strict:
                SimulatedDevice(strict=True)  # The last test's capacity must not limit this one.
            result = function(*arguments, **keywords)
            if strict:
                torch.sim.synchronize()  # It raises what this test left behind, such as a free that came too early.
            connection.send((True, result))
        except (Exception, pytest.fail.Exception):
            connection.send((False, traceback.format_exc()))


class Ranks:
    """`size` processes in one gloo group. A file is their rendezvous, so xdist workers never collide."""

    def __init__(self, size, strict=False):
        self._directory = tempfile.TemporaryDirectory()
        rendezvous = Path(self._directory.name) / "rendezvous"
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, size, rendezvous, theirs, strict))
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def start(self, function, *arguments, **keywords):
        for connection in self.connections:
            connection.send((function, arguments, keywords))

    def results(self):
        deadline = time.monotonic() + DEADLINE_SECONDS
        results = {}
        while waiting := [each for each in self.connections if each not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self.connections.index(each) for each in waiting]} missed the deadline"
            for connection in ready:
                succeeded, results[connection] = connection.recv()
                assert succeeded, f"rank {self.connections.index(connection)}:\n{results[connection]}"
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self._directory.cleanup()


_shared = {}


def run_on_ranks(size, function, *arguments, **keywords):
    """Calls a module-level function on `size` ranks, and returns their results in rank order."""
    return _run_on_shared_ranks(size, False, function, arguments, keywords)


def run_on_strict_ranks(size, function, *arguments, **keywords):
    """Like `run_on_ranks`, in processes that have the device type "sim". Results must hold no sim tensors."""
    return _run_on_shared_ranks(size, True, function, arguments, keywords)


def _run_on_shared_ranks(size, strict, function, arguments, keywords):
    if (size, strict) not in _shared:
        _shared[size, strict] = Ranks(size, strict)
    ranks = _shared[size, strict]
    try:
        ranks.start(function, *arguments, **keywords)
        return ranks.results()
    except BaseException:
        _shared.pop((size, strict)).close()  # After a failure the ranks may be out of step.
        raise


def close_shared_ranks():
    while _shared:
        _shared.popitem()[1].close()
