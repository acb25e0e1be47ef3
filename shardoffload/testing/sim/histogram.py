"""`torch.histc`, which takes integers on CUDA but not on the CPU. Mixtral counts each expert's tokens with it."""

import torch
from torch import Tensor


def histc(values: Tensor, *bins_and_range: float, out: Tensor | None = None) -> Tensor:
    """The counts have the dtype of the values."""
    as_floats = values if values.is_floating_point() else values.double()
    counts = torch.ops.aten.histc(as_floats, *bins_and_range).to(values.dtype)
    return counts if out is None else out.resize_(counts.shape).copy_(counts)
