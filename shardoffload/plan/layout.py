"""Lays parameters out in flat buckets that can be cut into equal shards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import nn

from shardoffload.plan.units import Unit

# Members and shards start on a multiple of this many elements, as vectorised kernels expect.
ALIGNMENT = 32

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dimensions


@dataclass(frozen=True)
class Member:
    """A parameter's place in its bucket."""

    names: tuple[str, ...]  # several if it is tied
    shape: tuple[int, ...]
    offset: int
    memory_format: torch.memory_format = torch.contiguous_format  # in which forward gets it

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def span(self) -> range:
        return range(self.offset, self.offset + math.prod(self.shape))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return _strides(self.shape, self.memory_format)


@dataclass(frozen=True)
class BucketLayout:
    """Parameters that are needed by the same units, and alike in dtype and trainability."""

    index: int
    members: tuple[Member, ...]
    units: tuple[str, ...]
    tied: bool  # needed at separate points of a pass
    read_in_backward: bool
    trainable: bool
    dtype: torch.dtype  # as the model had it
    compute_dtype: torch.dtype
    shards: int
    shard_size: int

    @property
    def size(self) -> int:
        return self.shards * self.shard_size

    @cached_property
    def has_other_memory_formats(self) -> bool:
        return any(member.memory_format != torch.contiguous_format for member in self.members)

    def shard_span(self, shard: int) -> range:
        return range(shard * self.shard_size, (shard + 1) * self.shard_size)

    def member_span(self, position: int, shard: int) -> range:
        """The flat range of a member that falls in a shard. It may be empty."""
        span, start = self.members[position].span, shard * self.shard_size
        first, last = (min(max(cut - span.start, 0), len(span)) for cut in (start, start + self.shard_size))
        return range(first, last)


@dataclass(frozen=True)
class Layout:
    buckets: tuple[BucketLayout, ...]
    last_unit: str | None = None  # in the model's order

    @cached_property
    def units(self) -> dict[str, tuple[int, ...]]:
        """The buckets that each unit needs, by the unit's module name."""
        needs = defaultdict(list)
        for bucket in self.buckets:
            for unit in bucket.units:
                needs[unit].append(bucket.index)
        return {unit: tuple(indices) for unit, indices in needs.items()}


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """Small updates vanish in 16 bits, so trainable weights are kept in at least 32."""
    return torch.promote_types(dtype, torch.float32)


def lay_out(
    model: nn.Module, groups: Sequence[Sequence[Unit]], compute_dtype: torch.dtype | None = None, shards: int = 1
) -> Layout:
    """Buckets for `groups` of units, in the model's order. A parameter that groups share gets its own."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    needed_by: dict[nn.Parameter, dict[int, None]] = defaultdict(dict)
    for number, group in enumerate(groups):
        for unit in group:
            for parameter in unit.parameters:
                needed_by[parameter][number] = None

    keep_their_dtype = _kept_wide(model, compute_dtype)
    alike = defaultdict(list)
    for parameter, numbers in needed_by.items():
        cast = compute_dtype and parameter.dtype in _CASTABLE and parameter not in keep_their_dtype
        computed_in = compute_dtype if compute_dtype and cast else parameter.dtype
        alike[tuple(numbers), parameter.requires_grad, parameter.dtype, computed_in].append(parameter)

    buckets: list[BucketLayout] = []
    for (owners, trainable, dtype, computed_in), parameters in alike.items():
        members, size = [], 0
        for parameter in parameters:
            members.append(Member(tuple(names[parameter]), tuple(parameter.shape), size, _memory_format(parameter)))
            size += _round_up(parameter.numel(), ALIGNMENT)
        units = tuple(unit.name for number in owners for unit in groups[number])
        buckets.append(
            BucketLayout(
                index=len(buckets),
                members=tuple(members),
                units=units,
                tied=len(owners) > 1,
                read_in_backward=not all(isinstance(model.get_submodule(u), nn.Embedding) for u in units),
                trainable=trainable,
                dtype=dtype,
                compute_dtype=computed_in,
                shards=shards,
                shard_size=_round_up(max(size, 1), ALIGNMENT * shards) // shards,
            )
        )
    return Layout(tuple(buckets), groups[-1][-1].name if groups else None)


@cache
def _strides(shape: tuple[int, ...], memory_format: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def _memory_format(parameter: nn.Parameter) -> torch.memory_format:
    """Convolutions choose their kernel by strides, and `is_contiguous` cannot tell the formats of a 1x1 apart."""
    shape = tuple(parameter.shape)
    for memory_format in (torch.contiguous_format, _CHANNELS_LAST.get(len(shape))):
        if memory_format and parameter.stride() == _strides(shape, memory_format):
            return memory_format
    return torch.contiguous_format


def _kept_wide(model: nn.Module, compute_dtype: torch.dtype | None) -> set[nn.Parameter]:
    """Weights that must match fp32 running statistics, or that the model declares to be fp32."""
    kept: set[nn.Parameter] = set()
    if compute_dtype not in (torch.float16, torch.bfloat16):
        return kept
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            kept.update(module.parameters(recurse=False))
        if declared := _declared_fp32(module, compute_dtype):
            kept.update(
                each for name, each in module.named_parameters() if any(part in f".{name}." for part in declared)
            )
    return kept


def _declared_fp32(module: nn.Module, compute_dtype: torch.dtype | None) -> list[str]:
    """Text that the names of such weights contain, by the rules of the library that the module is from."""
    kind = type(module)  # A wrapper such as PEFT's passes its module's attributes through, but not its class's.
    declared = list(getattr(kind, "_keep_in_fp32_modules", None) or ())
    if not hasattr(kind, "_keep_in_fp32_modules_strict"):  # diffusers matches whole parts of a name, in any dtype.
        return [f".{part}." for part in declared]
    strict = list(kind._keep_in_fp32_modules_strict or ())  # transformers keeps only these in bf16.
    return strict + declared if compute_dtype == torch.float16 else strict


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
