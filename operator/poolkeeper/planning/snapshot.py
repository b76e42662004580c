"""The types that the planner is given, and the types that it returns."""

from collections.abc import Collection, Mapping, Sequence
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
    """A pool publishes this in each pass, to tell the planner what it can give."""

    pool: Pool
    seen: Observation
    # The dedicated nodes that the pool's own fallback keeps, and how many seconds its spot has been short.
    fallback_nodes: int = 0
    spot_short_for: float = 0.0
    has_unhealthy_nodes: bool = False
    # The nodes that each job is being charged for, by uid.
    nodes_by_job: Mapping[str, float] = {}


class JobInPool(NamedTuple):
    """The planner's view of how a job stands in one of its pools."""

    # None while no usable pool has that name.
    pool: Pool | None
    # How many of the job's tasks the pool holds, and the start times of the running ones, by index.
    held: int
    running: Mapping[int, float]
    # The pool is broken or missing, or can't run this job.
    is_ruled_out: bool = False
    # More nodes would not get the job's tasks started just now.
    is_held_up: bool = False


@dataclass(slots=True)
class JobMemory:
    """What the planner keeps of one run of a job between plans. None of it is stored: it is learned again."""

    divider: SlotDivider | None = None
    slots: Mapping[str, PlannedSlots] = field(default_factory=dict)
    # What the deadlines of later jobs need: in this job's slots, and as a share of each pool.
    later_demand: Demand = NO_DEMAND
    needed_later: Mapping[str, float] = field(default_factory=dict)
    # The job goes ahead of the jobs of its priority with this many slots, to learn how long its tasks take.
    sample_slots: int = 0
    # A projection takes time to work out and changes slowly, so it is cached until it expires or its key changes.
    projection: Projection | None = None
    projection_key: object = None
    projection_at: float = 0.0


class QueuedJob(NamedTuple):
    """One job in the queue, with all that the planner needs to know of it."""

    # The snapshot is made as if one pool had the whole job, and no cap held it back.
    snapshot: JobSnapshot
    # The job's pools by name, in the order of its spec.
    pools: Mapping[str, JobInPool]
    memory: JobMemory
    deadline: Deadline | None = None
    # What the job has spent, and by pool, the work that it has kept and lost on spot.
    spent: float = 0.0
    usage_by_pool: Mapping[str, PoolUsage] = {}
    # The cost that the job may reach, by its `maxCost` or a budget.
    cap: float | None = None


class QueueSnapshot(NamedTuple):
    """The jobs that compete for some pools, in queue order. A pool that has not published yet is left out."""

    jobs: Sequence[QueuedJob]
    pools: Mapping[str, PoolCapacity]
    pace: Pace
    # Each owner's recent core-seconds, by `Standing.owner`. Empty if the namespace has one owner.
    use_by_owner: Mapping[int, float] = {}


class SlotLimit(NamedTuple):
    """The slots that a cap pays for, and how many tasks each of them may run."""

    slots: int
    rounds: int


class DearerNodes(NamedTuple):
    """What a job's cap allows on the nodes that cost more than its cheapest ones."""

    # By the pool's name, and whether the nodes are spot. Nodes without an entry have no limit.
    limits: Mapping[tuple[str, bool], SlotLimit] = {}
    # What the rest of the job costs on them. Set only if the cap can't pay for one, and all cheaper nodes are short.
    cost_to_finish: float | None = None


class JobBudget(NamedTuple):
    """The planner's account of what a job's `maxCost` still allows."""

    funds: Funds
    # What a task is expected to cost in each pool, by name.
    task_costs: Mapping[str, float]
    # What the rest of the job would cost at the lowest price.
    cost_to_finish: float
    # The pools whose dedicated nodes the job does without. `funds.dedicated_tasks` is for the other pools.
    too_dear: Collection[str] = ()
    dearer_nodes: DearerNodes = DearerNodes()
    # The pools that the estimates rest on: those that can run the job, or else all.
    usable: Collection[str] = ()
    # What the rest of the job costs on the dedicated nodes of the pool that it would use next.
    cost_on_dedicated: float = 0.0


@dataclass(slots=True)
class JobPlan:
    """The planner's decisions about one job."""

    budget: JobBudget | None = None
    # The job's slots by pool name. None if its one pool may run all that it has room for.
    slots: Mapping[str, PlannedSlots] | None = None
    forecast: Forecast | None = None
    # See `JobMemory.sample_slots`.
    sample_slots: int = 0


@dataclass(slots=True)
class NodeNeed:
    """What deadlines ask of one pool, beside the slots that are planned for jobs with several pools."""

    # How many working nodes to keep, spot or dedicated.
    nodes: int = 0
    # How many nodes must be dedicated even if spot is there, and how many of the pool's nodes may not be spot.
    dedicated: int = 0
    barred_from_spot: int = 0
    # No node under maxNodes may be set aside to probe whether spot is back.
    needs_every_node: bool = False


class Plan(NamedTuple):
    """The planner's result: a plan for each job, and the nodes that deadlines need of each pool."""

    # `jobs` is in the order of the queue's jobs, and `pools` is by name.
    jobs: Sequence[JobPlan]
    pools: Mapping[str, NodeNeed]
