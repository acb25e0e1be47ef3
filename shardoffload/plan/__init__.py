"""Frozen values and pure functions: units, flat layout, placement, memory and time. Nothing here allocates."""

from shardoffload.plan.budget import MemoryPlan, plan_memory
from shardoffload.plan.costs import BucketTiers, Machine
from shardoffload.plan.layout import BucketLayout, Layout, Member, lay_out, master_dtype
from shardoffload.plan.placement import Kind, Placement, Tier
from shardoffload.plan.rates import Rates
from shardoffload.plan.report import MemoryReport
from shardoffload.plan.timing import Workload, predict
from shardoffload.plan.units import ClassesOrNames, Unit, automatic_groups, find_units

__all__ = [
    "BucketLayout",
    "BucketTiers",
    "ClassesOrNames",
    "Kind",
    "Layout",
    "Machine",
    "Member",
    "MemoryPlan",
    "MemoryReport",
    "Placement",
    "Rates",
    "Tier",
    "Unit",
    "Workload",
    "automatic_groups",
    "find_units",
    "lay_out",
    "master_dtype",
    "plan_memory",
    "predict",
]
