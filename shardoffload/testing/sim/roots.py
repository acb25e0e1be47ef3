"""`torch.sqrt`, which gives the nearest number on CUDA but not always on the CPU."""

import numpy as np
import torch
from torch import Tensor


def sqrt(values: Tensor, *, out: Tensor | None = None) -> Tensor:
    if values.dtype in (torch.float32, torch.float64):
        with np.errstate(invalid="ignore"):
            roots = torch.as_tensor(np.sqrt(values.detach().numpy()))
    else:
        roots = values.sqrt()
    return roots if out is None else out.resize_(roots.shape).copy_(roots)
