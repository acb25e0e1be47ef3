"""Python stand-ins for what a backend written in C++ would provide: allocators, generators and a known name."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from shardoffload.testing.sim import module, private, storage

_ACCELERATOR_FUNCTIONS = (
    "current_stream",
    "empty_cache",
    "get_memory_info",
    "max_memory_allocated",
    "memory_allocated",
    "reset_peak_memory_stats",
    "synchronize",
)


def apply_all() -> None:
    _answer_for_the_accelerator()
    _allocate_storages()
    _make_generators()
    _keep_ddps_flags_on_the_cpu()
    _pass_kernelize()


def _answer_for_the_accelerator() -> None:
    """`torch.accelerator` now means sim, but asks C++, which knows nothing of our streams, memory or random state."""
    for name in _ACCELERATOR_FUNCTIONS:
        setattr(torch.accelerator, name, getattr(module, name))
    accelerator_random = getattr(torch.accelerator, "random", None)  # New in torch 2.14.
    if accelerator_random is not None:
        accelerator_random.get_rng_state = module.get_rng_state


def _allocate_storages() -> None:
    """deepcopy and torch.load call `UntypedStorage(nbytes, device=...)`, for which C++ has no allocator."""
    construct = torch.UntypedStorage.__new__

    def __new__(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        if not _is_sim(kwargs.get("device")):
            return construct(cls, *args, **kwargs)
        on_host: torch.UntypedStorage = construct(cls, *args)
        allocated = torch.empty(on_host.nbytes(), dtype=torch.uint8, device=kwargs["device"]).untyped_storage()
        return allocated if not args or isinstance(args[0], int) else allocated.copy_(on_host)

    torch.UntypedStorage.__new__ = staticmethod(__new__)  # type: ignore[method-assign, assignment]


def _make_generators() -> None:
    """`torch.Generator("sim")` gives a CPU generator that reports the device. Other devices get torch's own."""
    original: Any = torch.Generator

    class AnyGenerator(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    class Generator(original, metaclass=AnyGenerator):
        device = storage.device()

        def __new__(cls, device: Any = "cpu") -> Any:
            return original.__new__(cls) if _is_sim(device) else original(device)

    torch.Generator = Generator  # type: ignore[misc]


def _keep_ddps_flags_on_the_cpu() -> None:
    """To find unused parameters on a device, DistributedDataParallel would need C++'s pinned allocator."""
    construct = DistributedDataParallel.__init__

    @wraps(construct)
    def __init__(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        flags = private.used_parameter_map(self)
        if flags is not None and _is_sim(flags.device):
            flags.data = torch.zeros_like(flags, device="cpu")

    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign]


def _pass_kernelize() -> None:
    """transformers loads each model through `kernels.kernelize`, which refuses device types that it does not list.

    Once past that check it finds no kernels for ours, and leaves the model as it is.
    """
    if importlib.util.find_spec("kernels") is None:
        return
    kernelize = getattr(importlib.import_module("kernels"), "kernelize", None)
    namespace = getattr(kernelize, "__globals__", {})
    validate: Callable[[str], None] | None = namespace.get("_validate_device_type")
    if validate is not None:
        namespace["_validate_device_type"] = lambda name: None if name == storage.NAME else validate(name)


def _is_sim(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == storage.NAME
