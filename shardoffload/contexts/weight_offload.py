"""Keeps a plain model's weights on the host, and lends them to the device around their use."""

from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardoffload.buckets import DeviceLike
from shardoffload.contexts.blocks import lay_out_blocks
from shardoffload.contexts.hook_context import HookContext
from shardoffload.contexts.host_copy import HostCopy
from shardoffload.contexts.plain_model import (
    Signature,
    are_already_offloaded,
    move_buffers,
    reading_through,
    require_plain,
)
from shardoffload.memory import Device
from shardoffload.meter import Meter
from shardoffload.offload.activations import SavedTensorOffloadContext
from shardoffload.offload.arguments import moved_to
from shardoffload.offload.engine import Engine
from shardoffload.offload.plain_tensors import shared_device
from shardoffload.plan import ClassesOrNames, find_units, lay_out

Strategy = Literal["block", "module"]


class ForwardBackwardOffloadHookContext(HookContext):
    """Weights rest on the CPU, and are on `device` only around their own forward and backward.

    Parameters keep their identity and get an ordinary `.grad` on the CPU, so any optimizer steps them.

    Args:
        model: a plain model. Its inputs are moved to `device`, and its buffers stay there until exit.
        device: where forward and backward run. Default: the GPU if there is one, else the CPU.
        no_split_module_classes: classes or class names to treat as leaves.
        enable: with `False`, the context does nothing.
        num_block: how many groups of about equal bytes the "block" strategy makes.
        strategy: "module" moves one leaf at a time, and "block" one group of consecutive leaves.
        with_backward_hook: log each move, for debugging.
    """

    def __init__(
        self,
        model: nn.Module,
        device: Device | DeviceLike = None,
        no_split_module_classes: ClassesOrNames | None = None,
        enable: bool = True,
        num_block: int = 2,
        strategy: Strategy = "block",
        with_backward_hook: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected an nn.Module to offload, not {type(model).__name__}.")
        if strategy not in ("block", "module"):
            raise ValueError(f"strategy={strategy!r} is not known. Choose 'block' or 'module'.")
        if not isinstance(num_block, int) or num_block < 1:
            raise ValueError(f"num_block={num_block!r} is not a whole number of at least 1.")
        self._model, self._enable, self._log_moves = model, enable, with_backward_hook
        self._device = shared_device(device if enable else "cpu")
        self._no_split, self._num_block, self._strategy = no_split_module_classes or (), num_block, strategy
        self._planned_for: Signature | None = None
        self._moves: list[ExitStack] = []  # of the arguments of each call in progress

    def _install(self, undo: ExitStack) -> None:
        if not self._enable or are_already_offloaded(modules := list(self._model.modules())):
            return
        if not self._is_as_planned():
            require_plain(self._model)
            if not all(parameter.is_cpu for parameter in self._model.parameters()):
                self._model.cpu()
            self._plan()
        undo.callback(move_buffers, self._model, torch.device("cpu"))
        move_buffers(self._model, self._device.torch_device)
        undo.enter_context(self._model.register_forward_pre_hook(self._move_inputs, with_kwargs=True, prepend=True))
        undo.enter_context(self._model.register_forward_hook(self._return_inputs, always_call=True))
        undo.callback(self._moves.clear)
        undo.enter_context(reading_through(self._borrow, modules))
        undo.callback(self._engine.detach)
        self._engine.attach(self._model, self._require_unchanged)

    def _plan(self) -> None:
        """An engine outlives the entry that made it, because it has learnt the order to prefetch in."""
        units = find_units(self._model, self._no_split, whole_up_to=0)
        if self._strategy == "module":
            layout, resident = lay_out(self._model, [[unit] for unit in units]), list[int]()
        else:
            layout, resident = lay_out_blocks(self._model, units, self._num_block)
        host = HostCopy(self._model, layout, self._device, self._log_moves)
        self._engine = Engine(self._model, layout, host, host, host, Meter(), resident=resident)
        self._places = {
            id(self._model.get_parameter(member.name)): (bucket.index, position)
            for bucket in layout.buckets
            for position, member in enumerate(bucket.members)
        }
        self._planned_for = Signature(self._model)

    def _is_as_planned(self) -> bool:
        return self._planned_for is not None and self._planned_for.still_holds()

    def _require_unchanged(self) -> None:
        if not self._is_as_planned():
            raise RuntimeError(
                "Parameters were added, replaced, moved or cast inside the offload context. "
                "Leave the context to do that, then enter it again."
            )

    def _move_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._moves.append(ExitStack())
        return self._moves[-1].enter_context(moved_to(self._device.torch_device, (args, kwargs)))

    def _return_inputs(self, *_: Any) -> None:
        if self._moves:
            self._moves.pop().close()

    def _borrow(self, parameter: Tensor | None) -> Tensor | None:
        if (place := self._places.get(id(parameter))) and self._engine.in_a_call:
            return self._engine.borrow(*place)
        return parameter


class ModelOffloadHookContext(HookContext):
    """`ForwardBackwardOffloadHookContext`, which documents the arguments, and `SavedTensorOffloadContext`."""

    def __init__(
        self,
        model: nn.Module,
        no_split_module_classes: ClassesOrNames | None = None,
        num_block: int = 2,
        enable: bool = True,
        device: Device | DeviceLike = None,
        strategy: Strategy = "block",
        with_backward_hook: bool = False,
    ) -> None:
        super().__init__()
        weights = ForwardBackwardOffloadHookContext(
            model, device, no_split_module_classes, enable, num_block, strategy, with_backward_hook
        )
        self._parts = (SavedTensorOffloadContext(device=device), weights) if enable else ()

    def _install(self, undo: ExitStack) -> None:
        for part in self._parts:
            undo.enter_context(part)
