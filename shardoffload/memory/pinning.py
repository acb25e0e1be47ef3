"""Pins host pages for a CUDA GPU, at their exact size."""

import os
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from shardoffload.errors import MemoryBudgetError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context


def pin_for_cuda(pages: Tensor, device: torch.device) -> Callable[[], None]:
    """Registers one range with CUDA, and returns the call that undoes it. A failure leaves CUDA usable.

    torch's own pinned allocator rounds up to a power of two, which can double the memory.
    """
    runtime = torch.cuda.cudart()
    process = os.getpid()
    with torch.cuda.device(device):
        if code := int(runtime.cudaHostRegister(pages.data_ptr(), pages.nbytes, _PORTABLE)):
            _clear_last_error(device)
            raise MemoryBudgetError(
                f"CUDA could not pin {pages.nbytes} bytes of host memory (error {code}). "
                "Free some memory, or pass pin_memory=False."
            )

    def unregister() -> None:
        if os.getpid() != process:  # A forked child has no CUDA context, and so nothing registered.
            return
        with torch.cuda.device(device):  # On a thread that has chosen none, GPU 0 would get a context.
            torch.cuda.synchronize()  # A copy may still be using the pages.
            if int(runtime.cudaHostUnregister(pages.data_ptr())):
                _clear_last_error(device)

    return unregister


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error until `cudaGetLastError` reads it, and the next kernel would get the blame.

    torch does not expose that function, but calls it after each launch. So a kernel of ours takes the blame.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=device)
