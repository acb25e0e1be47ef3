"""Puts plain tensors in a module's parameter slots for a while, and catches their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.plan import BucketLayout

Receive = Callable[[dict[int, Tensor]], dict[int, Tensor]]  # gradients by position

_requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]  # quicker than a subclass's property

WRITTEN_IN_A_PASS = (
    "was written inside a forward or backward, where each rank has only a passing copy. "
    "Change weights between steps, inside summon_full_params() if whole tensors are needed."
)


class Slot(NamedTuple):
    """A place where a module holds a member of a bucket."""

    holder: dict[str, Any]
    key: str
    position: int
    parameter: Tensor


def slots_of(model: nn.Module, bucket: BucketLayout) -> list[Slot]:
    slots = []
    for position, member in enumerate(bucket.members):
        for owner, _, key in (name.rpartition(".") for name in member.names):
            holder = torch_private.parameter_slots(model.get_submodule(owner))
            slots.append(Slot(holder, key, position, holder[key]))
    return slots


class _Lent(nn.Parameter):
    """A plain parameter, except that a write through `.data` cannot slip past the version counter."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # `module.to()` assigns even when it has nothing to change.
            raise RuntimeError(f"A weight {WRITTEN_IN_A_PASS}")


class _Lend(torch.autograd.Function):
    """One node for a whole bucket, so backward calls once, when all of its gradients are done."""

    takes_sharded_parameters = True

    @staticmethod
    def forward(
        ctx: Any, receive: Receive, stamps: Sequence[Tensor], weights: dict[int, Tensor], *anchors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.receive = receive
        ctx.lent_stamps = stamps
        ctx.positions = list(weights)
        ctx.anchors = anchors
        return tuple(weights.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        members = zip(ctx.positions, gradients, ctx.anchors, ctx.next_functions, strict=True)
        with torch_private.without_torch_function():
            # Leaves out what `backward(inputs=...)` did not ask for, and what was frozen since forward.
            wanted = {
                position: gradient
                for position, gradient, anchor, (node, _) in members
                if gradient is not None and _requires_grad(anchor) and torch_private.will_run_in_this_backward(node)
            }
        passed_on = ctx.receive(wanted)
        return None, None, None, *map(passed_on.get, ctx.positions)


def member_behind(node: Any, output: int) -> int | None:
    """If an autograd node's output is a lent weight, a number that is the same for all loans of that weight."""
    stamps = getattr(node, "lent_stamps", None)
    return None if stamps is None else id(stamps[node.positions[output]])


class Loan:
    def __init__(
        self,
        views: Sequence[Tensor],
        stamps: Sequence[Tensor],
        anchors: Sequence[Tensor],
        slots: Sequence[Slot],
        receive: Receive,
    ) -> None:
        # Like a parameter, a lent weight requires grad even if the mode it was lent in records nothing.
        with torch.inference_mode(False), torch.enable_grad(), torch_private.without_torch_function():
            self.weights = list(map(torch_private.sharing_version, stamps, views))
            if trainable := {at: self.weights[at] for at, anchor in enumerate(anchors) if _requires_grad(anchor)}:
                tracked = _Lend.apply(receive, stamps, trainable, *(anchors[at] for at in trainable))
                for at, weight in zip(trainable, tracked, strict=True):
                    self.weights[at] = weight
        self._slots, self._versions = slots, list(map(torch_private.version, self.weights))
        for weight in self.weights:
            weight.__class__ = _Lent
        for holder, key, position, parameter in slots:
            if holder.get(key) is parameter:  # What `torch.func.functional_call` has put there stays.
                holder[key] = self.weights[position]

    def end(self) -> list[Slot]:
        """Puts the parameters back, and returns the slots where it cannot, because something else is in them."""
        for holder, key, position, parameter in self._slots:
            if holder.get(key) is self.weights[position]:
                holder[key] = parameter
        return [slot for slot in self._slots if slot.holder.get(slot.key) is not slot.parameter]

    def written(self) -> list[int]:
        """The positions of any weights that were changed in place during the loan."""
        versions = map(torch_private.version, self.weights)
        return [at for at, (now, then) in enumerate(zip(versions, self._versions, strict=True)) if now != then]


def reclaim(slot: Slot) -> None:
    """Whoever took a slot during a loan may have put the lent weight back after its end."""
    if isinstance(slot.holder.get(slot.key), _Lent):
        slot.holder[slot.key] = slot.parameter
