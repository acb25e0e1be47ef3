"""Spares CPU ranks the table-sized gradient of an embedding, which is nearly all zeros.

Filling it, and adding it to a tied head's gradient, costs a tenth of a small language model's step.
A GPU does both quickly, and would be stalled by looking for the distinct rows.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.sharding.parameter import ShardedParameter


def differentiate_embeddings_by_row(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).forward is nn.Embedding.forward and "forward" not in vars(module):
            parameter = torch_private.parameter_slots(module).get("weight")
            if isinstance(parameter, ShardedParameter) and not module.scale_grad_by_freq:
                module.forward = torch_private.never_compile(partial(_look_up, module, parameter))


def _look_up(module: nn.Embedding, parameter: ShardedParameter, input: Tensor) -> Tensor:
    recording = torch.is_grad_enabled() and parameter.requires_grad and parameter.engine.active
    if not recording or input.numel() >= module.num_embeddings:
        return nn.Embedding.forward(module, input)
    rows, positions = input.unique(return_inverse=True)
    return nn.functional.embedding(positions, _Rows.apply(parameter, module, rows))


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: ShardedParameter, module: nn.Embedding, rows: Tensor) -> Tensor:
        ctx.parameter, ctx.padding, ctx.rows = parameter, module.padding_idx, rows
        return nn.functional.embedding(rows, module.weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        parameter, kept = ctx.parameter, ctx.rows != (-1 if ctx.padding is None else ctx.padding)
        if parameter.requires_grad:
            by_row = torch.sparse_coo_tensor(
                ctx.rows[None, kept], gradient.detach()[kept], parameter.shape, check_invariants=False
            )
            parameter.engine.deposit(parameter.shard.layout.index, parameter.position, by_row)
        return None, None, None
