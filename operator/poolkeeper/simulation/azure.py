"""A model of an Azure Batch pool, scaled by the text of its formula."""

import math
import random
from collections import deque
from collections.abc import Sequence

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure.pool_body import slots_per_node
from poolkeeper.formula import FormulaError, PoolState, evaluate, parse
from poolkeeper.scaling.autoscale import Adviser, DeadNodes
from poolkeeper.scaling.observation import Observation
from poolkeeper.scaling.pace import Pace
from poolkeeper.scaling.policy import Target
from poolkeeper.scheduling.indexes import first
from poolkeeper.scheduling.job import Job
from poolkeeper.scheduling.packing import Packing
from poolkeeper.scheduling.pool import Pool
from poolkeeper.scheduling.submission import slots_per_task, top_ups
from poolkeeper.simulation.cloud import Cloud, Node
from poolkeeper.simulation.scenario import Outcome, Scenario

_INTERVAL = 300
_RESIZE_TIMEOUT = 900
_SHORTEST_RESIZE = 60
_RESTORED_WITHIN = 48 * 3600
_METRICS = ("ActiveTasks", "RunningTasks", "PendingTasks", "PreemptedNodeCount", "UsableNodeCount", "CPUPercent")


class AzureModel(Cloud):
    def __init__(self, scenario: Scenario, pool: Pool, pace: Pace, outcome: Outcome) -> None:
        super().__init__(scenario, pool, pace, outcome)
        assert pool.spec.azure
        self._slots = slots_per_node(pool.spec.azure, pool.node.cores)
        self._packing = Packing(pool.node, slots=self._slots)
        # In rank order: each job's queue, and the slots of one task.
        self._queues: dict[Job, tuple[deque[int], int]] = {}
        self._unfinished: dict[Job, int] = {}
        self._formula: str | None = None
        self._next_evaluation = math.inf
        self._sent_at = -math.inf
        self._targets = {True: 0, False: 0}
        self._resizing_since: float | None = None
        self._samples: dict[str, list[tuple[float, float]]] = {name: [] for name in _METRICS}
        self._unreadable: deque[tuple[float, tuple[float, ...]]] = deque()
        self._counts = PoolNodes()
        self._adviser, self._dead = Adviser(pace), DeadNodes(pace)
        self._removing = False
        self._rand = random.Random(0)

    def _fill(self, node: Node) -> None:
        if self._takes_tasks(node):
            for job, (queue, slots) in self._queues.items():
                while queue and slots <= node.free:
                    self._start(node, job, queue.popleft(), slots)

    def _fill_all(self) -> None:
        if any(queue for queue, _ in self._queues.values()):
            for node in sorted(filter(self._takes_tasks, self.nodes), key=lambda node: node.free):
                self._fill(node)

    def _on_preempted(self, node: Node, tasks: list[tuple[Job, int]]) -> None:
        for job, index in tasks:
            self._queues[job][0].appendleft(index)

    def tick(self) -> None:
        self._restore()
        if self._resizing_since is not None:
            self._resize(self._resizing_since)
        self._fill_all()
        self._count_and_sample()
        if self.now >= self._next_evaluation:
            self._next_evaluation += _INTERVAL
            if self._resizing_since is None:
                self._evaluate()

    def _restore(self) -> None:
        delay = self.scenario.assumptions.restore_delay
        due = [n for n in self.nodes if n.preempted_at and delay <= self.now - n.preempted_at < _RESTORED_WITHIN]
        for node in due[: max(0, self.spare_spot) if due else 0]:
            self._boot(node)

    def _staying(self, dedicated: bool) -> list[Node]:
        return [node for node in self.nodes if node.dedicated == dedicated and not node.leaving]

    def _resize(self, since: float) -> None:
        self.nodes = [node for node in self.nodes if node.tasks or not node.leaving]
        short = False
        for dedicated, target in self._targets.items():
            missing = target - len(self._staying(dedicated))
            granted = missing if dedicated or missing <= 0 else min(missing, self.spare_spot)
            short |= granted < missing
            for _ in range(granted):
                self.nodes.append(Node(dedicated, math.inf, self._slots))
                self._boot(self.nodes[-1])
        waiting = (short and self.now - since < _RESIZE_TIMEOUT) or any(node.leaving for node in self.nodes)
        if not waiting and self.now - since >= _SHORTEST_RESIZE:
            self._resizing_since = None

    def _count_and_sample(self) -> None:
        tally = {True: [0, 0, 0, 0], False: [0, 0, 0, 0]}
        busy_slots = 0
        for node in self.nodes:
            state = 3 if node.preempted_at else 2 if node.leaving else 1 if node.ready_at > self.now else 0
            tally[node.dedicated][state] += 1
            busy_slots += self._slots - node.free
        spot, dedicated = (
            NodeCounts(usable=usable, booting=booting, draining=draining, preempted=preempted)
            for usable, booting, draining, preempted in (tally[False], tally[True])
        )
        self._counts = PoolNodes(spot=spot, dedicated=dedicated)
        queued = sum(len(queue) for queue, _ in self._queues.values())
        running, usable = sum(len(job.running) for job in self._queues), self._counts.usable
        load = min(100.0, 100 * busy_slots / max(1, usable * self._slots))
        self._unreadable.append((self.now, (queued, running, queued + running, spot.preempted, usable, load)))
        while self._unreadable and self._unreadable[0][0] <= self.now - self.scenario.assumptions.sample_lag:
            taken, values = self._unreadable.popleft()
            for name, value in zip(_METRICS, values, strict=True):
                self._samples[name].append((taken, value))

    def _evaluate(self) -> None:
        assert self._formula is not None
        dedicated = sum(node.dedicated for node in self.nodes)
        held = {True: dedicated, False: len(self.nodes) - dedicated}
        asked = self._targets
        state = PoolState(self.now, asked[True], asked[False], held[True], held[False], self._slots, self._samples)
        try:
            result = evaluate(parse(self._formula), state, self._rand)
        except FormulaError as error:
            # The pool stays as it is.
            self.outcome.formula_failures += 1
            self.outcome.last_formula_error = str(error)
            return
        self._targets = {True: result.target_dedicated, False: result.target_low_priority}
        if self._targets != held:
            self._dismiss(drain=result.deallocation in ("taskcompletion", "retaineddata"))
            self._resizing_since = self.now
            self._resize(self.now)

    def _dismiss(self, drain: bool) -> None:
        for dedicated, target in self._targets.items():
            # Azure takes nodes that have no task, dead or healthy alike.
            staying = self._staying(dedicated)
            if len(staying) > target:
                staying.sort(key=lambda node: (len(node.tasks), self._rand.random()))
            for node in staying[: max(0, len(staying) - target)]:
                node.leaving = True
                if not drain:
                    self._on_preempted(node, self._kill(node))

    def observe(self) -> Observation:
        booked = Resources()
        for job in self._queues:
            booked = booked.plus(job.base_request, len(job.running))
        missing = self._adviser.spot_missing(self.pool.spec, self._counts)
        return Observation(self._packing, self._counts, booked=booked, spot_missing=missing)

    def act(self, jobs: Sequence[Job], target: Target) -> None:
        self._queues = {
            job: self._queues.get(job) or (deque(), self._packing.slots_for(job.base_request)) for job in jobs
        }
        if self.scenario.formula is None:
            self._steer(jobs, target)
            paces = [(job, self._unfinished.get(job, job.unfinished) - job.unfinished) for job in jobs]
            counts = top_ups(paces, self._packing, self.pool.spec.node_limit)
            self._unfinished = {job: job.unfinished for job in jobs}
        else:
            if self._formula is None:
                self._enable(self.scenario.formula)
            counts = [job.startable for job in jobs]
        for job, count in zip(jobs, counts, strict=True):
            if count:
                indexes = first(job.waiting, count)
                job.take(indexes)
                self._queues[job][0].extend(indexes)
                self._fill_all()

    def _steer(self, jobs: Sequence[Job], target: Target) -> None:
        size = slots_per_task(jobs, self._packing)
        proposal = self._adviser.propose(self.pool.spec, self._slots, target, size, self.now)
        is_new = proposal.formula != self._formula
        if self._dead.are_due(self._counts, self.now, formula_waits=is_new) and self._formula:
            if self._is_steady():
                self._remove_dead_nodes()
        elif is_new and self.now - self._sent_at >= self.pace.formula_spacing and self._is_steady():
            self._adviser.applied = proposal.advice
            self._enable(proposal.formula)

    def _is_steady(self) -> bool:
        if self._resizing_since is None:
            return True
        if self.now - self._resizing_since > self.pace.resize_patience and not self._removing:
            self._resizing_since = None
            for node in self.nodes:
                node.leaving = False
        return False

    def _enable(self, formula: str) -> None:
        if self._formula is None:
            self._samples = {name: [] for name in _METRICS}
        self._formula, self._removing = formula, False
        self._sent_at, self._next_evaluation = self.now, self.now + _INTERVAL
        self._evaluate()

    def _remove_dead_nodes(self) -> None:
        self.nodes = [node for node in self.nodes if node.preempted_at is None]
        self._targets[False] = len(self._staying(dedicated=False))
        self._formula, self._next_evaluation = None, math.inf
        self._removing, self._resizing_since = True, self.now
        self._dead.removed()
        self._adviser.nodes_removed(self.now)
