"""Keeps a plain model's weights on the host, and lends them to the device around their use."""

from collections import UserDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.buckets import DeviceLike
from shardoffload.contexts.blocks import lay_out_blocks
from shardoffload.contexts.hook_context import HookContext
from shardoffload.contexts.host_copy import HostCopy
from shardoffload.contexts.module_hooks import moved
from shardoffload.memory import Device
from shardoffload.meter import Meter
from shardoffload.offload.activations import SavedTensorOffloadContext
from shardoffload.offload.downloads import shared_device
from shardoffload.offload.engine import Engine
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
        self._planned_for: list[tuple] | None = None

    def _install(self, undo: ExitStack) -> None:
        if not self._enable or _is_already_offloaded(self._model):
            return
        _require_plain(self._model)
        if not all(parameter.is_cpu for parameter in self._model.parameters()):
            self._model.cpu()
        if self._planned_for != (present := _signature(self._model)):
            self._plan()
            self._planned_for = present
        undo.callback(_move_buffers, self._model, torch.device("cpu"))
        _move_buffers(self._model, self._device.torch_device)
        undo.enter_context(self._model.register_forward_pre_hook(self._move_inputs, with_kwargs=True, prepend=True))
        for module in self._model.modules():
            undo.callback(torch_private.set_parameter_slots, module, slots := torch_private.parameter_slots(module))
            torch_private.set_parameter_slots(module, _Borrowing(slots, self._borrow))
        undo.callback(self._engine.detach)
        self._engine.attach()

    def _plan(self) -> None:
        """An engine outlives the entry that made it, because it has learnt the order to prefetch in."""
        units = find_units(self._model, self._no_split, whole_up_to=0)
        if self._strategy == "module":
            layout, resident = lay_out(self._model, [[unit] for unit in units]), list[int]()
        else:
            layout, resident = lay_out_blocks(self._model, units, self._num_block)
        host = HostCopy(self._model, layout, self._device, self._log_moves)
        self._engine = Engine(self._model, layout, host, host, host, Meter(), resident=resident)
        self._engine.before_forward = self._require_unchanged
        self._engine.expect_the_models_order()
        self._places: dict[Tensor, tuple[int, int]] = {
            self._model.get_parameter(member.name): (bucket.index, position)
            for bucket in layout.buckets
            for position, member in enumerate(bucket.members)
        }

    def _require_unchanged(self) -> None:
        if _signature(self._model) != self._planned_for:
            raise RuntimeError(
                "Parameters were added, replaced, moved or cast inside the offload context. "
                "Leave the context to do that, then enter it again."
            )

    def _move_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return moved((args, kwargs), self._device.torch_device)

    def _borrow(self, parameter: Tensor | None) -> Tensor | None:
        if self._engine.in_a_call and parameter in self._places:
            return self._engine.borrow(*self._places[parameter])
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


class _Borrowing(UserDict):
    """A module's parameters, which fetch a weight that is read without calling its module."""

    def __init__(self, slots: dict[str, Any], borrow: Callable[[Any], Any]) -> None:
        self.data, self._borrow = slots, borrow

    def __getitem__(self, key: str) -> Any:
        return self._borrow(self.data[key])

    def items(self) -> Any:
        return self.data.items()  # Listing the parameters is no reason to fetch them all.

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError("Leave the offload context before copying or pickling a model, or save its state_dict().")


def _is_already_offloaded(model: nn.Module) -> bool:
    """The outermost context on a model is in charge of it."""
    taken = {isinstance(torch_private.parameter_slots(module), _Borrowing) for module in model.modules()}
    if len(taken) > 1:
        raise ValueError("Part of this model is inside another offload context. Enter the whole model's first.")
    return taken.pop()


def _require_plain(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.layout != torch.strided:
            raise ValueError(
                f"'{name}' is not a plain, dense nn.Parameter with values, so it cannot be offloaded. Load a lazy "
                "or meta model first. A ShardedOffloadModel offloads by itself: see its `placement`."
            )


def _signature(model: nn.Module) -> list[tuple]:
    named = model.named_parameters(remove_duplicate=False)
    return [(name, id(each), each.shape, each.dtype, each.device) for name, each in named]


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    copies = {buffer: buffer.to(device) for buffer in model.buffers() if buffer.device != device}
    for owner in model.modules() if copies else ():
        for key, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, key, copies.get(buffer, buffer))
