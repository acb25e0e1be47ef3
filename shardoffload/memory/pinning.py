"""Pins host pages for a CUDA GPU, at their exact size."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardoffload.errors import MemoryBudgetError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context


def pin_for_cuda(pages: Tensor, device: torch.device) -> Callable[[], None]:
    """torch's own pinned allocator rounds up to a power of two, which can double the memory."""
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        if code := int(runtime.cudaHostRegister(pages.data_ptr(), pages.nbytes, _PORTABLE)):
            raise MemoryBudgetError(
                f"CUDA could not pin {pages.nbytes} bytes of host memory (error {code}). "
                "Free some memory, or pass pin_memory=False."
            )

    def unregister() -> None:
        with torch.cuda.device(device):  # On a thread that has chosen none, GPU 0 would get a context.
            torch.cuda.synchronize()  # A copy may still be using the pages.
            runtime.cudaHostUnregister(pages.data_ptr())

    return unregister
