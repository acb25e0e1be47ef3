"""Adds the device type to torch. This and `patches.py` are all that changes, and none of it can be undone."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardoffload.testing.sim import (
    attention,
    autocast,
    backward,
    collectives,
    copies,
    histogram,
    module,
    patches,
    private,
    random,
    recurrent,
    roots,
    storage,
)
from shardoffload.testing.sim.kernels import Kernel

# These change only a tensor's metadata, so the CPU's kernels work on sim tensors as they are.
_METADATA_ONLY = (
    "aten::_reshape_alias",
    "aten::as_strided",
    "aten::is_set_to",
    "aten::set_.source_Storage",
    "aten::set_.source_Storage_storage_offset",
    "aten::set_.source_Tensor",
    "aten::unfold",
    "aten::view",
    "aten::view_as_complex",
    "aten::view_as_real",
)

# torch's definitions of these choose an algorithm by device, or wrap a number in a way that Python cannot pass on.
_WHOLE_ON_THE_CPU = (
    "aten::clone",
    "aten::convolution",
    "aten::convolution_backward",
    "aten::copysign.Scalar",
    "aten::fmod.Scalar",
    "aten::remainder.Scalar",
)

_COMPUTED_HERE: dict[str, Callable] = {
    "aten::_efficientzerotensor": torch.zeros,  # The CPU's has no memory to adopt.
    "aten::_thnn_fused_gru_cell": recurrent.gru_cell,
    "aten::_thnn_fused_gru_cell_backward": recurrent.gru_cell_backward,
    "aten::_thnn_fused_lstm_cell": recurrent.lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": recurrent.lstm_cell_backward,
    "aten::histc": histogram.histc,
    "aten::histc.out": histogram.histc,
    "aten::sqrt.out": roots.sqrt,
    "aten::native_dropout": random.dropout,
    "aten::native_dropout_backward": random.dropout_backward,
}


@cache
def install() -> None:
    private.register_backend(storage.NAME, module, backward.lost_errors.append)
    _register_kernels()
    _register_autocast()
    private.wrap_autograd_engine(backward.Engine)
    patches.apply_all()


def _register_kernels() -> None:
    kernels: dict[str, Callable] = {}
    for name in (*private.operators_with_kernel("CPU"), *_WHOLE_ON_THE_CPU, *_COMPUTED_HERE):
        kernels[name] = Kernel(name, _COMPUTED_HERE.get(name))
    for name in private.operators_with_kernel("PrivateUse1", "c10d"):
        kernels[name] = collectives.kernel_for(name)
    kernels["aten::_to_copy"] = copies.to_copy
    kernels["aten::copy_"] = copies.copy_
    kernels["aten::empty.memory_format"] = _allocator(torch.ops.aten.empty.memory_format)
    kernels["aten::empty_strided"] = _allocator(torch.ops.aten.empty_strided.default)
    kernels["aten::record_stream"] = storage.record_stream
    kernels["aten::resize_"] = _resize
    kernels["aten::set_"] = lambda tensor: tensor.set_(tensor.new_empty(0))
    for name, kernel in kernels.items():
        if name in _METADATA_ONLY:
            private.register(name, private.cpu_kernel(private.operator(name)))
        else:
            private.register(name, private.as_kernel(kernel))

    # These two are defined above autograd, so they are replaced there too.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        private.register("aten::scaled_dot_product_attention", attention.attend, key)
        private.register("aten::_has_compatible_shallow_copy_type", _may_replace_data, key)

    private.register("aten::is_pinned", private.as_kernel(copies.is_pinned), "CPU")
    private.register("aten::_pin_memory", private.as_kernel(copies.pin_memory), "CPU")


def _register_autocast() -> None:
    private.skip_key_by_default("AutocastPrivateUse1")
    for name in private.operators_with_kernel("AutocastCPU"):
        private.register(name, autocast.kernel_for(name), "AutocastPrivateUse1")
    autocast.clear_cache_with_torchs()


def _allocator(op: private.Operator) -> Callable:
    def allocate(*args: Any, device: torch.device, pin_memory: bool | None = None, **kwargs: Any) -> Tensor:
        if device.index or pin_memory:
            raise RuntimeError(f"Cannot allocate on {device} with {pin_memory=}: there is one device, and no pinning.")
        return storage.adopt_unwritten(op(*args, device=torch.device("cpu"), **kwargs), "aten::empty")

    return allocate


def _resize(tensor: Tensor, size: list[int], **options: Any) -> Tensor:
    alias = storage.host_alias(tensor, False, [])
    old_nbytes = alias.untyped_storage().nbytes()
    alias.resize_(size, **options)
    storage.fill_with_nan(alias.untyped_storage(), old_nbytes)
    storage.take_geometry(tensor, alias, "aten::resize_")
    return tensor


@private.never_trace
def _may_replace_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor.data = other` is allowed. As with CUDA, it is between any dense tensors that have memory."""
    with private.without_torch_function():
        return all(each.layout == torch.strided and not each.is_meta for each in (tensor, other))
