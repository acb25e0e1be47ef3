"""Arithmetic on the device, over state that rests on the host."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from shardoffload.memory.device import Device, Event
from shardoffload.memory.sweeps import Access, Sweep, Tile
from shardoffload.plan.costs import STREAMING_STREAMS
from shardoffload.plan.layout import ALIGNMENT


class Streamer:
    """Owns a few side streams and a device buffer for each. Any thread may use it.

    The streams take tiles in turn, so one tile goes up while another is computed and a third comes down. A buffer is
    used by its own stream alone, so reusing it needs no wait.
    """

    def __init__(self, device: Device, buffer_bytes: int) -> None:
        self._device = device
        self._buffer_bytes = buffer_bytes
        self._lock = device.cores.new_condition()
        self._streams = [device.new_stream() for _ in range(STREAMING_STREAMS)]
        buffers = [device.empty(buffer_bytes, torch.uint8) for _ in self._streams]
        for stream in self._streams:
            stream.wait_for_compute()
        self._turns = cycle(zip(self._streams, buffers, strict=True))

    def tile_elements(self, sweep: Sweep) -> int:
        """As many as a buffer has room for."""
        per_element = sum(slab.dtype.itemsize for slab, _ in sweep.operands if slab.tier != "device")
        return max(self._buffer_bytes // per_element // ALIGNMENT * ALIGNMENT, 1)

    def issue(
        self, sweep: Sweep, tile: Tile, before_copies: Sequence[Event] = (), before_kernel: Sequence[Event] = ()
    ) -> tuple[Any, Event]:
        """Queues one tile's uploads, kernel and downloads. Returns what the kernel does, and the end of it all."""
        resting = sweep.views(tile)
        results = []

        def copy_and_compute(buffer: Tensor) -> None:
            for event in before_copies:
                event.wait()
            on_device = self._stage(sweep, resting, buffer)
            staged = [
                (access, there, here)
                for (_, access), there, here in zip(sweep.operands, resting, on_device, strict=True)
                if here is not there
            ]
            for access, there, here in staged:
                if Access.READ in access:
                    here.copy_(there, non_blocking=True)
            for event in before_kernel:
                event.wait()
            with self._device.one_kernel(sweep.nbytes(tile)):
                results.append(sweep.kernel(tile)(*on_device))
            for access, there, here in staged:
                if Access.WRITE in access:
                    there.copy_(here, non_blocking=True)

        with self._lock:
            stream, buffer = next(self._turns)
            try:
                stream.run(lambda: copy_and_compute(buffer))
            except BaseException:
                stream.record_event().synchronize()  # The caller gets no event for the copies that have started.
                raise
            return results[0], stream.record_event()

    def record_all(self) -> list[Event]:
        """The end of all tiles that have been issued."""
        return [stream.record_event() for stream in self._streams]

    def _stage(self, sweep: Sweep, resting: list[Tensor], buffer: Tensor) -> list[Tensor]:
        """Gives each operand that is not on the device a range of the buffer."""
        room = self.tile_elements(sweep)
        on_device = []
        start = 0
        for (slab, _), values in zip(sweep.operands, resting, strict=True):
            if slab.tier == "device":
                on_device.append(values)
                continue
            on_device.append(buffer[start : start + values.nbytes].view(values.dtype))
            start += room * values.itemsize
        return on_device
