"""Decides when to plan again: as a job shows what it needs, and as other models join the process.

Under `device_memory="auto"`:

    first call         nothing is promoted, and the device's peak is measured
    after its backward what is left, less headroom, is filled
    a larger input     enough state moves back first. The pass is measured, and the device is filled again
    a new kind of call all state moves back first, since nothing is known about it

Each rank decides by itself before a call. Before an optimizer's step the ranks agree on the same plan, so that replicas
do a stock optimizer's arithmetic on the same kind of processor.
"""

import gc
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from humanfriendly import format_size
from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.comm import Ranks
from shardoffload.errors import MemoryBudgetError
from shardoffload.memory import Allocator, Device
from shardoffload.memory.demand import Awaited, Demand, budget_beside
from shardoffload.offload import Engine, tensors_in
from shardoffload.plan import MemoryPlan, predict
from shardoffload.plan.costs import total
from shardoffload.plan.sharing import Claim, Taken, share
from shardoffload.sharding.exchange import Exchange
from shardoffload.sharding.input_sizes import InputSizes, counts_in, tokens_in
from shardoffload.sharding.mover import Mover
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.updater import Updater

_MUCH_FASTER = 1.5
_log = logging.getLogger("shardoffload")
_placers: WeakKeyDictionary["Placer", None] = WeakKeyDictionary()  # in the order of wrapping
_has_advised_auto = False


def placer_of(shard: Shard) -> "Placer":
    return shard.placer


class Placer:
    """Owns one model's claim on the budgets, and keeps it up to date with what the model is seen to do."""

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
        self._shards = shards
        self._ranks = ranks
        self._device = device
        self._exchange = exchange
        self._engine = engine
        self._demand = Demand.of(device) if claim.is_automatic else None
        self._sizes = InputSizes()
        self._trains = any(bucket.trainable for bucket in claim.layout.buckets)
        self._tokens = 0  # of its largest micro-batch
        self._backwards_seen = 0
        self._has_stepped = False
        self._has_reported = False
        self._planned_for: Hashable = None
        exchange.ranks_may_keep_other_weights = claim.is_automatic
        for shard in shards:
            shard.placer = self
        _placers[self] = None

    def watch_calls(self, model: nn.Module) -> None:
        """Frameworks call the module, or its parts, without the wrapper."""

        def watched(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._engine.is_between_modules and not torch_private.in_backward():
                self.before_call(name, tensors_in((args, kwargs)), {})
            return call(*args, **kwargs)

        for name, module in self._engine.hooked_modules(model).items() if self._demand else ():
            torch_private.wrap_call(module, partial(watched, name))

    def before_call(self, name: Hashable, inputs: Sequence[Tensor], keywords: dict[str, Any]) -> None:
        """Makes room for a call of a module or a method, or fills the room that an earlier one did not need."""
        if not self._device.accelerator or (self._has_stepped and not self._demand):
            return
        trains = torch.is_grad_enabled() and self._trains and name != "generate"
        if trains or not self._trains:
            self._tokens = max(self._tokens, tokens_in(inputs))
        demand = self._demand
        if not demand or not self._engine.is_between_modules:
            return
        self._observe(demand)
        growth = self._sizes.growth((name, trains), inputs, counts_in(keywords))
        outermost = not self._engine.in_a_call and not self._ranks.sequencer.phases
        if outermost and growth < math.inf and self._is_time_to_fill(demand, trains):
            demand.settle()
        demand.expect(growth, Awaited.BACKWARD if trains else Awaited.FORWARD)
        if trains and not self.claim.may_start_accumulating and any(each.gradient.live for each in self._shards):
            self.claim = replace(self.claim, may_start_accumulating=True)
        self._replan_if_needed()

    def before_step(self) -> None:
        """Every rank calls it."""
        if not self._device.accelerator or not self._exchange.backwards or (self._has_stepped and not self._demand):
            return
        self._has_stepped = True
        demand = self._demand
        if not self.claim.placement.device_memory:
            self._advise_auto()
            return
        if demand:
            self._observe(demand)
            if self._has_had_a_backward() or demand.awaited is not Awaited.BACKWARD:
                demand.settle()
        self._agree(demand)
        self._replan_if_needed()

    # What is known

    def _observe(self, demand: Demand) -> None:
        demand.observe(_lasting_bytes(self.claim.device))

    def _has_had_a_backward(self) -> bool:
        """Since this was last asked."""
        seen = self._backwards_seen
        self._backwards_seen = self._exchange.backwards
        return self._backwards_seen != seen

    def _is_time_to_fill(self, demand: Demand, trains: bool) -> bool:
        """Evaluation and generation go on for a while, with needs that vary, so they keep the room that they have."""
        if self._has_had_a_backward() and demand.awaited is Awaited.BACKWARD:
            return True
        only_infers = not demand.has_trained and demand.assumed == math.inf
        return demand.awaited is Awaited.FORWARD and (trains or only_infers)

    def _seen_claim(self, tokens: int, micro_batches: int) -> Claim:
        """Tokens are rounded up to a power of two, so that batches of varying length seldom change the plan."""
        workload = replace(
            self.claim.workload, tokens=1 << max(tokens - 1, 0).bit_length(), micro_batches=micro_batches
        )
        machine = replace(self.claim.machine, accumulates=micro_batches > 1)
        return replace(self.claim, workload=workload, machine=machine)

    def _micro_batches(self) -> int:
        return max(self.claim.workload.micro_batches, *(shard.gradient.micro_batches for shard in self._shards))

    def _agree(self, demand: Demand | None) -> None:
        """All ranks plan for the largest need, and for the smallest device."""
        mine: dict[str, float] = {
            "tokens": self._tokens,
            "micro_batches": self._micro_batches(),
            "widens": self.claim.may_start_accumulating or any(shard.gradient.is_widened for shard in self._shards),
        }
        if demand:
            mine |= {"need": demand.assumed, "negated_room": -(demand.usable or math.inf)}
        most = self._ranks.meet("place the model's state", mine, lambda a, b: {key: max(a[key], b[key]) for key in a})
        self.claim = self._seen_claim(most["tokens"], most["micro_batches"])
        self.claim = replace(self.claim, may_start_accumulating=bool(most["widens"]))
        if demand:
            demand.assumed = most["need"]
            demand.usable = None if most["negated_room"] == -math.inf else -most["negated_room"]

    # Planning again

    def _replan_if_needed(self) -> None:
        claim = self.claim
        demand = self._demand
        facts = (claim.workload, claim.may_start_accumulating, demand and (demand.assumed, demand.usable))
        if facts == self._planned_for:
            return
        self._planned_for = facts
        placers = _sharing_with(claim)
        with suppress(MemoryBudgetError):  # The present plans stand, and an allocation that passes them says why.
            claims, plans = _plan_together([placer.present_claim() for placer in placers], demand, claim.device)
            had_chosen = claim.chosen
            if _apply(placers, plans, self._device):
                for placer, chosen in zip(placers, claims, strict=True):
                    placer.claim = replace(placer.claim, chosen=chosen.chosen)
            self._report_choice(had_chosen)
        if demand:
            demand.restart(_lasting_bytes(claim.device))

    def present_claim(self) -> Claim:
        claim = self.claim
        if not self._has_stepped and self._tokens:
            claim = self._seen_claim(self._tokens, self._micro_batches())
        if self._demand and not self._demand.has_trained:
            claim = replace(claim, workload=replace(claim.workload, trains=False))
        return claim if self._engine.is_between_modules else replace(claim, fixed=self.allocator.plan)

    def _report_choice(self, before: tuple[int, int] | None) -> None:
        if self.claim.chosen not in (None, before) and self._ranks.rank == 0:
            assert self.claim.chosen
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
    placers = _sharing_with(claim)
    if placers:
        shares = share([*(placer.present_claim() for placer in placers), replace(claim, fixed=plan)])
        _apply(placers, [plan for plan, _ in shares[:-1]], device)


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


def _plan_together(
    claims: list[Claim], demand: Demand | None, device: Hashable
) -> tuple[list[Claim], list[MemoryPlan]]:
    """Returns the claims, with the budget that "auto" has chosen, and their plans."""

    def plan_with(chosen: tuple[int, int] | None) -> tuple[list[Claim], list[MemoryPlan]]:
        given = [
            replace(each, chosen=chosen) if each.is_automatic and each.device == device else each for each in claims
        ]
        return given, [plan for plan, _ in share(given)]

    def passing(plans: list[MemoryPlan]) -> int:
        return sum(plan.passing for claim, plan in zip(claims, plans, strict=True) if claim.device == device)

    if not demand:
        return claims, [plan for plan, _ in share(claims)]
    given, plans = plan_with(None)
    if demand.assumed == math.inf:
        return given, plans
    # The need includes the passing buffers, which a plan counts too. Promoting can make those smaller.
    need = int(demand.assumed)
    counted = math.inf
    while passing(plans) < counted:
        counted = passing(plans)
        given, plans = plan_with((budget_beside(need, demand.usable), max(need - counted, 1)))
    return given, plans


def _apply(placers: list[Placer], plans: list[MemoryPlan], device: Device) -> bool:
    """Says whether the plans could be followed. If a tier has less room than it seemed, the old ones stay."""
    changes = [(placer, plan) for placer, plan in zip(placers, plans, strict=True) if plan != placer.allocator.plan]
    moves = [(placer.mover, plan) for placer, plan in changes if plan.tiers != placer.allocator.plan.tiers]
    before = [(placer.mover, placer.allocator.plan) for placer, _ in changes]
    try:
        _move(moves, device)
    except (torch.OutOfMemoryError, MemoryBudgetError):
        pass  # The traceback holds tensors, so it must go before anything else is tried.
    else:
        for placer, plan in changes:
            placer.allocator.follow(plan)
        return True
    _move(before, device)
    return False


def _move(moves: list[tuple[Mover, MemoryPlan]], device: Device) -> None:
    for mover, plan in moves:
        mover.shrink(plan)
    if moves:
        device.empty_cache()
    for mover, plan in moves:
        mover.grow(plan)
