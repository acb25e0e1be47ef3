"""Charges torch's operations on CPU tensors, which the device type does not see."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardoffload.testing.clock.kernel_cost import bytes_moved
from shardoffload.testing.sim import private
from shardoffload.testing.sim.timing import KernelCall, tensors_in


class HostOperations(private.TorchDispatchMode):
    """Calls `moved` with the bytes that each of this thread's CPU operations reads and writes."""

    def __init__(self, moved: Callable[[int], None]) -> None:
        super().__init__()
        self._moved = moved

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(each is not Tensor for each in types):
            return NotImplemented  # A sharded tensor goes first, and its operations on local ranges come back here.
        result = op(*args, **(kwargs or {}))
        schema = private.schema(op)
        if op.is_view or "empty" in schema.name:
            return result
        given = zip(schema.arguments, args, strict=False)
        written = [value for argument, value in given if argument.alias_info and argument.alias_info.is_write]
        call = KernelCall.of(schema.name, args, [result, written])
        if all(tensor.is_cpu for tensor in tensors_in([args, call.outputs])):
            self._moved(bytes_moved(call))
        return result
