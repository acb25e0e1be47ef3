"""Nested Python values as JSON, with their tensors set aside. Unlike pickle, decoding builds only data.

None, booleans, integers, finite floats, strings and lists stand for themselves. Anything else is an
object with one key, which names its type.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardoffload.checkpoint.files import DTYPE_NAMES, DTYPES
from shardoffload.errors import CheckpointError

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TENSOR_KINDS: dict[str, Callable[[Tensor], Any]] = {
    "tensor": lambda tensor: tensor,
    "array": lambda tensor: tensor.numpy(),
    "scalar": lambda tensor: tensor.numpy()[()],
}
_OTHER_KINDS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "float": float,
    "dict": dict,
    "counter": lambda items: Counter(dict(items)),
    "bytes": bytes.fromhex,
    "path": Path,
    "dtype": DTYPES.__getitem__,
}


def encode(value: Any, where: str, store: Callable[[str, Tensor], str]) -> Any:
    """`store` is given each tensor with its place in the value, and returns the key to find it under."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{where}/{index}", store) for index, item in enumerate(items)]

    match value:
        case Tensor(layout=torch.strided, is_meta=False) if value.dtype in DTYPE_NAMES:
            return {"tensor": store(where, value)}
        case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: store(where, torch.from_numpy(np.array(value, order="C")))}
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return each(value)
        case tuple() | set() | frozenset():
            return {next(name for name, kind in _SEQUENCES.items() if isinstance(value, kind)): each(value)}
        case Mapping():
            items = [[encode(k, where, store), encode(v, f"{where}/{k}", store)] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": items}
        case bytes():
            return {"bytes": value.hex()}
        case Path():
            return {"path": str(value)}
        case torch.dtype() if value in DTYPE_NAMES:
            return {"dtype": DTYPE_NAMES[value]}
    what = f"{value.layout} {value.dtype} on {value.device}" if isinstance(value, Tensor) else type(value).__name__
    raise CheckpointError(
        f"{where} is a {what}, and a checkpoint holds only data: dense tensors, arrays, numbers, text and "
        "containers of those. Pass an object's state_dict() in its place."
    )


def decode(node: Any, fetch: Callable[[str], Any]) -> Any:
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, body),) = node.items()
    if kind in _TENSOR_KINDS:
        return _TENSOR_KINDS[kind](fetch(body))
    return _OTHER_KINDS[kind](decode(body, fetch))
