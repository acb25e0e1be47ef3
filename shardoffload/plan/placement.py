"""The user's statement of where shards live and how much memory there is."""

import os
import re
from dataclasses import dataclass
from typing import Literal, get_args

from humanfriendly import parse_size

Tier = Literal["device", "cpu", "disk"]
Kind = Literal["params", "masters", "grads", "optimizer", "buffers"]


@dataclass(frozen=True)
class Placement:
    """The tier of each kind of state, and optional budgets in bytes or as text such as `"20GiB"`.

    State is promoted to the device as far as `device_memory` (per GPU, activations included) allows,
    and spills to `disk_path` beyond `host_memory` (per host). All models of a process share these budgets.
    `activation_memory` is left free where compute runs: by default, 30% of `device_memory`.

    `device_memory="auto"` measures what forward and backward need, and fills the rest of the GPU.
    `update` says which processor steps state that is off the device: by default both do. The result is the same.
    """

    params: Tier = "cpu"
    grads: Tier = "cpu"
    optimizer: Tier = "cpu"
    activations: Literal["device", "cpu"] = "device"
    device_memory: int | str | None = None
    host_memory: int | str | None = None
    disk_path: str | os.PathLike[str] | None = None
    activation_memory: int | str | None = None
    update: Literal["auto", "cpu", "device"] = "auto"

    def __post_init__(self) -> None:
        for field in ("params", "grads", "optimizer", "activations"):
            choices = ("device", "cpu") if field == "activations" else get_args(Tier)
            if (tier := getattr(self, field)) not in choices:
                raise ValueError(f"Placement({field}={tier!r}) is not a tier. Choose from {choices}.")
            if tier == "disk" and self.disk_path is None:
                raise ValueError(f"Placement({field}='disk') needs disk_path, a folder on a fast local disk.")
        if self.update not in ("auto", "cpu", "device"):
            raise ValueError(f"Placement(update={self.update!r}) is not a processor. Choose 'auto', 'cpu' or 'device'.")
        for field in ("device_memory", "host_memory", "activation_memory"):
            size = getattr(self, field)
            if size is not None and (field, size) != ("device_memory", "auto"):
                object.__setattr__(self, field, _bytes(field, size))


def size_text(nbytes: int) -> str:
    """At least `nbytes`, and at most a tenth more, as a budget would be typed."""
    units = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
    return next((f"{-(-nbytes // size)}{unit}" for unit, size in units.items() if nbytes >= 10 * size), str(nbytes))


def _bytes(field: str, size: int | float | str) -> int:
    # The parser would read "20 gallons" as gigabytes, and "1,5GB" not as the writer meant.
    well_formed = re.fullmatch(r"\s*\d+(\.\d+)?\s*(b|bytes|[kmgt](i?b)?)?\s*", str(size), re.IGNORECASE)
    if well_formed and (count := int(parse_size(str(size)))) > 0:
        return count
    examples = "'20GiB', or 'auto'" if field == "device_memory" else "'20GiB'"
    raise ValueError(f"Placement({field}={size!r}) is not a size. Give a number of bytes, or text like {examples}.")
