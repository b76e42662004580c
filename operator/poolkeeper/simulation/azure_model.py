"""Pools, jobs and tasks as the Azure Batch in memory keeps them."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.backends.azure import ids, pool_state
from poolkeeper.backends.azure.client import Amount, JobSummary, TaskCounts
from poolkeeper.backends.azure.task_state import TaskState
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.history import RunId
from poolkeeper.simulation.cloud import Try, Vm


def wire_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


@dataclass(eq=False, slots=True)
class KeptTask:
    """The in-memory service's record of one Azure task, which is one try."""

    id: str
    job: "MemoryJob"
    run: Try
    slots: int
    timeout: float | None
    restarts: int = 0
    requeued_at: float | None = None
    # The VM on which the task runs, or None while it doesn't.
    vm: Vm | None = None


@dataclass(eq=False)
class MemoryJob:
    """The in-memory service's record of one Azure job, with its queued and running tasks."""

    summary: JobSummary
    # The uid of the poolkeeper job, by which the script knows the tasks.
    uid: str
    run: RunId = RunId(0)  # noqa: RUF009
    tasks: dict[str, KeptTask] = field(default_factory=dict)
    queue: OrderedDict[KeptTask, None] = field(default_factory=OrderedDict)
    running: dict[KeptTask, None] = field(default_factory=dict)
    # What a listing shows. A task's entry is replaced only when the task changes.
    blocks: dict[int, dict[str, TaskState]] = field(default_factory=dict)
    queued_slots: int = 0
    running_slots: int = 0

    @property
    def counts(self) -> TaskCounts:
        queued = Amount(len(self.queue), self.queued_slots)
        running = Amount(len(self.running), self.running_slots)
        return TaskCounts(queued, running, len(self.tasks) - queued.tasks - running.tasks)

    def enter(self, state: str) -> None:
        self.summary = self.summary._replace(state=state)

    def add(self, index: int, attempt: int, slots: int, timeout: float | None) -> None:
        task = KeptTask(ids.task_id(index, attempt), self, Try(self.uid, index, attempt, *self.run), slots, timeout)
        self.tasks[task.id] = task
        self.blocks.setdefault(index // ids.BLOCK, {})
        self._queue(task)

    def remove(self, task: KeptTask) -> None:
        """Delete a task, which must not be running."""
        if task in self.queue:
            self._dequeue(task)
        del self.tasks[task.id], self.blocks[task.run.task // ids.BLOCK][task.id]

    def start(self, task: KeptTask, vm: Vm, now: float) -> None:
        self._dequeue(task)
        task.vm = vm
        self.running[task] = None
        self.running_slots += task.slots
        self._show(task, "running", vm.name, now)

    def requeue(self, task: KeptTask, now: float) -> None:
        self._stop(task)
        task.restarts += 1
        task.requeued_at = now
        self._queue(task)
        self.queue.move_to_end(task, last=False)

    def complete(self, task: KeptTask, since: float, now: float, exit_code: int, failure: Json | None) -> None:
        assert task.vm
        self._show(task, "completed", task.vm.name, since, now, exit_code, failure)
        self._stop(task)

    def _queue(self, task: KeptTask) -> None:
        self.queue[task] = None
        self.queued_slots += task.slots
        self._show(task, "active")

    def _dequeue(self, task: KeptTask) -> None:
        del self.queue[task]
        self.queued_slots -= task.slots

    def _stop(self, task: KeptTask) -> None:
        del self.running[task]
        task.vm = None
        self.running_slots -= task.slots

    def _show(
        self,
        task: KeptTask,
        state: str,
        node: str | None = None,
        started: float | None = None,
        ended: float | None = None,
        exit_code: int | None = None,
        failure: Json | None = None,
    ) -> None:
        index = task.run.task
        attempt = task.run.attempt
        self.blocks[index // ids.BLOCK][task.id] = TaskState(
            index, attempt, state, task.restarts, task.requeued_at, node, started, ended, exit_code, failure
        )


class Sizes(NamedTuple):
    """A pool's numbers of dedicated and spot nodes, either wanted or held."""

    dedicated: int = 0
    spot: int = 0


class Sample(NamedTuple):
    """The values of a pool's autoscale metrics at one time."""

    taken: float
    # The values by the metric's name.
    values: dict[str, float]


@dataclass(eq=False)
class MemoryPool:
    """The in-memory service's record of one Azure pool, with its nodes and its autoscale state."""

    # The pool's settings, as they were sent.
    body: Json
    allocation_changed_at: float
    deleting: bool = False
    # An ordered set of the pool's VMs, the oldest first.
    vms: dict[Vm, None] = field(default_factory=dict)
    # The VMs that get no new tasks.
    closed: set[Vm] = field(default_factory=set)
    targets: Sizes = Sizes()  # noqa: RUF009
    resizing: bool = False
    resize_errors: list[Json] = field(default_factory=list)
    formula: str | None = None
    interval: str = "PT5M"
    formula_sent_at: float = -math.inf
    next_evaluation: float = math.inf
    last_run: Json | None = None
    samples: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    # Samples that are too new for a formula to read.
    unreadable: deque[Sample] = field(default_factory=deque)
    version: int = 0
    _view: Json | None = None
    # The counts in `_nodes` are valid until this time, unless the pool changes.
    _counted_until: float = -math.inf
    _nodes: PoolNodes = field(default_factory=PoolNodes)

    @property
    def id(self) -> str:
        return str(self.body["id"]).lower()

    @property
    def slots(self) -> int:
        return int(self.body.get("taskSlotsPerNode", 1))

    @property
    def held(self) -> Sizes:
        dedicated = sum(vm.dedicated for vm in self.vms)
        return Sizes(dedicated, len(self.vms) - dedicated)

    def staying(self, dedicated: bool) -> list[Vm]:
        return [vm for vm in self.vms if vm.dedicated == dedicated and not vm.leaving]

    def changed(self) -> None:
        """Drop the cached view and node counts. Call this after any change that they show."""
        self._view = None
        self._counted_until = -math.inf

    def state_of(self, vm: Vm, now: float) -> str:
        if vm.preempted_at is not None:
            return "preempted"
        if vm.leaving:
            return "leavingpool"
        if vm.ready_at > now:
            return "starting"
        if vm.tries:
            return "running"
        return "offline" if vm in self.closed else "idle"

    def count_nodes(self, now: float) -> PoolNodes:
        if now < self._counted_until:
            return self._nodes
        spot: Json = {}
        dedicated: Json = {}
        for vm in self.vms:
            counts = dedicated if vm.dedicated else spot
            state = self.state_of(vm, now)
            counts[state] = counts.get(state, 0) + 1
        self._nodes = pool_state.nodes({"lowPriority": spot, "dedicated": dedicated})
        # A closed node goes offline as its last task ends, which is no change of the pool.
        boots = [vm.ready_at for vm in self.vms if vm.ready_at > now]
        self._counted_until = now if self.closed else min(boots, default=math.inf)
        return self._nodes

    @property
    def view(self) -> Json:
        """The pool as the REST API returns it. It stays the same object until the pool changes."""
        if self._view is None:
            held = self.held
            self._view = self.body | {
                "eTag": str(self.version),
                "state": "deleting" if self.deleting else "active",
                "allocationState": "resizing" if self.resizing else "steady",
                "allocationStateTransitionTime": wire_time(self.allocation_changed_at),
                "resizeErrors": self.resize_errors,
                "currentDedicatedNodes": held.dedicated,
                "currentLowPriorityNodes": held.spot,
                "targetDedicatedNodes": self.targets.dedicated,
                "targetLowPriorityNodes": self.targets.spot,
                "enableAutoScale": self.formula is not None,
                "autoScaleFormula": self.formula,
                "autoScaleEvaluationInterval": self.interval,
                "autoScaleRun": None if self.formula is None else self.last_run,
            }
        return self._view
