"""Puts lent weights in a module's parameter slots for a while, and catches their gradients."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.offload.lent import Lender, LentWeight
from shardoffload.plan import BucketLayout

Receive = Callable[[dict[int, Tensor]], dict[int, Tensor]]  # gradients by position

# These read the tensor's own fields, which is quicker than a subclass's properties and passes by a lent weight's.
_requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
node_of = Tensor.grad_fn.__get__  # type: ignore[union-attr]


class Slot(NamedTuple):
    """A place where a module holds a member of a bucket."""

    holder: dict[str, Any]
    key: str
    position: int
    parameter: Tensor
    is_tied: bool  # whether the member has other slots


def slots_of(model: nn.Module, bucket: BucketLayout) -> list[Slot]:
    slots = []
    for position, member in enumerate(bucket.members):
        for owner, _, key in (name.rpartition(".") for name in member.names):
            holder = torch_private.parameter_slots(model.get_submodule(owner))
            slots.append(Slot(holder, key, position, holder[key], is_tied=len(member.names) > 1))
    return slots


class _Lend(torch.autograd.Function):
    """One node for a whole bucket, so backward calls once, when all of its gradients are done."""

    takes_sharded_parameters = True

    @staticmethod
    def forward(ctx: Any, receive: Receive, weights: list[LentWeight], *anchors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.receive = receive
        ctx.lenders = [weight.lender for weight in weights]
        ctx.anchors = anchors
        return tuple(weights)  # Autograd does not look inside a list, so it makes these very tensors its outputs.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        positions = [lender.position for lender in ctx.lenders]
        members = zip(positions, gradients, ctx.anchors, ctx.next_functions, strict=True)
        with torch_private.without_torch_function():
            # Leaves out what `backward(inputs=...)` did not ask for, and what was frozen since forward.
            wanted = {
                position: gradient
                for position, gradient, anchor, (node, _) in members
                if gradient is not None and _requires_grad(anchor) and torch_private.will_run_in_this_backward(node)
            }
        passed_on = ctx.receive(wanted)
        return None, None, *map(passed_on.get, positions)


def track(weights: Sequence[LentWeight], anchors: Sequence[Tensor], receive: Receive) -> None:
    """Makes the trainable ones of a bucket's lent weights require grad, and sends their gradients to `receive`."""
    # Like a parameter, a lent weight requires grad even if the mode it was lent in records nothing.
    with torch.inference_mode(False), torch.enable_grad(), torch_private.without_torch_function():
        trainable = [weight for weight in weights if _requires_grad(anchors[weight.lender.position])]
        if trainable:
            _Lend.apply(receive, trainable, *(anchors[weight.lender.position] for weight in trainable))


def lender_behind(node: Any, output: int) -> Lender | None:
    """If an autograd node's output is a lent weight, what all loans of that weight have in common."""
    return node.lenders[output] if isinstance(node, _Lend._backward_cls) else None


class Loan:
    """One bucket's lent weights, from when they take their parameters' slots until they give them back."""

    def __init__(self, lenders: Sequence[Lender], views: Sequence[Tensor], slots: Sequence[Slot]) -> None:
        with torch.inference_mode(False):
            self.weights = list(map(Lender.lend, lenders, views))
        self._slots = slots
        self._versions = lenders[0].versions
        self._counts = self._versions.read()
        for holder, key, position, parameter, _ in slots:
            if holder.get(key) is parameter:  # What `torch.func.functional_call` has put there stays.
                holder[key] = self.weights[position]
        self._own_references = self._count_references()

    def is_held(self) -> bool:
        """Whether the program still has one of the weights, a view of one or its `.data`, and so might write it."""
        return self._count_references() > self._own_references or any(map(LentWeight.has_aliases, self.weights))

    def _count_references(self) -> int:
        return sum(map(sys.getrefcount, self.weights))

    def end(self) -> list[Slot]:
        """Puts the parameters back, and returns the slots where it cannot, because something else is in them."""
        for holder, key, position, parameter, _ in self._slots:
            if holder.get(key) is self.weights[position]:
                holder[key] = parameter
        return [slot for slot in self._slots if slot.holder.get(slot.key) is not slot.parameter]

    def writes(self) -> dict[int, int]:
        """By position, how often each weight that was written during the loan was."""
        counts = self._versions.read()
        if counts == self._counts:
            return {}
        return {at: now - then for at, (now, then) in enumerate(zip(counts, self._counts, strict=True)) if now != then}


def reclaim(slot: Slot) -> None:
    """Whoever took a slot during a loan may have put the lent weight back after its end."""
    if isinstance(slot.holder.get(slot.key), LentWeight):
        slot.holder[slot.key] = slot.parameter
