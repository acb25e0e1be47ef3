"""Follows tensors into the containers that models take and return."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Containers keep their type, and also their identity if nothing in them changed."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _replaced(value, dict(value.items()), function, type(value).__setitem__)
    if is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in fields(value)}
        return _replaced(value, members, function, object.__setattr__)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _replaced(container: Any, members: dict, function: Callable, assign: Callable) -> Any:
    result = container
    for key, old in members.items():
        if (new := map_tensors(function, old)) is not old:
            result = copy.copy(container) if result is container else result
            assign(result, key, new)
    return result
