"""What a backend reports, and the pool's numbers that follow from it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.conditions import Cause
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.api.units import UNLIMITED, Resources
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.packing import Packing

_ROUNDING = 1e-9


@dataclass
class Observation:
    """A backend's report of its pool in one pass: the nodes, what is booked on them, and what limits them."""

    packing: Packing
    nodes: PoolNodes = field(default_factory=PoolNodes)
    # Draining nodes that are known to run tasks, which are supply until they stop.
    busy_draining: int = 0
    booked: Resources = field(default_factory=Resources)
    # Free resources are scattered over the nodes, so that a waiting task fits on none, though it may fit in their sum.
    fragmented: bool = False
    # Spot nodes that were asked for and are neither usable nor booting.
    spot_missing: int = 0
    # The seconds that a spot pod may have to wait for its node, though spot is not short.
    usual_spot_wait: float = 0.0
    # Other clients' tasks: how many nodes they would fill, and the cores of those that wait.
    foreign_nodes: float = 0.0
    foreign_queued_cores: float = 0.0
    # How long a VM lives, if each wave boots its own.
    wave_seconds: float | None = None
    # Jobs that no more nodes would help just now, by uid.
    blocked: set[str] = field(default_factory=set)
    # The nodes that a job needs, by uid, where that doesn't follow from its tasks alone.
    nodes_by_job: dict[str, float] = field(default_factory=dict)
    # The slots that a job takes, by uid, where a slot holds several tasks that run in turn.
    slots_by_job: dict[str, int] = field(default_factory=dict)
    # The slots on a job's nodes that stay empty until those nodes go, by uid, where a node takes no more tasks.
    empty_slots_by_job: dict[str, int] = field(default_factory=dict)
    # The cores of the slots that a job takes, which keep the size that they began with.
    cores_by_job: dict[str, float] = field(default_factory=dict)
    # How many of a job's tasks run on dedicated nodes, by uid, where the backend knows.
    dedicated_tasks_by_job: Mapping[str, int] | None = None
    # The least seconds until a job's slots have run the tasks that they hold, by uid, where those can't be moved.
    seconds_queued: dict[str, float] = field(default_factory=dict)
    # Where nodes are shared: since when the pool has had its size, and until when it was told to keep that size without
    # the operator.
    steady_since: float = math.inf
    kept_until: float = 0.0
    # Why the pool is not ready, though the pass can go on.
    problem: Cause | None = None


class Load(NamedTuple):
    """The figures of a pool's supply and use that scaling goes by. Stepwise rules read most of them as variables."""

    supply: float
    allocation: float
    utilisation: float
    cpu_ratio: float
    memory_ratio: float
    queued_cores: float
    preempted_cores: float
    # The nodes that it would take to run everything that may run.
    needed_nodes: int


def round_down(count: float) -> int:
    """Round down a sum of fractions, which may fall just short of a whole number."""
    return math.floor(count + _ROUNDING)


def whole_nodes(nodes: float) -> int:
    """Round up, but not for a floating-point error."""
    return math.ceil(nodes - _ROUNDING)


def measure(seen: Observation, snapshots: Iterable[JobSnapshot]) -> Load:
    node = seen.packing.node
    queued_cores = seen.foreign_queued_cores
    needed = seen.foreign_nodes
    for snapshot in snapshots:
        queued_cores += max(0, snapshot.slots - len(snapshot.running)) * snapshot.task.base_request.cores
        needed += nodes_wanted_by(snapshot, seen)
    count = seen.nodes.usable + seen.busy_draining

    def ratio(booked: int, size: int) -> float:
        return min(1.0, booked / (size * count)) if count and 0 < size < UNLIMITED else 0.0

    cpu = ratio(seen.booked.cpu, node.cpu)
    memory = ratio(seen.booked.memory, node.memory)
    ratios = (cpu, memory, ratio(seen.booked.gpu, node.gpu))
    return Load(
        supply=count * node.cores,
        allocation=max(ratios),
        utilisation=min(filter(None, ratios), default=0.0),
        cpu_ratio=cpu,
        memory_ratio=memory,
        queued_cores=queued_cores,
        preempted_cores=seen.nodes.spot.preempted * node.cores,
        needed_nodes=max(whole_nodes(needed), seen.nodes.usable + 1 if seen.fragmented else 0),
    )


def nodes_wanted_by(snapshot: JobSnapshot, seen: Observation) -> float:
    if planned := snapshot.planned:
        return _nodes_for(snapshot, planned.spot + planned.dedicated, seen.packing)
    stated = seen.nodes_by_job.get(snapshot.job.uid)
    if stated is not None:
        return stated
    return _nodes_for(snapshot, max(snapshot.slots, len(snapshot.running)), seen.packing)


def least_on_dedicated(snapshot: JobSnapshot, running: int, seen: Observation) -> int:
    """Return how many of the job's `running` tasks in the pool are sure to be on dedicated nodes."""
    if seen.dedicated_tasks_by_job is not None:
        return min(running, seen.dedicated_tasks_by_job.get(snapshot.job.uid, 0))
    spot_nodes = seen.nodes.spot.usable + seen.nodes.spot.draining
    return max(0, running - spot_nodes * seen.packing.per_node(snapshot.task.base_request))


def _nodes_for(snapshot: JobSnapshot, tasks: int, packing: Packing) -> float:
    """Return the nodes for this many tasks. Retries after running out of memory ask for more, and count first."""
    nodes = 0.0
    task = snapshot.task
    for failures, indexes in snapshot.tries.memory_failures.by_count.items():
        retries = min(tasks, len(indexes))
        nodes += packing.nodes_for(task.request(failures, packing.node), retries)
        tasks -= retries
    return nodes + packing.nodes_for(task.base_request, tasks)
