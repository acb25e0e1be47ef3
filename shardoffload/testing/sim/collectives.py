"""torch.distributed on sim tensors: gloo moves the bytes, and the order of streams is NCCL's.

A collective is one access on the current stream. The host does wait for gloo, but that does not count as a
synchronization, because with NCCL the host would run ahead.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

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


def _flatten(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [leaf for each in tensors for leaf in _flatten(each)]
