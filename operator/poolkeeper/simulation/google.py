"""A model of Google Batch, where each wave brings its own VMs. Quota is taken to be ample."""

import math
from collections import deque
from collections.abc import Sequence

from poolkeeper.scaling.budget import Budget
from poolkeeper.scaling.observation import Observation
from poolkeeper.scaling.pace import Pace
from poolkeeper.scaling.policy import Target
from poolkeeper.scaling.wave_state import Shortage, WaveState
from poolkeeper.scheduling import waves
from poolkeeper.scheduling.job import Job
from poolkeeper.scheduling.ledger import Wave
from poolkeeper.scheduling.pool import Pool
from poolkeeper.simulation.cloud import Cloud, Node
from poolkeeper.simulation.scenario import Outcome, Scenario


class _BatchJob(WaveState):
    def __init__(self, job: Job, wave: Wave, now: float) -> None:
        super().__init__(job, wave, full_at=now)
        self.queue = deque(wave.indexes)
        self.nodes: list[Node] = []


class GoogleModel(Cloud):
    def __init__(self, scenario: Scenario, pool: Pool, pace: Pace, outcome: Outcome) -> None:
        super().__init__(scenario, pool, pace, outcome)
        self._budget = Budget(pool, pace, lambda *_: waves.MAX_VMS, lambda _, indexes: len(indexes))
        self._jobs: list[_BatchJob] = []
        self._owners: dict[Node, _BatchJob] = {}

    def _fill(self, node: Node) -> None:
        batch = self._owners.get(node)
        while batch and batch.queue and batch.busy_tasks < batch.wave.parallelism and self._takes_tasks(node):
            batch.busy_tasks += 1
            self._start(node, batch.job, batch.queue.popleft(), 1)

    def _on_success(self, node: Node, job: Job, index: int) -> None:
        batch = self._owners[node]
        batch.busy_tasks -= 1
        batch.wave.unreported.remove(index)
        self._fill(node)

    def _on_preempted(self, node: Node, tasks: list[tuple[Job, int]]) -> None:
        batch = self._owners.pop(node)
        batch.busy_tasks -= len(tasks)
        batch.queue.extendleft(index for _, index in tasks)
        batch.nodes.remove(node)
        self.nodes.remove(node)
        for other in batch.nodes:
            self._fill(other)

    def tick(self) -> None:
        for batch in list(self._jobs):
            if batch.wave.cancelled or not batch.wave.unreported:
                # A VM is paid for until its job ends, busy or not.
                for node in list(batch.nodes):
                    batch.queue.clear()
                    self._kill(node)
                    del self._owners[node]
                    self.nodes.remove(node)
                self._jobs.remove(batch)
                waves.close_wave(batch.job, batch.wave)
            else:
                self._grow(batch)

    def _grow(self, batch: _BatchJob) -> None:
        wave = batch.wave
        missing = min(wave.nodes, math.ceil(len(wave.unreported) / batch.per_node)) - len(batch.nodes)
        granted = missing if wave.dedicated or missing <= 0 else min(missing, self.spare_spot)
        if granted < missing:
            batch.shortage = Shortage(self.now, "the zones have no machines to spare")
        for _ in range(granted):
            node = Node(wave.dedicated, math.inf, batch.per_node)
            self._owners[node] = batch
            batch.nodes.append(node)
            self.nodes.append(node)
            self._boot(node)
        if not batch.nodes_missing:
            batch.full_at = self.now

    def observe(self) -> Observation:
        return self._budget.describe(self._jobs, self.now)

    def act(self, jobs: Sequence[Job], target: Target) -> None:
        self._budget.shortages.update(self._jobs, self.now)
        self._jobs += [_BatchJob(job, wave, self.now) for job, wave in self._budget.plan(jobs, target, self.now)]
        self._budget.make_way(self._jobs, jobs, target, self.now)
