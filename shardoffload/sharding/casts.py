"""The operations that need one dtype, and the mode that casts their operands when they get several."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These run in the compute dtype.
_PRODUCTS = {
    *("linear", "bilinear", "linear_cross_entropy", "matmul", "__matmul__", "__rmatmul__", "einsum", "tensordot"),
    *("mm", "addmm", "mv", "addmv", "bmm", "baddbmm", "addbmm", "dot", "inner", "prelu", "embedding_bag"),
    *("linalg_matmul", "linalg_multi_dot", "linalg_vecdot", "vdot", "_sparse_mm", "_sparse_addmm", "spmm", "smm"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
# These run in the widest of their operands' dtypes, so that no label or coordinate is rounded.
_COMPARISONS = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "cross_entropy", "nll_loss", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cdist", "grid_sample", "lerp"),
}
# These run in the widest too, and give the compute dtype, as the layers around them do.
_NORMS_WITH_STATISTICS = {"batch_norm", "instance_norm"}
_NORMS = _NORMS_WITH_STATISTICS | {"layer_norm", "group_norm", "rms_norm"}
# These write into their first operand, whose dtype the others take.
_SCATTERS = {
    *("__setitem__", "index_put", "index_put_", "index_add", "index_add_", "index_copy", "index_copy_", "lerp_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
    *("masked_scatter", "masked_scatter_", "addmm_", "addmv_", "baddbmm_", "addbmm_"),
}
_CAST = _PRODUCTS | _COMPARISONS | _NORMS | _SCATTERS


class Casts(TorchFunctionMode):
    def __init__(self, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self._compute_dtype = compute_dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name not in _CAST:
            return function(*args, **kwargs)
        dtypes = _floating_dtypes([*args, *kwargs.values()])
        if self._compute_dtype not in dtypes or all(each == self._compute_dtype for each in dtypes):
            return function(*args, **kwargs)
        if name in _NORMS and dtypes[0] == self._compute_dtype:  # Such kernels take wider weights as they are.
            return function(*args, **kwargs)

        # What the operation writes keeps its dtype, or the write would go to a copy.
        if isinstance(kwargs.get("out"), Tensor):
            dtype = kwargs["out"].dtype
        elif name in _PRODUCTS or (name in _NORMS_WITH_STATISTICS and set(dtypes[1:]) == {self._compute_dtype}):
            dtype = self._compute_dtype
        elif name in _SCATTERS:
            dtype = dtypes[0]
        else:
            dtype = reduce(torch.promote_types, dtypes)
        result = function(*cast(args, dtype), **{key: cast(value, dtype) for key, value in kwargs.items()})
        narrows = name in _NORMS and not torch.is_autocast_enabled(result.device.type)
        return result.to(self._compute_dtype) if narrows else result


# The compiler traces this file, and cannot follow `map_tensors` out of it.


def _floating_dtypes(value: Any) -> list[torch.dtype]:
    if isinstance(value, Tensor):
        return [value.dtype] if value.is_floating_point() else []
    return [dtype for each in value for dtype in _floating_dtypes(each)] if type(value) in (list, tuple) else []


def cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    return type(value)([cast(each, dtype) for each in value]) if type(value) in (list, tuple) else value
