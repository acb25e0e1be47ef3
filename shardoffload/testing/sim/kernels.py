"""Runs an operator on sim tensors: checks devices and order, then calls the CPU's kernel on their host aliases."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardoffload.testing.sim import order, private, random, storage, streams

_CPU = torch.device("cpu")
_INDEXING = ("aten::index.", "aten::index_put", "aten::_index_put_impl_", "aten::_unsafe_index")
_NEVER_MIXED = ("aten::_amp_", "aten::_fused_adam", "aten::_fused_adagrad", "aten::_fused_sgd", "c10d::")


class Argument(NamedTuple):
    """What the device must know about an argument that holds tensors."""

    position: int
    name: str
    written: bool
    host_dimensions: int  # A CPU tensor is accepted here if it has fewer dimensions than this.


class Kernel:
    """One operator's kernel. It reads the schema once, at the first call.

    `compute` is given the operator's arguments as CPU tensors, and is the operator itself by default.
    """

    def __init__(self, name: str, compute: Callable | None = None) -> None:
        self.name = name
        self._given_compute = compute

    @cached_property
    def op(self) -> private.Operator:
        return private.operator(self.name)

    @cached_property
    def _compute(self) -> Callable:
        return self._given_compute or private.callable_of(self.op)

    @cached_property
    def _arguments(self) -> list[Argument]:
        described = []
        for position, argument in enumerate(private.schema(self.op).arguments):
            if "Tensor" in str(argument.type):
                written = self._is_written(position, argument)
                described.append(Argument(position, argument.name, written, self._host_dimensions(argument, written)))
        return described

    @cached_property
    def _generator_position(self) -> int | None:
        names = [each.name for each in private.schema(self.op).arguments]
        return names.index("generator") if "generator" in names else None

    @cached_property
    def _returns_to_the_host(self) -> bool:
        """Whether the host needs the values, for a Python result or for the shape of a tensor."""
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return not tags.isdisjoint(self.op.tags) and not self.name.startswith((*_INDEXING, "aten::_ctc_loss"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        host_args = list(args)
        written = self.issue(host_args, kwargs)
        if "device" in kwargs:
            kwargs["device"] = _CPU
        if self._generator_position is not None:
            self._draw_on_the_device(host_args, kwargs)
        result = self._compute(*host_args, **kwargs)
        streams.time_kernel(self.name, host_args, [result, [alias for _, alias in written]])
        for tensor, alias in written:
            if alias.shape != tensor.shape:
                storage.take_geometry(tensor, alias, self.name)
        return self._to_device(result, written)

    def issue(self, args: list[Any], kwargs: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Issues the call on the current stream, and puts host aliases in place of its tensors.

        Returns each tensor that the call writes, with its alias.
        """
        uses: list[order.Use] = []
        written: list[tuple[Tensor, Tensor]] = []
        synchronizes = self._returns_to_the_host
        for argument in self._arguments:
            if argument.position < len(args):
                value = args[argument.position]
                if isinstance(value, int | float | complex):
                    args[argument.position] = self._number_as_tensor(value, args)
                    continue
                args[argument.position] = self._to_host(value, argument, uses, written)
                synchronizes = synchronizes or (argument.name == "indices" and _has_device_mask(value))
            elif argument.name in kwargs:
                kwargs[argument.name] = self._to_host(kwargs[argument.name], argument, uses, written)
        stream = streams.current_stream()
        order.issue(stream.clock, self.name, uses)
        if synchronizes:
            stream.synchronize()
        return written

    def _is_written(self, position: int, argument: Any) -> bool:
        if self.name.startswith("aten::native_batch_norm") and "backward" not in self.name:
            return argument.name.startswith("running_") or argument.is_out  # Its schema does not admit to the former.
        return argument.alias_info is not None and argument.alias_info.is_write

    def _host_dimensions(self, argument: Any, written: bool) -> int:
        if argument.name == "indices" and self.name.startswith(_INDEXING):
            return 64
        if written or (self.name.startswith(_NEVER_MIXED) and argument.name != "lr"):
            return 0
        return 1

    def _to_host(self, value: Any, argument: Argument, uses: list[order.Use], written: list) -> Any:
        if value is None:
            return None
        if type(value) is list:
            return [self._to_host(each, argument, uses, written) for each in value]
        if value.device == storage.device():
            alias = storage.host_alias(value, argument.written, uses)
            if argument.written:
                written.append((value, alias))
            return alias
        if value.is_cpu and value.ndim < argument.host_dimensions:
            return value
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {storage.device()} and "
            f"{value.device}! (when checking argument for argument {argument.name} in method {self.name})"
        )

    def _number_as_tensor(self, number: Any, args: list[Any]) -> Any:
        """C++ wraps numbers as tensors, and they reach Python unwrapped. Few operators take them back that way."""
        if private.takes_numbers_as_tensors(self.op):
            return number
        other = next(each for each in args if isinstance(each, Tensor))
        return torch.tensor(number, dtype=torch.result_type(other, number), device=_CPU)

    def _draw_on_the_device(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        assert self._generator_position is not None
        if self._generator_position < len(args):
            args[self._generator_position] = args[self._generator_position] or random.generator
        elif kwargs.get("generator") is None:
            kwargs["generator"] = random.generator

    def _to_device(self, result: Any, written: list[tuple[Tensor, Tensor]]) -> Any:
        if isinstance(result, Tensor):
            for tensor, alias in written:
                if alias is result:
                    return tensor
            return storage.adopt(result, self.name)
        if isinstance(result, tuple | list):
            return type(result)(self._to_device(each, written) for each in result)
        return result


def _has_device_mask(indices: Any) -> bool:
    """Indexing by a mask stops the host, which must learn how many elements are chosen."""
    if type(indices) is not list:
        return False
    return any(each is not None and each.dtype in (torch.bool, torch.uint8) and not each.is_cpu for each in indices)
