"""Waits that only a real GPU reaches, against a stand-in for CUDA's runtime."""

from contextlib import nullcontext
from unittest.mock import Mock, patch

import torch

from shardoffload.memory.cuda import AcceleratorStopwatch
from shardoffload.memory.pinning import pin_for_cuda


def test_pages_are_unpinned_only_after_the_gpu_is_idle():
    runtime = Mock(**{"cudaHostRegister.return_value": 0, "cudaHostUnregister.return_value": 0})
    with patch.multiple(torch.cuda, cudart=lambda: runtime, device=nullcontext, synchronize=runtime.synchronize):
        unpin = pin_for_cuda(torch.zeros(8), torch.device("cuda", 0))
        unpin()
    assert [name for name, *_ in runtime.method_calls] == ["cudaHostRegister", "synchronize", "cudaHostUnregister"]


def test_a_stopwatch_is_read_only_after_its_end_is_reached():
    """CUDA refuses to time an event that is still queued."""
    cuda = Mock()
    cuda.current_stream().record_event.return_value = cuda.Event()
    cuda.Event().elapsed_time.return_value = 0.0
    with patch.object(torch, "get_device_module", return_value=cuda):
        stopwatch = AcceleratorStopwatch(torch.device("cuda", 0))
    stopwatch.stop()
    stopwatch.seconds()
    assert [name for name, *_ in cuda.Event().method_calls] == ["record", "synchronize", "elapsed_time"]
