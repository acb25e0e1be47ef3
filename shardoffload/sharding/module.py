"""The module that users hold."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial, wraps
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardoffload.buckets import DeviceLike
from shardoffload.comm import join_ranks
from shardoffload.memory import Device
from shardoffload.memory.host import claim_fair_share_of_cores
from shardoffload.meter import Meter, StepSummary
from shardoffload.offload import map_tensors, tensors_in
from shardoffload.offload.arguments import moved_to
from shardoffload.plan import ClassesOrNames, MemoryReport, Placement, automatic_groups, lay_out, master_dtype
from shardoffload.sharding.agreement import require_same, require_shardable, together
from shardoffload.sharding.build import shard_model
from shardoffload.sharding.copies import copies_on_first_rank, gathering_batches
from shardoffload.sharding.direct_calls import cover_direct_calls
from shardoffload.sharding.foreign import refuse_foreign_trainers
from shardoffload.sharding.mixed_dtypes import MixedDtypes
from shardoffload.sharding.parameter import ShardedParameter
from shardoffload.sharding.shards.clipping import clip
from shardoffload.sharding.summon import summoned
from shardoffload.sharding.tensors.sameness import require_same_tensors
from shardoffload.sharding.tensors.tensor import ShardedTensor
from shardoffload.sharding.transparent import TransparentWrapper

_COMPUTE_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ShardedModule(TransparentWrapper):
    """Shards `module` in place. `ShardedOffloadModel` documents the keywords."""

    def __init__(
        self,
        module: nn.Module,
        *,
        device: Device | DeviceLike = None,
        compute_dtype: torch.dtype | None = None,
        no_split_module_classes: ClassesOrNames | None = None,
        placement: Placement = Placement(),  # noqa: B008 (it is frozen)
        process_group: dist.ProcessGroup | None = None,
        shard_size: int | None = None,
        shared_memory: bool = True,
        pin_memory: bool = True,
        timeout: timedelta = timedelta(minutes=10),
    ) -> None:
        super().__init__()
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ValueError(f"timeout={timeout!r} is not a positive timedelta, such as timedelta(minutes=10).")
        self._device, ranks = join_ranks(device, process_group, timeout, pin_memory)
        self.ranks = ranks

        with together(ranks, "wrap its model"):
            require_shardable(module)
            _require_valid(compute_dtype, placement, shard_size, ranks.size)
            groups = automatic_groups(module, no_split_module_classes)
            self.layout = lay_out(module, groups, compute_dtype, shard_size or ranks.size)
        options = {
            "device": (self.device.type, self._device.accelerator),
            "compute_dtype": compute_dtype,
            "placement": replace(placement, disk_path=placement.disk_path and "..."),  # Paths may differ by host.
            "shard_size": shard_size,
            "shared_memory": shared_memory,
        }
        require_same(ranks, module, self.layout, options)
        ranks.split_into_replicas(shard_size or ranks.size)
        claim_fair_share_of_cores(ranks.count_sharing_cores())

        self.compute_dtype = compute_dtype
        self._meter = Meter()
        with torch.inference_mode(False):
            self._sharded = shard_model(module, self.layout, placement, ranks, self._device, shared_memory, self._meter)
        self._mixed_dtypes = MixedDtypes(module, compute_dtype, self._sharded.engine)
        cover_direct_calls(module, self._mixed_dtypes)
        self.module = module

    @property
    def device(self) -> torch.device:
        """Where forward and backward run."""
        return self._device.torch_device

    @property
    def dtype(self) -> torch.dtype:
        """What they compute in."""
        dtypes = (bucket.compute_dtype for bucket in self.layout.buckets)
        return self.compute_dtype or next(dtype for dtype in dtypes if dtype.is_floating_point)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        refuse_foreign_trainers(name)
        attribute = super().__getattr__(name)
        return wraps(attribute)(partial(self._call, attribute)) if inspect.ismethod(attribute) else attribute

    def _call(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """A method such as `generate` is one region, however often each rank calls the model in it.

        One that is given no tensor, such as `merge_adapter`, works on the masters unless it calls the model.
        """
        sequencer = self.ranks.sequencer
        outermost = not sequencer.phases
        inputs = tensors_in((args, kwargs))
        outputs: list[Any] = []
        if inputs:
            name = "forward" if function is self.module else function.__name__
            self._sharded.placer.before_call(name, inputs, kwargs)
        with (
            moved_to(self.device, (args, kwargs)) as (args, kwargs),
            self._sharded.engine.calling(outputs, is_forward=bool(inputs)),
            self._mixed_dtypes.allowed_for(inputs),
        ):
            outputs.append(function(*args, **kwargs))
            ends_a_region = outermost and bool(sequencer.phases)
            if ends_a_region:
                differentiable_here = any(each.requires_grad for each in tensors_in(outputs))
                sequencer.differentiable = differentiable_here
        left_out = ends_a_region and sequencer.differentiable and not differentiable_here
        return map_tensors(self._joining_backward, outputs[0]) if left_out else outputs[0]

    def _joining_backward(self, output: Tensor) -> Tensor:
        """This rank's path met no trainable weight, but the others' backward needs it all the same."""
        zero = torch.zeros((), requires_grad=True)
        zero.register_hook(lambda _: self._sharded.engine.notice_backward())
        return output + zero.to(output) if output.is_floating_point() else output

    # Training

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the whole model's norm, and returns it. Every rank must call it."""
        norm = clip(self._sharded.shards, float(max_norm), float(norm_type))
        return torch.tensor(norm, dtype=master_dtype(self.dtype))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for shard in self._sharded.shards:
            for position in list(shard.gradient.present):
                shard.gradient.reset(position, set_to_none)

    def no_sync(self) -> AbstractContextManager[None]:
        """Changes nothing: gradients accumulate sharded with or without it."""
        return nullcontext()

    def join(self) -> AbstractContextManager[None]:
        """Inside it, ranks may run different numbers of forward passes. They leave it together."""
        return self.ranks.sequencer.region("join()")

    # Whole weights

    def full_state_dict(self) -> dict[str, Any]:
        """Call it on every rank. Rank 0 gets whole CPU tensors in their original dtypes, the others `{}`."""
        state = self.state_dict(keep_vars=True)
        distinct = {id(value): value for value in state.values()}
        copies: dict[int, Any] = {}
        for batch in gathering_batches(each for each in distinct.values() if isinstance(each, ShardedParameter)):
            copies.update(zip(map(id, batch), copies_on_first_rank(batch), strict=False))
        for key, value in distinct.items():  # A hook may have added views of parameters, which all ranks gather.
            if isinstance(value, Tensor) and not isinstance(value, ShardedParameter):
                whole = value.whole() if isinstance(value, ShardedTensor) else value.detach()
                copies[key] = whole.to("cpu", copy=True)
        return {original_name(key): copies.get(id(each), each) for key, each in state.items() if self.ranks.rank == 0}

    def summon_full_params(self, module: nn.Module | None = None) -> AbstractContextManager[None]:
        """Whole weights on the CPU, to read or edit, on every rank. Rank 0's edits are kept."""
        return summoned(self.module if module is None else module)

    # Reports

    def memory_report(self) -> MemoryReport:
        chosen = self._sharded.placer.claim.chosen or (None, None)
        return MemoryReport(dict(self._sharded.plan.planned), dict(self._sharded.allocator.held()), *chosen)

    def step_summary(self) -> StepSummary:
        """Where this rank's time and bytes went since the last call, or since wrapping."""
        return self._meter.read()

    @property
    def planned_traffic(self) -> dict[str, int]:
        """The bytes of `step_summary` that the plan expects of one forward and backward."""
        return dict(self._sharded.plan.traffic)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes whole tensors, which must be the same on all ranks, or another wrapped model's sharded ones."""
        names = [name for name, _ in self.named_parameters() if name in state_dict]
        plain = [state_dict[name] for name in names if type(state_dict[name]) in (Tensor, nn.Parameter)]
        require_same_tensors(self.ranks, "the weights in load_state_dict()", plain)  # before any of them changes
        return super().load_state_dict(state_dict, *args, **kwargs)

    # What a sharded model refuses

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `half` end up here. They may only confirm what was chosen at wrapping."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        result = fn(probe)
        if (result.dtype, result.device) != (probe.dtype, probe.device):
            raise RuntimeError(
                "A sharded model cannot be moved or cast. Pass `device` and `compute_dtype` when wrapping."
            )
        self._require_same_memory_formats(fn)
        return self

    def _require_same_memory_formats(self, convert: Callable[[Tensor], Tensor]) -> None:
        filters = (member for bucket in self.layout.buckets for member in bucket.members if len(member.shape) > 3)
        for (dimensions, memory_format), name in {(len(f.shape), f.memory_format): f.name for f in filters}.items():
            probe = torch.empty([2] * dimensions, dtype=self.dtype, device=self.device, memory_format=memory_format)
            if convert(probe).stride() != probe.stride():
                raise RuntimeError(f"'{name}' is sharded, so its memory format is fixed. Choose it before wrapping.")

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("No single rank holds this model. Call model.export(directory) on every rank.")

    push_to_hub = save_pretrained

    def __deepcopy__(self, memo: dict) -> Any:
        return next(self.parameters()).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next(self.parameters()).__reduce_ex__(protocol)


def original_name(key: str) -> str:
    """A key as it was before `torch.compile` or `checkpoint_wrapper` wrapped modules on its path."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _require_valid(compute_dtype: Any, placement: Any, shard_size: Any, size: int) -> None:
    if compute_dtype not in _COMPUTE_DTYPES:
        raise ValueError(f"compute_dtype={compute_dtype!r} is not one of {_COMPUTE_DTYPES}.")
    if not isinstance(placement, Placement):
        raise TypeError(f"placement={placement!r} is not a Placement, such as Placement(params='device').")
    if shard_size is not None and (not isinstance(shard_size, int) or shard_size < 1 or size % shard_size):
        raise ValueError(f"shard_size={shard_size!r} must be a positive divisor of the number of ranks, {size}.")
