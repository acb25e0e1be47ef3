"""The device's random numbers.

As on a GPU, they have a state of their own, which must be saved and restored apart from the CPU's. They come from the
CPU's algorithm, so after the same seed the device draws what the CPU would.
"""

import torch
from torch import Tensor

generator = torch.Generator().manual_seed(torch.initial_seed())


def dropout(values: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The fused dropout that accelerators use, rounded as the CPU's unfused one is."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    noise = torch.empty_like(values).bernoulli_(1 - p, generator=generator)
    mask = noise.bool()
    return values * (noise if p == 1 else noise.div_(1 - p)), mask


def dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    noise = mask.to(gradient.dtype)
    return gradient * (noise.div_(1 / scale) if scale else noise.zero_())
