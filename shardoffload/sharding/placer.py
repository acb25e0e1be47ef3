"""Decides when to plan again: as a job shows what it needs, and as other models join the process.

Under `device_memory="auto"`:

    first call           nothing is promoted, and the device's peak is measured
    after its backward   what is left, less headroom, is filled
    a larger input       enough state moves back first. The pass is measured, and the device is filled again
    a new kind of call   all state moves back first, since nothing is known about it

Each rank decides by itself before a call. Before an optimizer's step the ranks agree on the same plan, so that replicas
do a stock optimizer's arithmetic on the same kind of processor.
"""

import gc
import logging
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from humanfriendly import format_size
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.comm import Ranks
from shardoffload.errors import MemoryBudgetError
from shardoffload.memory import Allocator, Device
from shardoffload.memory.demand import Demand, budget_beside
from shardoffload.offload import Engine, tensors_in
from shardoffload.plan import MemoryPlan, predict
from shardoffload.plan.costs import total
from shardoffload.plan.sharing import Claim, Taken, share, share_what_is_free
from shardoffload.sharding.calls import counts_in, switches, tokens_in
from shardoffload.sharding.exchange import Exchange
from shardoffload.sharding.mover import Mover, move_together
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.updater import Updater

_MUCH_FASTER = 1.5
_SHARED_BY_RANKS = 0.9  # of a GPU. The rest is for each rank's CUDA context.
_log = logging.getLogger("shardoffload")
_placers: weakref.WeakKeyDictionary["Placer", None] = weakref.WeakKeyDictionary()  # in the order of wrapping
_numbers = count()
_has_advised_auto = False


def placer_of(shard: Shard) -> "Placer":
    return shard.placer


class Placer:
    """Owns one model's claim on the budgets, and keeps it up to date with what the model is seen to do.

    A model that is not on "auto" itself still tells the device's `Demand`, if there is one, so that others make room.
    """

    def __init__(
        self,
        claim: Claim,
        shards: list[Shard],
        ranks: Ranks,
        device: Device,
        exchange: Exchange,
        engine: Engine,
        mover: Mover,
        updater: Updater,
    ) -> None:
        self.claim = claim
        self.mover = mover
        self.updater = updater
        self.allocator: Allocator = shards[0].allocator
        self._number = next(_numbers)
        self._shards = shards
        self._ranks = ranks
        self._device = device
        self._engine = engine
        self._demand = Demand.of(device) if claim.is_automatic else None
        self._modules: list[weakref.ref[nn.Module]] = []  # See Note [No way back to the model].
        self._tokens = 0  # of its largest micro-batch
        self._has_gradients = False
        self._has_stepped = False
        self._has_reported = False
        self._planned_for: Hashable = None
        exchange.ranks_may_keep_other_weights = claim.is_automatic
        exchange.after_pass = self._after_pass
        for shard in shards:
            shard.placer = self
        _placers[self] = None

    def watch_calls(self, model: nn.Module) -> None:
        """Frameworks call the module, or its parts, without the wrapper."""

        def watched(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._engine.is_between_modules and not torch_private.in_backward():
                self.before_call(("module", name), tensors_in((args, kwargs)), {})
            return call(*args, **kwargs)

        for name, module in self._engine.hooked_modules(model).items():
            self._modules.append(weakref.ref(module))
            if self._demand:
                torch_private.wrap_call(module, partial(watched, name))

    def before_call(self, name: Hashable, inputs: Sequence[Tensor], keywords: Mapping[str, Any]) -> None:
        """Comes before a call of a module or a method."""
        demand = Demand.if_any(self._device)
        if not self._device.accelerator or (self._has_stepped and not demand):
            return
        parameters = [parameter for shard in self._shards for parameter in shard.parameters]
        records = torch.is_grad_enabled() and name != "generate"
        trains = records and any(each.requires_grad for each in (*inputs, *parameters))
        if trains or not self._has_gradients:
            self._tokens = max(self._tokens, tokens_in(inputs))
        if not demand or not self._engine.is_between_modules:
            return
        modules = [module for each in self._modules if (module := each()) is not None]
        kind = self._number, name, trains and switches(modules, parameters)
        outermost = not self._engine.in_a_call and not self._ranks.sequencer.phases
        demand.observe(_lasting_bytes(self.claim.device))
        demand.before_call(kind, inputs, counts_in(keywords), trains, outermost)
        if trains and not self.claim.may_start_accumulating and any(each.gradient.live for each in self._shards):
            self.claim = replace(self.claim, may_start_accumulating=True)
        if self._demand:
            self._replan_if_needed()
        else:
            _replan_automatic_models(self._device)

    def before_step(self, temporaries: Callable[[int], int] | None) -> None:
        """Every rank calls it. `temporaries` gives the bytes that a stock optimizer needs of a device of some size."""
        demand = self._demand
        if not self._device.accelerator or not self._has_gradients or (self._has_stepped and not demand):
            return
        self._has_stepped = True
        if not self.claim.placement.device_memory:
            self._advise_auto()
            return
        if demand:
            demand.observe(_lasting_bytes(self.claim.device))
            demand.before_step(temporaries(self._device.capacity or 0) if temporaries else 0)
        self._agree(demand, widens=temporaries is not None)
        self._replan_if_needed()

    def _after_pass(self, failed: bool, had_gradients: bool) -> None:
        """The peak is read at once, because the program may reset it before the next call."""
        self._has_gradients |= had_gradients and not failed
        demand = Demand.if_any(self._device)
        if demand and failed:
            demand.after_failure()
        elif demand:
            demand.observe(_lasting_bytes(self.claim.device))
            if had_gradients:
                demand.after_backward()

    # What is known

    def _seen_claim(self, tokens: int, micro_batches: int) -> Claim:
        """Tokens are rounded up to a power of two, so that batches of varying length seldom change the plan."""
        rounded = 1 << max(tokens - 1, 0).bit_length()
        workload = replace(self.claim.workload, tokens=rounded, micro_batches=micro_batches)
        machine = replace(self.claim.machine, accumulates=micro_batches > 1)
        return replace(self.claim, workload=workload, machine=machine)

    def _micro_batches(self) -> int:
        return max(self.claim.workload.micro_batches, *(shard.gradient.micro_batches for shard in self._shards))

    def _agree(self, demand: Demand | None, widens: bool) -> None:
        """All ranks plan for the largest need, and for the smallest device."""
        widens |= self.claim.may_start_accumulating or any(shard.gradient.is_widened for shard in self._shards)
        mine: dict[str, float] = {"tokens": self._tokens, "micro_batches": self._micro_batches(), "widens": widens}
        if demand:
            mine |= {"need": demand.assumed, "negated_room": -(demand.usable or math.inf)}
        most = self._ranks.meet("place the model's state", mine, lambda a, b: {key: max(a[key], b[key]) for key in a})
        self.claim = self._seen_claim(most["tokens"], most["micro_batches"])
        self.claim = replace(self.claim, may_start_accumulating=bool(most["widens"]))
        if demand:
            demand.assumed = most["need"]
            demand.usable = None if most["negated_room"] == -math.inf else -most["negated_room"]

    def present_claim(self) -> Claim:
        claim = self.claim
        if not self._has_stepped and self._tokens:
            claim = self._seen_claim(self._tokens, self._micro_batches())
        if self._demand and not self._demand.has_trained:
            claim = replace(claim, workload=replace(claim.workload, trains=False))
        return claim if self._engine.is_between_modules else replace(claim, fixed=self.allocator.plan)

    # Planning again

    def _replan_if_needed(self) -> None:
        claim = self.claim
        demand = self._demand
        facts = (claim.workload, claim.may_start_accumulating, demand and (demand.assumed, demand.usable))
        if facts == self._planned_for:
            return
        self._planned_for = facts
        placers = _sharing_with(claim)
        claims = [placer.present_claim() for placer in placers]
        with suppress(MemoryBudgetError):  # The present plans stand, and an allocation that passes them says why.
            if demand:
                claims, plans = share_what_is_free(claims, claim.device, demand.assumed, self._budget(demand))
            else:
                plans = [plan for plan, _ in share(claims)]
            if move_together([placer.mover for placer in placers], plans, self._device):
                for placer, planned in zip(placers, claims, strict=True):
                    placer.claim = replace(placer.claim, chosen=planned.chosen)
        if demand:
            demand.restart(_lasting_bytes(claim.device))
            self._report_choice(before=claim.chosen)

    def _budget(self, demand: Demand) -> int:
        if demand.assumed == math.inf:
            return 0
        # Ranks that share a GPU all see the same free memory.
        own_share = (self._device.capacity or math.inf) * _SHARED_BY_RANKS / self._ranks.on_this_device
        usable = demand.usable if self._ranks.on_this_device == 1 else int(min(demand.usable or math.inf, own_share))
        return budget_beside(demand.assumed, usable)

    def _report_choice(self, before: tuple[int, int] | None) -> None:
        if self.claim.chosen and self.claim.chosen != before and self._ranks.rank == 0:
            _log.log(
                logging.INFO if self._has_reported else logging.WARNING,  # A warning shows with no logging set-up.
                'shardoffload: "auto" chose device_memory=%d and activation_memory=%d, and keeps %s on the device.',
                *self.claim.chosen,
                format_size(total(self.allocator.plan.planned, "device"), binary=True),
            )
            self._has_reported = True

    def _advise_auto(self) -> None:
        """Says once if the memory that the first step left unused would make a large difference."""
        global _has_advised_auto
        usable = self._device.usable_bytes()
        if _has_advised_auto or self._ranks.rank or not usable:
            return
        claim = self._seen_claim(self._tokens, self._micro_batches())
        need = max(self._device.peak_bytes() - self.mover.lasting_bytes, 1)
        automatic = replace(claim, placement=replace(claim.placement, device_memory="auto"))
        with suppress(MemoryBudgetError):
            plans = [self.allocator.plan, replace(automatic, chosen=(budget_beside(need, usable), need)).plan({})]
            now, then = (predict(claim.layout, each.tiers, each.machine, claim.workload).seconds for each in plans)
            if now > then * _MUCH_FASTER:
                _has_advised_auto = True
                _log.warning(
                    'shardoffload: %s of the GPU is unused. Placement(device_memory="auto") would fill it, which '
                    "should make each step much faster.",
                    format_size(usable - need, binary=True),
                )


# The models of this process


def room_for(claim: Claim) -> Taken:
    """What the models that are already wrapped will keep of a new model's budgets. Raises if they cannot all fit."""
    others = [placer.present_claim() for placer in _sharing_with(claim)]
    return share([*others, claim])[-1][1] if others else {}


def make_room_for(claim: Claim, plan: MemoryPlan, device: Device) -> None:
    """Has those models give up what the new plan needs."""
    if demand := Demand.if_any(device):
        demand.before_another_model()
        _replan_automatic_models(device)
    placers = _sharing_with(claim)
    if placers:
        shares = share([*(placer.present_claim() for placer in placers), replace(claim, fixed=plan)])
        move_together([placer.mover for placer in placers], [plan for plan, _ in shares[:-1]], device)


def unallocated_host_bytes() -> int:
    """What wrapped models will still allocate, such as the optimizer's state before the first step."""
    allocators = [placer.allocator for placer in _placers]
    return sum(max(total(each.plan.planned, "cpu") - total(each.held(), "cpu"), 0) for each in allocators)


def _sharing_with(claim: Claim) -> list[Placer]:
    def shares(other: Claim) -> bool:
        on_device = other.device == claim.device and _has_device_budget(claim) and _has_device_budget(other)
        return on_device or bool(claim.placement.host_memory and other.placement.host_memory)

    if any(shares(placer.claim) and placer.claim.layout is not claim.layout for placer in _placers):
        gc.collect()  # A model that has been deleted holds its share until the collector finds it.
    return [placer for placer in _placers if shares(placer.claim)]


def _has_device_budget(claim: Claim) -> bool:
    return claim.is_automatic or bool(claim.stated_device_memory)


def _lasting_bytes(device: Hashable) -> int:
    budgeted = (placer for placer in _placers if placer.claim.device == device and _has_device_budget(placer.claim))
    return sum(placer.mover.lasting_bytes for placer in budgeted)


def _replan_automatic_models(device: Device) -> None:
    """Any one of them plans for all."""
    automatic = [placer for placer in _placers if placer.claim.is_automatic and placer.claim.device == device.identity]
    if automatic:
        automatic[0]._replan_if_needed()
