"""Gives each loss's gradient a chosen norm before it is accumulated."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Self

from torch import Tensor

from shardoffload.gradients.hooks import GradientHooks, HookFor, NamedParameters, by_name
from shardoffload.gradients.pieces import in_place_of, local
from shardoffload.gradients.statistics import norm
from shardoffload.plan import master_dtype

_MANUAL = "loss_scale"  # the entry that `attach` uses


class GradientMixer:
    """Inside `with mixer("name"):`, each parameter's gradient from each backward gets the norm `loss_scale["name"]`.

    The dict is read on entry, so it may change between steps. On a sharded model, the gradient that is
    scaled is the mean over ranks.
    """

    def __init__(self, named_parameters: NamedParameters, loss_scale: Mapping[str, float]) -> None:
        if not isinstance(loss_scale, Mapping):
            raise TypeError(f"loss_scale={loss_scale!r} is not a dict of scales by name, such as {{'main': 1.0}}.")
        self.loss_scale = loss_scale
        self._parameters = by_name(named_parameters)
        self._attached = ExitStack()

    def __call__(self, name: str) -> GradientHooks[Self]:
        self._scale(name)
        return GradientHooks(self, self._parameters, lambda: self._scaling_to({_MANUAL: self._scale(name)}))

    def attach(self) -> None:
        """Scales every gradient to the dict's "loss_scale" entry, as it is at the time, until `detach`."""
        self._scale(_MANUAL)
        self.detach()
        self._attached.enter_context(GradientHooks(self, self._parameters, lambda: self._scaling_to(self.loss_scale)))

    def detach(self) -> None:
        self._attached.close()

    @staticmethod
    def make_grad_scaler_hook(scales_book: Mapping[str, float]) -> Callable[[Tensor | None], Tensor | None]:
        """A tensor hook that gives a gradient the norm `scales_book["loss_scale"]`."""

        def scale(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            values, factor = local(gradient), float(scales_book[_MANUAL]) / (norm(gradient) + 1e-12)
            # In 16 bits, the factor for a zero gradient would be infinite.
            return in_place_of(gradient, (values.to(master_dtype(values.dtype)) * factor).to(values.dtype))

        return scale

    def _scaling_to(self, scales_book: Mapping[str, float]) -> HookFor:
        hook = self.make_grad_scaler_hook(scales_book)
        return lambda _: hook

    def _scale(self, name: str) -> float:
        if name not in self.loss_scale:
            raise KeyError(f"loss_scale has no entry {name!r}. The known names are {list(self.loss_scale)}.")
        return float(self.loss_scale[name])
