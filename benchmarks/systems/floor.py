"""Forward and backward alone, on as many concurrent ranks: what every system has to pay."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from benchmarks.systems.base import BaseRunner, Setting, trainable


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


class Runner(BaseRunner):
    def __init__(self, model: nn.Module, setting: Setting) -> None:
        super().__init__(setting)
        for parameter in model.parameters():  # Buffers, such as rotary tables, keep their precision.
            parameter.data = parameter.data.to(setting.dtype)
        self.model = model.to(setting.device)
        for parameter in trainable(model):
            parameter.register_post_accumulate_grad_hook(_drop_gradient)

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def update(self) -> None:
        pass
