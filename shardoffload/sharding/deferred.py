"""On the CPU, writes the gradients of embeddings and large linear layers straight into their bucket.

Autograd would build each in fresh memory, whose page faults cost more than the arithmetic, and add a
tied pair in a third buffer. Instead backward hands over what the gradient is made from, and each chunk
is computed as the reduction gets to it. A GPU's allocator has no such cost, so none of this runs there.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.buckets import Deferred
from shardoffload.sharding.parameter import ShardedParameter

LARGE_WEIGHT_BYTES = 2**25  # From here on, malloc maps fresh pages every time.


def defer_large_gradients(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        parameter, forward = torch_private.parameter_slots(module).get("weight"), type(module).forward
        if not isinstance(parameter, ShardedParameter) or "forward" in vars(module):
            continue
        if forward is nn.Embedding.forward and not module.scale_grad_by_freq:
            module.forward = partial(_look_up, module, parameter)
        elif forward is nn.Linear.forward and parameter.nbytes >= LARGE_WEIGHT_BYTES:
            module.forward = partial(_project, module, parameter)


def _look_up(module: nn.Embedding, parameter: ShardedParameter, input: Tensor) -> Tensor:
    if not _can_defer(module, parameter, input) or input.numel() >= module.num_embeddings:
        return nn.Embedding.forward(module, input)
    rows, positions = input.unique(return_inverse=True)
    return nn.functional.embedding(positions, _Rows.apply(parameter, parameter.borrow(), rows, module.padding_idx))


def _project(module: nn.Linear, parameter: ShardedParameter, input: Tensor) -> Tensor:
    inputs, outputs = module.in_features, module.out_features
    # With many tokens the two factors are larger than their product, and the page faults hardly count.
    if not _can_defer(module, parameter, input) or input.numel() // inputs * (inputs + outputs) >= inputs * outputs:
        return nn.Linear.forward(module, input)
    weight = parameter.borrow()  # This lends the bias too, which is why that is read afterwards.
    flat = _Projection.apply(parameter, weight, input.reshape(-1, input.shape[-1]), module.bias)
    return flat.view(*input.shape[:-1], outputs)


def _can_defer(module: nn.Module, parameter: ShardedParameter, input: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not torch.is_grad_enabled():
        return False
    ordinary = type(input) is Tensor and input.layout == torch.strided and not input.is_nested
    ordinary = ordinary and (not input.is_floating_point() or input.dtype == parameter.shard.layout.compute_dtype)
    if not (ordinary and parameter.requires_grad and parameter.engine.active) or torch_private.in_func_transform():
        return False
    # Forward may have swapped in another weight, whose gradient is not the parameter's.
    weight = module.weight
    return weight is parameter or weight is parameter.borrow()


# Both functions take the parameter, to learn whether backward wants its gradient, and the lent weight,
# so that the bucket is sent after them.


class _Rows(torch.autograd.Function):
    takes_sharded_parameters = True

    @staticmethod
    def forward(ctx: Any, parameter: ShardedParameter, weight: Tensor, rows: Tensor, padding: int | None) -> Tensor:
        ctx.parameter, ctx.rows, ctx.padding = parameter, rows, -1 if padding is None else padding
        return nn.functional.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        kept, width = ctx.rows != ctx.padding, gradient.shape[1]
        offsets = (ctx.rows[kept, None] * width + torch.arange(width)).flatten()
        _hand_over(ctx, partial(_add_scattered, offsets, gradient.detach()[kept].flatten()))
        return None, None, None, None


class _Projection(torch.autograd.Function):
    takes_sharded_parameters = True

    @staticmethod
    def forward(ctx: Any, parameter: ShardedParameter, weight: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        ctx.parameter = parameter
        ctx.save_for_backward(weight if ctx.needs_input_grad[2] else None, input)
        return nn.functional.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, input = ctx.saved_tensors
        _hand_over(ctx, partial(_add_product, gradient.detach(), input.detach()))
        to_input, to_bias = ctx.needs_input_grad[2:]
        return None, None, gradient @ weight if to_input else None, gradient.sum(0) if to_bias else None


def _hand_over(ctx: Any, gradient: Deferred) -> None:
    parameter, (accumulator, _) = ctx.parameter, ctx.next_functions[0]
    if parameter.requires_grad and torch_private.will_run_in_this_backward(accumulator):
        parameter.engine.gradients_of(parameter.shard.layout.index).defer(parameter.position, gradient)


def _add_scattered(offsets: Tensor, values: Tensor, span: range, out: Tensor, scale: float) -> None:
    inside = slice(*torch.searchsorted(offsets, offsets.new_tensor([span.start, span.stop])).tolist())
    out.index_add_(0, offsets[inside] - span.start, values[inside].to(out.dtype), alpha=scale)


def _add_product(left: Tensor, right: Tensor, span: range, out: Tensor, scale: float) -> None:
    """The gradient is `left.T @ right`. A range is the end of one row, whole rows, and the start of another."""
    width = right.shape[1]
    first_whole = min(span.start + -span.start % width, span.stop)
    for start, stop in pairwise([span.start, first_whole, max(span.stop - span.stop % width, first_whole), span.stop]):
        columns, part = left[:, start // width : -(-stop // width)], out[start - span.start : stop - span.start]
        if len(part) >= width and part.dtype == left.dtype:
            part.view(-1, width).addmm_(columns.T, right, alpha=scale)
        elif len(part):
            part.add_((columns.T @ right).view(-1)[start % width :][: len(part)], alpha=scale)
