"""The engine's source of weights and sink of gradients, when both are a plain model's own, on the host."""

import logging
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.buckets import GradBucket
from shardoffload.memory import Device, Event, Transfers
from shardoffload.memory.forks import pages_shared_with_forks
from shardoffload.memory.pages import anonymous_pages, pinned, tensor_over
from shardoffload.offload.interfaces import Arrival
from shardoffload.offload.plain_tensors import is_plain_on, laid_out_like
from shardoffload.offload.versions import VersionCounters
from shardoffload.plan import Layout

_log = logging.getLogger("shardoffload")

# By address. The parameters keep these alive, so a later context finds them already flat and pinned.
_flattened: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class _Land(torch.autograd.Function):
    """Stands between parameters and their loan, and holds gradients back until their copy is complete."""

    @staticmethod
    def forward(ctx: Any, downloads: list[Event], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.downloads, ctx.parameters = downloads, parameters
        anchors = tuple(parameter.detach() for parameter in parameters)
        ctx.mark_non_differentiable(*(anchors[at] for at, each in enumerate(parameters) if not each.requires_grad))
        return anchors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for download in ctx.downloads:
            download.synchronize()
        for parameter, gradient in zip(ctx.parameters, gradients, strict=True):
            if gradient is None:
                torch_private.skip_hooks_without_a_gradient(parameter)
        return None, *gradients


class HostCopy:
    """Parameters stay ordinary ones, and autograd itself accumulates their gradients and calls their hooks."""

    can_wait = False
    worth_sending = 0

    def __init__(self, model: nn.Module, layout: Layout, device: Device, log_moves: bool) -> None:
        self._layout, self._device, self._log_moves = layout, device, log_moves
        self._parameters = [[model.get_parameter(member.name) for member in each.members] for each in layout.buckets]
        self._versions = list(map(VersionCounters, self._parameters))
        self._uploads, self._downloads = device.new_stream(), Transfers(device)
        self._last_download: list[list[Event]] = [[] for _ in layout.buckets]
        self._early_anchors: dict[int, Sequence[Tensor]] = {}
        self.module_name = ""

    # The source of weights

    def in_place(self, bucket: int) -> bool:
        return not self._device.accelerator

    def escaped_while_updating(self) -> list[int]:
        return []

    def edition(self, bucket: int) -> object:
        return object()  # Fused optimizers, and writes through `.data`, leave no trace.

    def versions(self, bucket: int) -> VersionCounters:
        return self._versions[bucket]

    def keep_write(self, bucket: int, position: int, values: Tensor, count: int) -> None:
        if not self.in_place(bucket):  # This copy waits for compute, and so for the upload that it overwrites.
            self._parameters[bucket][position].data.copy_(values)

    def fetch(self, bucket: int) -> Arrival:
        layout, parameters = self._layout.buckets[bucket], self._parameters[bucket]
        self._report("weights", bucket, self._device.torch_device)
        if self.in_place(bucket):
            return Arrival(torch.empty(0), Event(), lambda: [parameter.detach() for parameter in parameters])
        resting, flat = self._resting(bucket), self._device.empty(layout.size, layout.dtype)
        self._uploads.wait_for_compute()
        self._uploads.copy(flat, resting)
        arrival = Arrival(flat, self._uploads.record_event(), partial(self._views, bucket, flat))
        if not torch_private.in_backward():
            # Autograd runs the newest nodes first. Made at prefetch, before the preceding unit's nodes,
            # this one waits for its download only after that unit's backward has run beside it.
            self._early_anchors[bucket] = self.anchors(bucket)
        return arrival

    def _resting(self, bucket: int) -> Tensor:
        """The pinned buffer that the parameters lie in. Assigning to `.data` takes one out, so it is checked."""
        layout, parameters = self._layout.buckets[bucket], self._parameters[bucket]
        members = zip(parameters, layout.members, strict=True)
        starts = {each.data_ptr() - member.offset * each.itemsize for each, member in members if each.numel()}
        flat = _flattened.get(starts.pop()) if len(starts) == 1 else None
        if flat is not None and (flat.numel(), flat.dtype) == (layout.size, layout.dtype):
            return flat
        return self._flatten(bucket)

    @torch.inference_mode(False)
    def _flatten(self, bucket: int) -> Tensor:
        layout, parameters = self._layout.buckets[bucket], self._parameters[bucket]
        nbytes = layout.size * layout.dtype.itemsize
        pages = pages_shared_with_forks(nbytes) if self._device.pin else anonymous_pages(nbytes)
        flat = tensor_over(pages, layout.size, layout.dtype, pinned(pages, self._device.pin))
        for parameter, view in zip(parameters, self._views(bucket, flat), strict=True):
            # DLPack gives each a storage object of its own, so that savers do not take them for tied.
            parameter.data = torch.from_dlpack(view.copy_(parameter.detach()))
        _flattened[flat.data_ptr()] = flat
        return flat

    def _views(self, bucket: int, flat: Tensor) -> list[Tensor]:
        members = zip(self._parameters[bucket], self._layout.buckets[bucket].members, strict=True)
        return [laid_out_like(parameter, flat, member.offset) for parameter, member in members]

    # The sink of gradients

    def anchors(self, bucket: int) -> Sequence[Tensor]:
        if bucket in self._early_anchors:
            return self._early_anchors.pop(bucket)  # Loans that shared a node would add up unfinished copies.
        with torch.inference_mode(False), torch.enable_grad():
            return _Land.apply(self._last_download[bucket], *self._parameters[bucket])

    def expect_gradients(self) -> None: ...

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        self._report("gradients", bucket, "cpu")
        layout, arrived = self._layout.buckets[bucket], gradients.checked_in
        if not all(is_plain_on(self._device, each) for each in arrived.values()):
            return {position: gradient.cpu() for position, gradient in arrived.items()}
        views = self._views(bucket, self._device.host_pool.empty(layout.size, layout.dtype))
        landing = {position: views[position] for position in arrived}  # Autograd adopts these as `.grad`.
        copied = self._downloads.download(list(landing.values()), list(arrived.values()), keep=1)
        self._last_download[bucket][:] = [copied]
        return landing

    def make_room(self) -> None:
        self._downloads.let_go()

    # Passes

    def enter(self, phase: str) -> None: ...

    def leave(self, failure: str | None = None) -> None:
        """Once no copy is in flight, an optimizer may write the weights."""
        self._early_anchors.clear()
        self.make_room()
        self._downloads.stream.record_event().synchronize()
        self._uploads.record_event().synchronize()

    def _report(self, what: str, bucket: int, destination: object) -> None:
        if self._log_moves:  # As a warning, it shows without any logging setup.
            names = [member.name for member in self._layout.buckets[bucket].members]
            phase = "backward" if torch_private.in_backward() else "forward"
            _log.warning("shardoffload: %s: %s of %s to %s go to %s", phase, what, names[0], names[-1], destination)
