"""The fused LSTM and GRU cells that torch expects of an accelerator and does not have for the CPU.

They take CPU tensors. Each forward returns a workspace that holds what its backward needs.
"""

import torch
from torch import Tensor


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _with_bias(hidden_gates, hidden_bias) + _with_bias(input_gates, input_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    admit.sigmoid_()
    forget.sigmoid_()
    candidate.tanh_()
    emit.sigmoid_()
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, gates


def lstm_cell_backward(
    grad_hidden: Tensor | None, grad_cell: Tensor | None, cell: Tensor, new_cell: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    squashed = new_cell.tanh()
    if grad_hidden is None:
        grad_hidden = torch.zeros_like(cell)
    grad_new_cell = _through_tanh(grad_hidden * emit, squashed)
    if grad_cell is not None:
        grad_new_cell += grad_cell
    by_gate = [
        _through_sigmoid(grad_new_cell * candidate, admit),
        _through_sigmoid(grad_new_cell * cell, forget),
        _through_tanh(grad_new_cell * admit, candidate),
        _through_sigmoid(grad_hidden * squashed, emit),
    ]
    grad_gates = torch.cat(by_gate, dim=1)
    return grad_gates, grad_new_cell * forget, grad_gates.sum(0) if has_bias else None


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _with_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _with_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (hidden_reset + input_reset).sigmoid()
    keep = (hidden_keep + input_keep).sigmoid()
    candidate = (input_new + hidden_new * reset).tanh()
    workspace = torch.cat([reset, keep, candidate, hidden, hidden_new], dim=1)
    return (hidden - candidate) * keep + candidate, workspace


def gru_cell_backward(
    gradient: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    reset, keep, candidate, hidden, hidden_new = workspace.chunk(5, dim=1)
    grad_keep = _through_sigmoid(gradient * (hidden - candidate), keep)
    grad_new = _through_tanh(gradient * (1 - keep), candidate)
    grad_reset = _through_sigmoid(grad_new * hidden_new, reset)
    grad_input_gates = torch.cat([grad_reset, grad_keep, grad_new], dim=1)
    grad_hidden_gates = torch.cat([grad_reset, grad_keep, grad_new * reset], dim=1)
    grad_input_bias = grad_input_gates.sum(0) if has_bias else None
    grad_hidden_bias = grad_hidden_gates.sum(0) if has_bias else None
    return grad_input_gates, grad_hidden_gates, gradient * keep, grad_input_bias, grad_hidden_bias


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


_through_sigmoid = torch.ops.aten.sigmoid_backward.default  # (gradient, output)
_through_tanh = torch.ops.aten.tanh_backward.default
