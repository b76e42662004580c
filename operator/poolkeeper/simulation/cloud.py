"""What the models of both clouds share: nodes, and tasks that run on them and are lost with them."""

import heapq
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from poolkeeper.scaling.observation import Observation
from poolkeeper.scaling.pace import Pace
from poolkeeper.scaling.policy import Target
from poolkeeper.scheduling.job import Job, Result
from poolkeeper.scheduling.job import Outcome as TaskOutcome
from poolkeeper.scheduling.pool import Pool
from poolkeeper.simulation.scenario import START, Outcome, Scenario


@dataclass(eq=False, slots=True)
class Node:
    dedicated: bool
    ready_at: float
    free: int
    # Start times and slots, by job and index.
    tasks: dict[tuple[Job, int], tuple[float, int]] = field(default_factory=dict)
    preempted_at: float | None = None
    leaving: bool = False


class Cloud(ABC):
    def __init__(self, scenario: Scenario, pool: Pool, pace: Pace, outcome: Outcome) -> None:
        self.scenario, self.pool, self.pace, self.outcome = scenario, pool, pace, outcome
        self.now = START
        self.nodes: list[Node] = []
        self.capacity = 0
        self.ended_at: dict[Job, float] = {}
        self._task_seconds = {workload.name: workload.task_seconds for workload in scenario.jobs}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._chance = random.Random(0)

    @abstractmethod
    def tick(self) -> None:
        """What the service does by itself."""

    @abstractmethod
    def observe(self) -> Observation: ...

    @abstractmethod
    def act(self, jobs: Sequence[Job], target: Target) -> None: ...

    @abstractmethod
    def _fill(self, node: Node) -> None:
        """Start what waits on a node that has room."""

    @abstractmethod
    def _on_preempted(self, node: Node, tasks: list[tuple[Job, int]]) -> None: ...

    def _on_success(self, node: Node, job: Job, index: int) -> None:
        self._fill(node)

    def advance(self, until: float) -> None:
        for node in self.nodes:
            if node.dedicated:
                self.outcome.dedicated_seconds += until - self.now
            elif node.preempted_at is None:
                self.outcome.spot_seconds += until - self.now
        while self._events and self._events[0][0] <= until:
            self.now, _, happen = heapq.heappop(self._events)
            happen()
        self.now, self.capacity = until, self.scenario.trace.at(until - START)
        if (excess := -self.spare_spot) > 0:
            for node in self._chance.sample(self._live_spot(), excess):
                self._preempt(node)
        self.tick()

    def _live_spot(self) -> list[Node]:
        return [node for node in self.nodes if not node.dedicated and node.preempted_at is None]

    @property
    def spare_spot(self) -> int:
        return self.capacity - len(self._live_spot())

    def _boot(self, node: Node) -> None:
        node.ready_at, node.preempted_at = self.now + self.scenario.assumptions.boot, None
        heapq.heappush(self._events, (node.ready_at, next(self._order), lambda: self._fill(node)))

    def _takes_tasks(self, node: Node) -> bool:
        return node.free > 0 and node.ready_at <= self.now and node.preempted_at is None and not node.leaving

    def _start(self, node: Node, job: Job, index: int, slots: int) -> None:
        run = node.tasks[job, index] = (self.now, slots)
        node.free -= slots
        job.note_start(index, self.now)

        def end() -> None:
            if node.tasks.get((job, index)) is run:
                del node.tasks[job, index]
                node.free += slots
                job.record(Result(index, 1, TaskOutcome.SUCCEEDED, self.now - run[0], 0))
                self.ended_at[job] = self.now
                self._on_success(node, job, index)

        heapq.heappush(self._events, (self.now + self._task_seconds[job.name][index], next(self._order), end))

    def _kill(self, node: Node) -> list[tuple[Job, int]]:
        lost = list(node.tasks)
        for (job, index), (started, slots) in node.tasks.items():
            self.outcome.lost_task_seconds += self.now - started
            job.running.pop(index, None)
            node.free += slots
        node.tasks.clear()
        return lost

    def _preempt(self, node: Node) -> None:
        for (job, index), (started, _) in node.tasks.items():
            job.note_interruptions(index, 1, self.now - started)
            self.outcome.preemptions += 1
        node.preempted_at = self.now
        self._on_preempted(node, self._kill(node))
