"""How long a kernel takes: the longer of its arithmetic and its memory traffic."""

import math

from torch import Tensor

from shardoffload.plan.rates import Rates
from shardoffload.testing.sim.timing import KernelCall, tensors_in

# `Rates.flops` is an average over a whole pass. The clock charges a pass's memory-bound kernels separately, so its
# matrix products must run faster than that. Fitted, with the default `Overheads.kernel`, to Llama 3B's forward and
# backward on 4,096 and 16,384 tokens on an H200.
MATMUL_SPEEDUP = 1.37

_LEFT_FACTORS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # Each matrix product, and that argument's position.

# Each attention kernel: its matrix products, and the positions of `query` and `is_causal`. `key` follows `query`.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (2, 0, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (5, 1, 7),
}

_OVERWRITE_FIRST_ARGUMENT = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_PICK_FROM_FIRST_ARGUMENT = {"index", "index_select", "gather", "nll_loss_forward"}


def kernel_seconds(call: KernelCall, rates: Rates) -> float:
    return max(flops(call) / (rates.flops * MATMUL_SPEEDUP), bytes_moved(call) / rates.device_bandwidth)


def flops(call: KernelCall) -> float:
    """Those of matrix products and attention. Any other kernel is taken to be bound by memory."""
    operator = _operator(call)
    if operator in _LEFT_FACTORS:
        left = call.arguments[_LEFT_FACTORS[operator]]
        return 2 * call.outputs[0].numel() * left.shape[-1]
    if operator in _ATTENTION:
        products, query_position, causal_position = _ATTENTION[operator]
        query = call.arguments[query_position]
        key = call.arguments[query_position + 1]
        is_causal = len(call.arguments) > causal_position and call.arguments[causal_position]
        return products * 2 * query.numel() * key.shape[-2] * (0.5 if is_causal else 1.0)
    return 0


def bytes_moved(call: KernelCall) -> int:
    """Each input is read once, and each output is written once."""
    operator = _operator(call)
    inputs = tensors_in(call.arguments)
    if operator in _OVERWRITE_FIRST_ARGUMENT:
        inputs = inputs[1:]
    elif operator in _PICK_FROM_FIRST_ARGUMENT:
        inputs = [call.outputs[0], *inputs[1:]]
    return sum(_distinct_bytes(tensor) for tensor in (*inputs, *call.outputs))


def _operator(call: KernelCall) -> str:
    """The name without its namespace and overload."""
    return call.name.partition("::")[2].partition(".")[0]


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension repeats the same memory."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize
