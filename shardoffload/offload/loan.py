"""Puts plain tensors in a module's parameter slots for a while, and catches their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardoffload import torch_private

Slot = tuple[dict[str, Any], str]  # a module's parameters, and a key in them
Receive = Callable[[dict[int, Tensor]], dict[int, Tensor]]  # gradients by position

WRITTEN_IN_A_PASS = (
    "was written inside a forward or backward, where each rank has only a passing copy. "
    "Change weights between steps, inside summon_full_params() if whole tensors are needed."
)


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

    @staticmethod
    def forward(ctx: Any, receive: Receive, weights: dict[int, Tensor], *anchors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.receive, ctx.positions, ctx.anchors = receive, list(weights), anchors
        return tuple(weights.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        members = zip(ctx.positions, gradients, ctx.anchors, ctx.next_functions, strict=True)
        with torch_private.without_torch_function():
            # Leaves out what `backward(inputs=...)` did not ask for, and what was frozen since forward.
            wanted = {
                position: gradient
                for position, gradient, anchor, (node, _) in members
                if gradient is not None and anchor.requires_grad and torch_private.will_run_in_this_backward(node)
            }
        passed_on = ctx.receive(wanted)
        return None, None, *map(passed_on.get, ctx.positions)


class Loan:
    def __init__(
        self,
        views: Sequence[Tensor],
        stamps: Sequence[Tensor],
        anchors: Sequence[Tensor],
        slots: Sequence[Sequence[Slot]],
        receive: Receive,
    ) -> None:
        # Like a parameter, a lent weight requires grad even if the mode it was lent in records nothing.
        with torch.inference_mode(False), torch.enable_grad(), torch_private.without_torch_function():
            self.weights = list(map(torch_private.sharing_version, stamps, views))
            if trainable := {at: self.weights[at] for at, anchor in enumerate(anchors) if anchor.requires_grad}:
                tracked = _Lend.apply(receive, trainable, *(anchors[at] for at in trainable))
                for at, weight in zip(trainable, tracked, strict=True):
                    self.weights[at] = weight
        self._versions = list(map(torch_private.version, self.weights))
        self._displaced = []
        for weight, its_slots in zip(self.weights, slots, strict=True):
            weight.__class__ = _Lent
            for parameters, key in its_slots:
                self._displaced.append((parameters, key, parameters[key]))
                parameters[key] = weight

    def end(self) -> list[int]:
        """Puts the parameters back, and returns the positions of any weights that were written."""
        for parameters, key, parameter in reversed(self._displaced):
            parameters[key] = parameter
        versions = map(torch_private.version, self.weights)
        return [at for at, (now, then) in enumerate(zip(versions, self._versions, strict=True)) if now != then]
