"""What the planner is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.jobs.funds import Funds
from poolkeeper.jobs.ledger import PoolUsage
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning.deadlines import NO_DEMAND, Deadline, Demand, Forecast, Projection
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.slot_divider import SlotDivider


class PoolCapacity(NamedTuple):
    """What a pool published in its latest pass."""

    pool: Pool
    seen: Observation
    # The dedicated nodes that its own fallback keeps, and how long its spot has been short.
    fallback_nodes: int = 0
    spot_short_for: float = 0.0
    has_unhealthy_nodes: bool = False
    # The nodes that each job is being charged for, by uid.
    nodes_by_job: Mapping[str, float] = {}


class JobInPool(NamedTuple):
    """How a job stands in one of its pools."""

    # None while no usable pool has that name.
    pool: Pool | None
    # How many of its tasks the pool holds, and the start times of those that run.
    held: int
    running: Mapping[int, float]
    # The pool is broken or missing, or can't run this job.
    is_ruled_out: bool = False
    # More nodes would not get its tasks started just now.
    is_held_up: bool = False


@dataclass(slots=True)
class JobMemory:
    """What the planner keeps of one run of a job between plans. None of it is stored: it is learned again."""

    divider: SlotDivider | None = None
    slots: Mapping[str, PlannedSlots] = field(default_factory=dict)
    # What the deadlines of the jobs behind it need, in slots, and the share of each pool that they need.
    later_demand: Demand = NO_DEMAND
    needed_later: Mapping[str, float] = field(default_factory=dict)
    # It goes ahead of the jobs of its priority with so many slots, to learn how long its tasks take.
    sample_slots: int = 0
    # That takes time to work out and changes slowly, so it is kept until it is old or its terms change.
    projection: Projection | None = None
    projection_terms: object = None
    projection_at: float = 0.0


class QueuedJob(NamedTuple):
    # As if one pool had the whole job, and no cap held it back.
    snapshot: JobSnapshot
    # By name, in the order of its spec.
    pools: Mapping[str, JobInPool]
    memory: JobMemory
    deadline: Deadline | None = None
    # What it has spent, and what it has kept and lost on spot in each pool.
    spent: float = 0.0
    parts: Mapping[str, PoolUsage] = {}


class QueueSnapshot(NamedTuple):
    """The jobs that compete for some pools, in queue order. A pool that has not published yet is left out."""

    jobs: Sequence[QueuedJob]
    pools: Mapping[str, PoolCapacity]
    pace: Pace


class JobBudget(NamedTuple):
    """What a job's `maxCost` allows."""

    funds: Funds
    # What a task is expected to cost in each pool, by name.
    task_costs: Mapping[str, float]
    # At the lowest price.
    cost_to_finish: float


@dataclass(slots=True)
class JobPlan:
    budget: JobBudget | None = None
    # By the pool's name. None if its one pool may run all that it has room for.
    slots: Mapping[str, PlannedSlots] | None = None
    forecast: Forecast | None = None
    # As in `JobMemory`.
    sample_slots: int = 0


@dataclass(slots=True)
class NodeNeed:
    """What deadlines ask of one pool, beside the slots that are planned for jobs with several pools."""

    # Working nodes to keep, of any capacity.
    nodes: int = 0
    # How many must be dedicated even if spot is there, and how many of the pool's nodes may not be spot.
    dedicated: int = 0
    barred_from_spot: int = 0
    # No place under maxNodes may be kept for asking whether spot is back.
    needs_every_node: bool = False


class Plan(NamedTuple):
    # In the order of the snapshot's jobs, and by the pool's name.
    jobs: Sequence[JobPlan]
    pools: Mapping[str, NodeNeed]
