"""Follows tensors into the containers that models take and return."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import fields, is_dataclass
from operator import is_
from typing import Any

from torch import Tensor


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, on_copy: Callable[[Any, Any], None] | None = None
) -> Any:
    """Containers keep their type, and also their identity if nothing in them changed.

    Where something did, `on_copy` is given the container and its copy.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, on_copy) for item in value]
        if all(map(is_, items, value)):
            return value
        result = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, MutableMapping):
        result = _replaced(value, dict(value.items()), function, on_copy, type(value).__setitem__)
    elif is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in fields(value)}
        result = _replaced(value, members, function, on_copy, object.__setattr__)
    else:
        return value
    if on_copy and result is not value:
        on_copy(value, result)
    return result


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _replaced(container: Any, members: dict, function: Callable, on_copy: Callable | None, assign: Callable) -> Any:
    result = container
    for key, old in members.items():
        new = map_tensors(function, old, on_copy)
        if new is not old:
            result = copy.copy(container) if result is container else result
            assign(result, key, new)
    return result
