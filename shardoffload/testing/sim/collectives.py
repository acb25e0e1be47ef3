"""torch.distributed on sim tensors: gloo moves the bytes, and the order of streams is NCCL's.

A collective is one access on the current stream. The host does wait for gloo, but that does not count as a
synchronization, because with NCCL the host would run ahead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shardoffload.testing.sim import private
from shardoffload.testing.sim.kernels import Kernel

_POINT_TO_POINT = ("c10d::send", "c10d::recv_", "c10d::recv_any_source_")


class Collective(Kernel):
    """The kernel of one c10d operator. Their schemas do not say what is written, but it is the first argument."""

    def __init__(self, name: str, only_reads: bool = False) -> None:
        super().__init__(name)
        self._only_reads = only_reads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        host_args = list(args)
        self.issue(host_args, kwargs)
        result = self.op(*host_args, **kwargs)
        if self.name in _POINT_TO_POINT:
            return result  # Two ranks that both send first would wait for each other here.
        returns_tensors = isinstance(result, tuple)
        private.wait_for(result[1] if returns_tensors else result)
        work = private.finished_work(_flatten(args[0]))
        return (args[0], work) if returns_tensors else work

    def _is_written(self, position: int, argument: Any) -> bool:
        return position == 0 and not self._only_reads


def kernel_for(name: str) -> Callable:
    writing = Collective(name)
    reading = Collective(name, only_reads=True)

    def broadcast(tensors: list[Tensor], group: Any, root: int, *others: Any) -> Any:
        kernel = reading if private.process_group(group).rank() == root else writing
        return kernel(tensors, group, root, *others)

    if name == "c10d::broadcast_":
        return broadcast
    return reading if name in ("c10d::send", "c10d::barrier") else writing


def let_ddp_find_unused_parameters() -> None:
    """Keeps DistributedDataParallel's flags of used parameters on the CPU.

    For a device it stages them in memory from C++'s pinned allocator, which a backend in Python cannot provide.
    """
    construct = DistributedDataParallel.__init__

    @wraps(construct)
    def __init__(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        flags = private.used_parameter_map(self)
        if flags is not None and flags.device.type == "sim":
            flags.data = torch.zeros_like(flags, device="cpu")

    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign]


def _flatten(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [leaf for each in tensors for leaf in _flatten(each)]
