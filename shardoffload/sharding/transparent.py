"""A wrapper that stays out of every name."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn

from shardoffload import torch_private


class TransparentWrapper(nn.Module):
    """Stands in for `module`, whose children, parameters and buffers it shares rather than holding it as a child.

    So every way of listing them agrees with the plain model, also from a module around the wrapper, and one that
    is assigned to the wrapper is the module's.
    """

    module: Any

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the module is written to it too, or its forward would go on with the old value."""
        if name == "module":
            vars(self).update(torch_private.registries(value), module=value)
            vars(self).pop("training", None)  # The module's is read instead.
        elif self._belongs_to_the_module(name, value):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def _belongs_to_the_module(self, name: str, value: Any) -> bool:
        if "module" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            return False
        return isinstance(value, nn.Module | nn.Parameter | nn.Buffer) or hasattr(self.module, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module!r})"

    # The module itself takes the wrapper's place at the root, and its own versions of these methods run.

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return self.module.named_modules(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self.module.named_buffers(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)
