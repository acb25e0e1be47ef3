"""Lets `torch.autograd.grad` differentiate with respect to a weight that was lent earlier.

Hand-written checkpoints and adjoint methods give a module's weights to an `autograd.Function`, run the module again
in its backward, and ask for the gradients of the weights that they kept. By then the module computes with a later
loan, so autograd would find those weights unused, and they would silently not train.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardoffload import torch_private
from shardoffload.offload.lent import Lender
from shardoffload.offload.loan import lender_behind, node_of


@cache
def follow_later_loans() -> None:
    """Changes `torch.autograd.grad` for the whole process, but only where an input is a lent weight."""
    torch_private.wrap_backward(_run_with_all_loans)


def _run_with_all_loans(
    run: Callable[..., Any], outputs: Any, slopes: Any, retain: Any, create: Any, inputs: Any, *rest: Any, **named: Any
) -> Any:
    lenders = [lender_behind(node_of(each), each.output_nr) if isinstance(each, Tensor) else None for each in inputs]
    if named.get("accumulate_grad") or not any(lenders):
        return run(outputs, slopes, retain, create, inputs, *rest, **named)
    loans = _loans_below(outputs)
    groups = [list(loans.get(lender, [each])) for each, lender in zip(inputs, lenders, strict=True)]
    gradients = iter(run(outputs, slopes, retain, create, tuple(chain(*groups)), *rest, **named))
    return tuple(_add_up(list(islice(gradients, len(group)))) for group in groups)


def _loans_below(outputs: Sequence[Tensor | GradientEdge]) -> dict[Lender | None, dict[GradientEdge, None]]:
    """For each weight, the edges at which the outputs' graph takes it from a loan."""
    loans: dict[Lender | None, dict[GradientEdge, None]] = defaultdict(dict)
    edges = (get_gradient_edge(each) if isinstance(each, Tensor) else each for each in outputs)
    pending: list[tuple[Any, int]] = [(edge.node, edge.output_nr) for edge in edges]
    seen = {None}
    while pending:
        node, output = pending.pop()
        if lender := lender_behind(node, output):
            loans[lender][GradientEdge(node, output)] = None
        elif node not in seen:
            seen.add(node)
            pending += node.next_functions
    return loans


def _add_up(gradients: list[Tensor | None]) -> Tensor | None:
    present = [each for each in gradients if each is not None]
    return reduce(torch.add, present) if present else None
