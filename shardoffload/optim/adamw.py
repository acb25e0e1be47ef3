"""AdamW that updates a whole shard at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from shardoffload.interrupts import uninterruptible
from shardoffload.optim.sharded_adamw import MOMENTS, ShardedAdamW, snapshot
from shardoffload.sharding import ShardedParameter


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`'s arguments and results, in one pass that includes the clip factor.

    Its state lives on the tier that `Placement` gives it. Beside a GPU, `step` returns at once and the
    next forward waits for each bucket as it needs it. Every rank must call `step`.
    """

    def __init__(self, params: Any, *args: Any, foreach: Any = None, fused: Any = None, **kwargs: Any) -> None:
        if kwargs.get("capturable") or kwargs.get("differentiable"):
            raise ValueError("shardoffload.AdamW cannot be capturable or differentiable. Leave those options out.")
        super().__init__(params, *args, **kwargs)  # `foreach` and `fused` only choose among stock kernels.

    def init_state(self, parameter: Tensor, amsgrad: bool | None = None) -> dict[str, Any]:
        """A parameter's state, in its tier: zeros if it had none, else the values that it had."""
        return ShardedAdamW.of(self).init_state(parameter, amsgrad)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            if isinstance(parameter, ShardedParameter):
                parameter.shard.gradient.reset(parameter.position, set_to_none)
            elif parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.detach().zero_()

    @uninterruptible
    def _update(self) -> None:
        with torch.no_grad():
            ShardedAdamW.of(self).step(require_finite=True)
            for group in self.param_groups:
                for parameter in group["params"]:
                    if not isinstance(parameter, ShardedParameter) and parameter.grad is not None:
                        self._update_plain(parameter, group)

    def _update_plain(self, parameter: Tensor, group: dict[str, Any]) -> None:
        state = self.init_state(parameter, group["amsgrad"])
        tensors: list[Any] = [[parameter], [parameter.grad]]
        tensors += [[state[key]] if key in state else [] for key in (*MOMENTS, "step")]
        options: dict[str, Any] = {"has_complex": parameter.is_complex(), **vars(snapshot(group))}
        adamw(*tensors, **options)
