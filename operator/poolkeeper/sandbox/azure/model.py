"""Pools, nodes, jobs and tasks as the service keeps them. Times are seconds since the epoch."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from azure.core.utils import CaseInsensitiveDict

from poolkeeper.sandbox.azure.validation import cores_of
from poolkeeper.sandbox.azure.wire import Json, seconds_in
from poolkeeper.sandbox.containers import Container

# Why a running task is being stopped.
StopReason = Literal["requeue", "preempt", "terminate", "timeout", "delete"]
TaskKey = str | int  # a task's id in lower case, or that id as a number, for taskIdRanges

HISTORY_LENGTH = 720  # six hours of samples
_DEFAULT_RETENTION_SECONDS = 7 * 24 * 3600

_serials = itertools.count(1)


def now() -> float:
    # Rounded as on the wire, so a timestamp that a client read compares equal in its next filter.
    return round(time.time(), 6)


class _Count(NamedTuple):
    since: float
    by_state: Counter[str]


class LaggingCounts:
    """Keeps a short history of counts, since Azure's counts of tasks and nodes can be out of date."""

    def __init__(self) -> None:
        self._history = deque([_Count(0, Counter())])

    def read(self, current: Counter[str], lag: float) -> Counter[str]:
        """Record the counts as they are now, and return them as they were `lag` seconds ago."""
        moment = now()
        if current != self._history[-1].by_state:
            self._history.append(_Count(moment, current.copy()))
        while len(self._history) > 1 and self._history[1].since <= moment - lag:
            self._history.popleft()
        return self._history[0].by_state


class Queued(NamedTuple):
    """An entry in a job's heap of queued tasks, which is ordered by when the tasks were created."""

    serial: int
    task: TaskRecord


@dataclass(eq=False, kw_only=True)
class Resource:
    """What pools, jobs and tasks have in common: a request body, a state, times and an ETag."""

    body: Json  # as received, with later updates merged in
    state: str = "active"
    created_at: float = field(default_factory=now)
    state_changed_at: float = field(default_factory=now)
    modified_at: float = field(default_factory=now)
    serial: int = field(default_factory=_serials.__next__)
    version: int = 0

    @property
    def id(self) -> str:
        return str(self.body["id"])

    @property
    def etag(self) -> str:
        return f"0x{self.serial:08X}{self.version:07X}"

    def touch(self) -> None:
        self.version += 1
        self.modified_at = now()

    def enter(self, state: str) -> None:
        self.state = state
        self.state_changed_at = now()


@dataclass(eq=False)
class NodeRecord:
    """One VM of a pool, with the tasks that run on it."""

    id: str
    pool: PoolRecord = field(repr=False)
    dedicated: bool
    folder: Path  # the VM's root file system
    phase: str = "creating"  # "ready", or a wire state in which no task can start
    created_at: float = field(default_factory=now)
    booted_at: float = field(default_factory=now)
    state_changed_at: float = field(default_factory=now)
    preempted_at: float | None = None
    leaving_since: float | None = None
    start_task_exit_code: int | None = None
    tasks: list[TaskRecord] = field(default_factory=list, repr=False)
    used_slots: int = 0
    tasks_run: int = 0
    takes_tasks: bool = True  # false while scheduling is disabled
    # For each ended task that left a container or files on the disk, the time at which they will be deleted.
    leftovers: list[float] = field(default_factory=list, repr=False)

    @property
    def state(self) -> str:
        if self.leaving_since:
            return "leavingpool"
        if self.phase != "ready":
            return self.phase
        if self.tasks:
            return "running"
        return "idle" if self.takes_tasks else "offline"

    @property
    def usable(self) -> bool:
        return self.phase == "ready" and not self.leaving_since

    @property
    def dead(self) -> bool:
        return self.phase not in ("creating", "starting", "waitingforstarttask", "ready")

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.state_changed_at = now()


@dataclass(eq=False, kw_only=True)
class PoolRecord(Resource):
    """A Batch pool, with its nodes, its targets, and the state of its resize and autoscale."""

    nodes: dict[str, NodeRecord] = field(default_factory=dict)
    target_dedicated: int = 0
    target_low_priority: int = 0
    allocation_state: str = "steady"
    allocation_changed_at: float = field(default_factory=now)
    resize_timeout: float = 900
    resize_errors: list[Json] = field(default_factory=list)
    formula: str | None = None  # None while autoscale is off
    stalled: bool = False  # after a quota error, the formula no longer runs
    interval: float = 900
    next_evaluation: float = 0
    autoscale_enabled_at: float = 0
    last_run: Json | None = None
    samples: deque[tuple[float, dict[str, float]]] = field(
        default_factory=lambda: deque(maxlen=HISTORY_LENGTH), repr=False
    )
    sampled_at: float = field(default_factory=now)
    identities: list[str] = field(default_factory=list)  # resource ids
    arm_body: Json | None = None
    lagging_counts: LaggingCounts = field(default_factory=LaggingCounts)

    @property
    def slots(self) -> int:
        return int(self.body.get("taskSlotsPerNode", 1))

    @property
    def cores(self) -> int:
        return cores_of(self.body["vmSize"])

    @property
    def fill_type(self) -> str:
        return str(self.body.get("taskSchedulingPolicy", {}).get("nodeFillType", "spread")).lower()

    def nodes_of(self, dedicated: bool) -> list[NodeRecord]:
        return [node for node in self.nodes.values() if node.dedicated == dedicated]

    def target(self, dedicated: bool) -> int:
        return self.target_dedicated if dedicated else self.target_low_priority

    def node_counts(self) -> Counter[str]:
        return Counter(
            f"{'dedicated' if node.dedicated else 'lowPriority'}/{node.state}" for node in self.nodes.values()
        )

    def enter_allocation(self, state: str) -> None:
        self.allocation_state = state
        self.allocation_changed_at = now()


@dataclass(eq=False, kw_only=True)
class TaskRecord(Resource):
    """A Batch task, with its dependencies, its process while it runs, and its result."""

    job: JobRecord = field(repr=False)
    parents: Iterator[TaskKey]  # the dependencies not yet looked at
    blocked: bool = False  # waits for a task that it depends on
    node: NodeRecord | None = None
    folder: Path | None = None
    container: Container | None = None  # as the node agent last created it
    runner: asyncio.Task[int] | None = None
    send_sigterm: asyncio.Event | None = None  # set this event to send SIGTERM to the task's process
    stop_reason: StopReason | None = None
    started_at: float | None = None
    exit_code: int | None = None
    failure: Json | None = None
    retry_count: int = 0
    requeue_count: int = 0
    requeued_at: float | None = None

    @property
    def slots(self) -> int:
        return int(self.body.get("requiredSlots", 1))

    @property
    def retention(self) -> float:
        return seconds_in(self.body.get("constraints", {}), "retentionTime", _DEFAULT_RETENTION_SECONDS)

    @property
    def result(self) -> str | None:
        if self.state != "completed":
            return None
        return "failure" if self.failure else "success"


@dataclass(eq=False, kw_only=True)
class JobRecord(Resource):
    """A Batch job, with its tasks, their queues and counts, and the dependencies between them."""

    tasks: MutableMapping[str, TaskRecord] = field(default_factory=CaseInsensitiveDict, repr=False)
    # A heap for each task size, so that a task too large for the free slots holds up no smaller one.
    queues: dict[int, list[Queued]] = field(default_factory=dict, repr=False)
    running: set[TaskRecord] = field(default_factory=set, repr=False)
    satisfied: set[TaskKey] = field(default_factory=set, repr=False)
    waiting_for: defaultdict[TaskKey, list[TaskRecord]] = field(default_factory=lambda: defaultdict(list), repr=False)
    counts: Counter[str] = field(default_factory=Counter)  # "tasks/running", "slots/failed" and so on
    lagging_counts: LaggingCounts = field(default_factory=LaggingCounts)
    terminate_reason: str | None = None

    @property
    def pool_id(self) -> str:
        return str(self.body["poolInfo"]["poolId"])

    @property
    def priority(self) -> int:
        return int(self.body.get("priority", 0))
