"""Divides the budgets among the models of one process, such as DPO's policy and its reference."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from shardoffload.errors import MemoryBudgetError
from shardoffload.plan.budget import ACTIVATION_SHARE, MemoryPlan, plan_memory
from shardoffload.plan.costs import Machine, total
from shardoffload.plan.layout import Layout
from shardoffload.plan.placement import Placement, Tier
from shardoffload.plan.timing import Workload

Taken = dict[Tier, int]  # what other models have of one model's budgets
_STEPS_OF_HELP = 16


@dataclass(frozen=True)
class Claim:
    """Everything that one model's plan is made from."""

    layout: Layout
    placement: Placement
    machine: Machine
    device: Hashable  # equal for models on the same one
    workload: Workload = Workload()  # noqa: RUF009 (it is frozen)
    may_start_accumulating: bool = True
    # For "auto": the budget and the part of it to leave for activations. Until they are known, it takes the least.
    chosen: tuple[int, int] | None = None
    fixed: MemoryPlan | None = None  # if the model cannot move at present

    @property
    def is_automatic(self) -> bool:
        return self.placement.device_memory == "auto" and self.machine.accelerator

    @property
    def stated_device_memory(self) -> int:
        budget = self.placement.device_memory
        return budget if isinstance(budget, int) and self.machine.accelerator else 0

    def plan(self, taken: Taken) -> MemoryPlan:
        if self.fixed:
            return self.fixed
        if self.placement.device_memory != "auto":
            return self._plan(self.placement, taken)
        if self.chosen:
            budget, reserve = self.chosen
            with suppress(MemoryBudgetError):  # If activations leave no room, nothing is promoted.
                return self._plan(replace(self.placement, device_memory=budget, activation_memory=reserve), taken)
        return self._plan_with_least_of_the_device({"cpu": taken.get("cpu", 0)})

    def least(self) -> Taken:
        """What it needs of each budget if it gives way to the other models as far as it can."""
        if self.fixed:
            return _bytes_of(self.fixed)
        bare = replace(self.placement, device_memory=None)
        roomy = replace(self.machine, host_memory=2**62, device_capacity=None)
        needs = _bytes_of(plan_memory(self.layout, bare, roomy))
        if bare.disk_path is not None and not self.machine.shared_buckets:
            bare = replace(bare, params="disk")
        if bare.disk_path is not None:
            on_disk = plan_memory(self.layout, replace(bare, grads="disk", optimizer="disk"), roomy)
            needs["cpu"] = min(needs["cpu"], total(on_disk.planned, "cpu"))
        return needs

    def _plan(self, placement: Placement, taken: Taken) -> MemoryPlan:
        return plan_memory(self.layout, placement, self.machine, self.workload, taken, self.may_start_accumulating)

    def _plan_with_least_of_the_device(self, taken: Taken) -> MemoryPlan:
        """Promotes nothing, unless the host is too small without the device's help."""
        bare = replace(self.placement, device_memory=None, activation_memory=None)
        try:
            return self._plan(bare, taken)
        except MemoryBudgetError:
            most = int((self.machine.device_capacity or 0) * (1 - ACTIVATION_SHARE))
            for step in range(1, _STEPS_OF_HELP + 1) if most >= _STEPS_OF_HELP else ():
                with suppress(MemoryBudgetError):
                    helped = replace(bare, device_memory=most * step // _STEPS_OF_HELP, activation_memory=1)
                    return self._plan(helped, taken)
            raise


def share(claims: Sequence[Claim]) -> list[tuple[MemoryPlan, Taken]]:
    """Each model's plan, and what it left to the others. Raises `MemoryBudgetError` if they cannot all fit.

    Every model gets the least that it needs. The rest goes first to stated budgets, and then to models that train,
    since a byte of their state saves more time than a byte of frozen weights.
    """
    if len(claims) == 1:
        return [(claims[0].plan({}), {})]
    holds = [claim.least() for claim in claims]
    shares = {}
    for number in sorted(range(len(claims)), key=lambda number: _priority(claims[number])):
        others = [(claims[at], holds[at]) for at in range(len(claims)) if at != number]
        taken = _taken_from(claims[number], others)
        plan = claims[number].plan(taken)
        shares[number] = plan, taken
        holds[number] = _bytes_of(plan)
    return [shares[number] for number in range(len(claims))]


def share_what_is_free(
    claims: list[Claim], device: Hashable, need: float, budget: int
) -> tuple[list[Claim], list[MemoryPlan]]:
    """Gives the device's "auto" claims a budget that leaves room for `need`, or nothing if that is infinite."""

    def plan_with(chosen: tuple[int, int] | None) -> tuple[list[Claim], list[MemoryPlan]]:
        measured = [each.is_automatic and each.device == device for each in claims]
        given = [replace(each, chosen=chosen) if its else each for each, its in zip(claims, measured, strict=True)]
        return given, [plan for plan, _ in share(given)]

    def passing(plans: list[MemoryPlan]) -> int:
        return sum(plan.passing for claim, plan in zip(claims, plans, strict=True) if claim.device == device)

    given, plans = plan_with(None)
    # The need includes the passing buffers, which a plan counts too. Promoting can make those smaller.
    counted = math.inf
    while need < math.inf and passing(plans) < counted:
        counted = passing(plans)
        given, plans = plan_with((budget, max(int(need - counted), 1)))
    return given, plans


def _priority(claim: Claim) -> tuple[bool, bool]:
    return claim.is_automatic, not any(bucket.trainable for bucket in claim.layout.buckets)


def _taken_from(claim: Claim, others: list[tuple[Claim, Taken]]) -> Taken:
    """Models that state a budget share the largest that any of them states, and none has more than its own."""
    taken: Taken = {}
    neighbours = [(other, held) for other, held in others if other.device == claim.device]
    if claim.is_automatic:
        taken["device"] = sum(held["device"] for _, held in neighbours)
    elif claim.stated_device_memory:
        stating = [(other, held) for other, held in neighbours if other.stated_device_memory]
        largest = max([claim.stated_device_memory, *(other.stated_device_memory for other, _ in stating)])
        beyond_its_own = largest - claim.stated_device_memory
        taken["device"] = max(sum(held["device"] for _, held in stating) - beyond_its_own, 0)
    if claim.placement.host_memory:
        stating = [(other, held) for other, held in others if other.placement.host_memory]
        largest = max(cast(int, each.placement.host_memory) for each in (claim, *(other for other, _ in stating)))
        beyond_its_own = largest // claim.machine.ranks_per_host - claim.machine.host_memory
        taken["cpu"] = max(sum(held["cpu"] for _, held in stating) - beyond_its_own, 0)
    return taken


def _bytes_of(plan: MemoryPlan) -> Taken:
    return {"device": total(plan.planned, "device"), "cpu": total(plan.planned, "cpu")}
