"""Chooses among a kernel's forms. Numba and Triton are imported only when a tensor is large enough to repay it."""

import logging
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

WORTH_COMPILING = 2**15  # elements
_COMPILED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def compiled_form(*tensors: Tensor) -> ModuleType | None:
    """`host` or `gpu`, which have the same functions. `None` stands for separate torch operations."""
    first = tensors[0]
    if len(first) < WORTH_COMPILING or any(each.dtype not in _COMPILED_DTYPES for each in tensors):
        return None
    if first.is_cpu:
        return import_module("shardoffload.kernels.host")
    return _triton_form(first.device) if first.is_cuda else None


@cache
def _triton_form(device: torch.device) -> ModuleType | None:
    """Triton needs a C compiler and a recent GPU, which only running a kernel shows."""
    narrow = torch.zeros(16, dtype=torch.bfloat16, device=device)
    master, *moments = torch.zeros(3, 16, dtype=torch.float32, device=device)
    try:
        gpu = import_module("shardoffload.kernels.gpu")
        gpu.sum_of_squares(narrow)
        gpu.adamw(narrow, master, moments, narrow, True, [1.0] * 8)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logging.getLogger("shardoffload").warning(
            "shardoffload: Triton does not work here (%s), so the GPU's share of each update is slower. "
            "The results are the same.",
            error,
        )
        return None
    return gpu
