"""Scaled dot-product attention by the CPU's fused kernel. For an unknown device, torch keeps the whole score matrix."""

import torch
from torch import Tensor

from shardoffload.testing.sim import private


@private.never_trace
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Runs above autograd, which differentiates whichever operators it calls."""
    tensors = (query, key, value, attn_mask)
    with private.without_torch_function():
        if not private.cpu_would_fuse_attention(tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa):
            op = torch.ops.aten.scaled_dot_product_attention.default
            return private.decompose(op, *tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.full_like(attn_mask, -torch.inf, dtype=query.dtype).masked_fill_(attn_mask, 0.0)
        return private.fused_attention(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
