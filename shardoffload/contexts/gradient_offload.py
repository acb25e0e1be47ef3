"""Moves a plain model's finished gradients to a dict on the host."""

from collections import deque
from collections.abc import MutableMapping
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from shardoffload.buckets import DeviceLike
from shardoffload.contexts.hook_context import HookContext
from shardoffload.memory import Device, Event, Transfers
from shardoffload.offload.backward import however_backward_ends
from shardoffload.offload.plain_tensors import is_plain_on, laid_out_like, shared_device

_IN_FLIGHT = 4  # copies that may run beside backward before it waits for the oldest


class GradientOffloadHookContext(HookContext):
    """During backward, each finished gradient is added into `record_dict[name]`, and `.grad` becomes `None`.

    All of them are there when `backward()` returns: on the CPU, or with `enable=False` on their own device.
    Copies from `device` overlap backward. Default: the GPU that the model is on.
    """

    def __init__(
        self,
        model: nn.Module,
        record_dict: MutableMapping[str, Tensor],
        enable: bool = True,
        *,
        device: Device | DeviceLike = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or not isinstance(record_dict, MutableMapping):
            raise TypeError(
                f"Expected an nn.Module and a dict to record into, not {type(model).__name__} "
                f"and {type(record_dict).__name__}."
            )
        self._model, self._record, self._enable, self._wanted = model, record_dict, enable, device
        self._arriving: deque[tuple[str, Tensor, Event]] = deque()

    def _install(self, undo: ExitStack) -> None:
        trainable = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        its_own = next((each.device for each in trainable.values() if each.is_cuda), "cpu")
        self._device = shared_device(its_own if self._wanted is None else self._wanted)
        self._downloads = Transfers(self._device)
        for name, parameter in trainable.items():
            undo.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._take, name)))

    def _take(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if not (self._enable and is_plain_on(self._device, gradient)):
            self._add(name, gradient.cpu() if self._enable else gradient)
            return
        staged = laid_out_like(gradient, self._device.host_pool.empty(gradient.numel(), gradient.dtype))
        if not self._arriving:
            however_backward_ends(self._land)
        copied = self._downloads.download([staged], [gradient], keep=_IN_FLIGHT)
        self._arriving.append((name, staged, copied))
        self._land(keep=_IN_FLIGHT)

    def _land(self, keep: int = 0) -> None:
        self._downloads.let_go(keep)
        while len(self._arriving) > keep:
            name, staged, copied = self._arriving.popleft()
            copied.synchronize()
            self._add(name, staged if name in self._record else staged.clone())  # The pinned buffer is reused.

    def _add(self, name: str, gradient: Tensor) -> None:
        if name in self._record:
            self._record[name] += gradient
        else:
            self._record[name] = gradient
