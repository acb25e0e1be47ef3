"""Scaled dot-product attention by the CPU's fused kernel. For an unknown device, torch keeps the whole score matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from shardoffload.testing.sim import private, storage

aten = torch.ops.aten


def choose_backend(*args: Any, **kwargs: Any) -> int:
    """The CPU's choice for tensors of this geometry. It reads no values, so it is not an access."""
    on_host = [storage.host_alias(each, False, []) if _on_device(each) else each for each in args]
    return aten._fused_sdp_choice(*on_host, **kwargs)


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
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    with private.without_torch_function():
        choice = aten._fused_sdp_choice(*arguments, scale=scale, enable_gqa=enable_gqa)
        learns_mask = attn_mask is not None and attn_mask.requires_grad
        if choice != SDPBackend.FLASH_ATTENTION.value or learns_mask:
            op = aten.scaled_dot_product_attention.default
            return private.decompose(op, *arguments, scale=scale, enable_gqa=enable_gqa)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.full_like(attn_mask, -torch.inf, dtype=query.dtype).masked_fill_(attn_mask, 0.0)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _on_device(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
