"""Stray gradients: whole ones that reach a parameter by no loan, as a penalty's do. They go to its engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from shardoffload import torch_private
from shardoffload.sharding.tensors.tensor import ShardedTensor

_AUTOGRADS_GRAD: Any = Tensor.grad  # which `ShardedParameter.grad` hides


def deposit_accumulated(parameter: Any) -> None:
    """A post-accumulation hook, which takes whatever autograd has left in the parameter's own `.grad`."""
    with torch_private.without_torch_function():
        gradient = _AUTOGRADS_GRAD.__get__(parameter)
        _AUTOGRADS_GRAD.__set__(parameter, None)
    if gradient is not None:
        _deposit(parameter, gradient)


def deposit_early(result: Tensor, operands: Sequence[Tensor], parameters: Sequence[Any]) -> None:
    """Takes the parameters' gradients from the operation that made `result`, as soon as backward has them.

    Autograd would hold each until all other uses of its parameter are done. For a penalty on every weight, that
    is the whole model's gradient on the device at once.
    """
    ids = set(map(id, parameters))
    seen = {None, *(each.grad_fn for each in operands if not isinstance(each, ShardedTensor))}
    pending: list[Any] = [result.grad_fn]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        following = [each for each, _ in node.next_functions]
        accumulators = {at: each for at, each in enumerate(following) if id(getattr(each, "variable", None)) in ids}
        if accumulators:
            node.register_hook(partial(_divert, accumulators))
        pending += following


def _divert(accumulators: dict[int, Any], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    passed_on = list(gradients)
    for at, accumulator in accumulators.items():
        parameter, gradient = accumulator.variable, gradients[at]
        # Some operations, such as `cat`, also make gradients that `backward(inputs=...)` did not ask for.
        if gradient is not None and parameter.requires_grad and torch_private.will_run_in_this_backward(accumulator):
            # Autograd may pass the same tensor on as another operand's gradient, and then add to it in place.
            _deposit(parameter, gradient.detach().clone())
            passed_on[at] = None
    return tuple(passed_on)


def _deposit(parameter: Any, gradient: Tensor) -> None:
    whole = gradient.whole() if isinstance(gradient, ShardedTensor) else gradient
    parameter.engine.deposit(parameter.shard.layout.index, parameter.position, whole.to(parameter.as_lent.device))
