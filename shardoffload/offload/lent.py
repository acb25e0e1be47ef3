"""The plain tensor that stands in for a parameter during a pass, and how it keeps acting as that parameter."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardoffload import torch_private
from shardoffload.offload.versions import VersionCounters


class Lender:
    """Makes one parameter's lent weights, and knows those that are still alive. A model may keep one for good."""

    def __init__(
        self, name: str, parameter: Tensor, position: int, versions: VersionCounters, track: Callable[[Any], None]
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.position = position
        self.versions = versions
        self._track = track  # It connects a lent weight to autograd, if the parameter is trainable.
        self._lent: list[weakref.ref[LentWeight]] = []
        self.aliases: list[weakref.ref[Tensor]] = []  # what `.data` and `detach()` have given out

    def lend(self, values: Tensor) -> "LentWeight":
        weight = self._untracked(values)
        self._lent = _alive_and(self._lent, weight)
        return weight

    def follow_requires_grad(self) -> None:
        """Freezes or unfreezes the lent weights, as the parameter has been."""
        trainable = self.parameter.requires_grad
        for weight in (each() for each in self._lent):
            if weight is not None and weight.requires_grad != trainable:
                # A graph may have saved the weight. It keeps the old tensor, and the program's object gets a new one.
                with torch.inference_mode(False):
                    torch_private.become(weight, self._untracked(Tensor.detach(weight)))
                self._track(weight)

    def data_of(self, tensor: Tensor) -> Tensor:
        """The `.data` of a lent weight or of a view of one, whose writes are counted."""
        counter = self.versions.of_data(self.position)
        with torch.inference_mode(False):
            return self.noted(torch_private.sharing_version(counter, Tensor.detach(tensor)))

    def noted(self, alias: Tensor) -> Tensor:
        self.aliases = _alive_and(self.aliases, alias)
        return alias

    def _untracked(self, values: Tensor) -> "LentWeight":
        weight = torch_private.parameter_sharing_version(LentWeight, self.versions.of_weights[self.position], values)
        weight.__dict__ = self.parameter.__dict__
        weight.lender = self
        return weight


class LentWeight(nn.Parameter):
    """A parameter's whole values on the device. Operations take it as a plain tensor, and pay for no dispatch.

    It shares the parameter's attributes, and passes hooks, `.grad` and changes of `requires_grad` on to it. Writes
    are counted, and the engine hands their result to the source when the loan ends.
    """

    __slots__ = ("lender",)
    lender: Lender

    # To autograd, and to the compiler, it is the output of its loan. To programs it is a leaf, like its parameter.

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.grad_fn is None

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        return super().grad_fn if torch_private.is_tracing() else None

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, trainable: bool) -> None:
        self.lender.parameter.requires_grad = trainable
        self.lender.follow_requires_grad()

    def requires_grad_(self, requires_grad: bool = True) -> "LentWeight":
        self.requires_grad = requires_grad
        return self

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        return None if torch_private.is_tracing() else self.lender.parameter.grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self.lender.parameter.grad = gradient

    def register_hook(self, hook: Callable) -> RemovableHandle:
        return self.lender.parameter.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable) -> RemovableHandle:
        return self.lender.parameter.register_post_accumulate_grad_hook(hook)

    def detach(self) -> Tensor:
        return self.lender.noted(Tensor.detach(self))

    def __getitem__(self, index: Any) -> Tensor:
        return counting_data(super().__getitem__(index))

    def view(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return counting_data(super().view(*args, **kwargs))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.lender.data_of(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                f"'{self.lender.name}' cannot change its shape, dtype or device during a forward or backward, where "
                "it is a temporary copy. Resize or cast the model beforehand."
            )
        own = Tensor.detach(self)
        if values.is_set_to(own):
            return
        if torch.equal(own, values):  # It counts, as rounding may have hidden a change. Backward need not notice.
            torch.autograd.graph.increment_version(self.data)
            return
        # After `old = weight.data; weight.data = new`, a plain parameter's `old` still has the old values.
        for alias in (each() for each in self.lender.aliases):
            if alias is not None and alias.is_set_to(own):
                alias.data = own.clone()
        own.copy_(values.detach())

    def set_(self, source: Any, *geometry: Any) -> "LentWeight":  # type: ignore[override]
        """`register_parametrization` sets a weight to itself, which must not count as a write."""
        if geometry or not isinstance(source, Tensor):
            raise RuntimeError(f"'{self.lender.name}' is a temporary copy during a pass. Use copy_() to write it.")
        self.data = source
        return self

    def __deepcopy__(self, memo: dict) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(Tensor.detach(self).clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def has_aliases(self) -> bool:
        aliases = (each() for each in self.lender.aliases)
        return any(each is not None and each.untyped_storage() is self.untyped_storage() for each in aliases)


class _LentView(Tensor):
    """What indexing or `view` makes of a lent weight. A write through a plain view's `.data` would not be counted."""

    __torch_function__ = torch_private.no_torch_function

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        weight: Any = torch_private.viewed(self)
        return weight.lender.data_of(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


def counting_data(result: Any) -> Any:
    """If an operation's result is a view of a lent weight, has writes through its `.data` counted."""
    if torch.compiler.is_compiling() or type(result) is not Tensor:
        return result
    if isinstance(torch_private.viewed(result), LentWeight):
        result.__class__ = _LentView
    return result


def _alive_and(references: list[weakref.ref], newest: Tensor) -> list[weakref.ref]:
    alive = [each for each in references if each() is not None]
    alive.append(weakref.ref(newest))
    return alive
