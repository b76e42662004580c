"""A Batch job in memory: its tasks, and what the service shows of them."""

from collections import deque

from pyroaring import BitMap

from poolkeeper.backends.google.names import pool_digest
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.states import (
    VM_FAULTS,
    BatchJob,
    BatchJobState,
    BatchTaskCounts,
    BatchTaskState,
    LostTry,
    SentWave,
    Shortage,
    TaskHistory,
)
from poolkeeper.backends.history import RunId
from poolkeeper.simulation.cloud import Try, Vm


class MemoryBatchJob:
    """The in-memory service's record of one wave. Tasks go by their positions in the wave, as in the service."""

    def __init__(self, order: WaveRequest, now: float) -> None:
        self.id = order.id
        self.owner = order.job
        self.wave = order.wave
        self.created = now
        self.tasks_per_vm = order.tasks_per_vm
        self.timeout = order.task.timeout
        self._retries = order.native_retries
        self.labels = dict(order.labels)
        if order.installation_label:
            key, value = order.installation_label
            self.labels[key] = value
        self._digest = order.digest
        self._pool_mark = pool_digest(order.pool.name)
        self.vms: list[Vm] = []
        self.queue = deque(range(len(order.wave.indexes)))
        self.running = BitMap()
        self._succeeded = BitMap()
        self._failed = BitMap()
        self.histories: dict[int, TaskHistory] = {}
        self.state = BatchJobState.QUEUED
        self._scheduled_at: float | None = None
        self._ended_at: float | None = None
        self._shortage: Shortage | None = None
        self._shown: BatchJob | None = None

    @property
    def tasks_left(self) -> int:
        return len(self.queue) + len(self.running)

    def having(self, state: BatchTaskState) -> BitMap:
        """Return the positions of the tasks in this state."""
        if state is BatchTaskState.ANY:
            return BitMap(self.histories)
        if state is BatchTaskState.RUNNING:
            return self.running
        return self._succeeded if state is BatchTaskState.SUCCEEDED else self._failed

    def show(self) -> BatchJob:
        """Return the job as the service reports it. The result is cached until the job changes."""
        if self._shown is None:
            counts = BatchTaskCounts(0, len(self.running), len(self._succeeded), len(self._failed))
            why = "a task failed" if self.state is BatchJobState.FAILED else ""
            owner = self.owner
            self._shown = BatchJob(
                self.state,
                counts,
                self._shortage,
                why,
                owner.namespace,
                owner.uid,
                self._digest,
                pool=self._pool_mark,
                scheduled_at=self._scheduled_at,
                ended_at=self._ended_at,
            )
        return self._shown

    def as_sent(self) -> SentWave:
        wave = self.wave
        return SentWave(wave.number, RunId.of(self.owner), wave.attempt, wave.indexes, self.show())

    def set_state(self, state: BatchJobState) -> None:
        self.state = state
        self._shown = None

    def schedule(self, now: float) -> None:
        self._scheduled_at = now
        self.set_state(BatchJobState.ACTIVE)

    def report_shortage(self, now: float) -> None:
        self._shortage = Shortage(now, "the zones have no machines to spare")
        self._shown = None

    def finish(self, now: float) -> None:
        self._ended_at = now
        if self.state is BatchJobState.STOPPING:
            self.set_state(BatchJobState.CANCELLED)
        else:
            self.set_state(BatchJobState.FAILED if self._failed else BatchJobState.SUCCEEDED)

    def start_next(self, vm: Vm, now: float) -> Try:
        position = self.queue.popleft()
        if before := self.histories.get(position):
            self.histories[position] = before._replace(started=now, seconds=None, exit_code=None, node=vm.name)
        else:
            self.histories[position] = TaskHistory(now, node=vm.name)
        self.running.add(position)
        self._shown = None
        owner = self.owner
        return Try(owner.uid, self.wave.indexes[position], self.wave.attempt, owner.rerun, owner.began)

    def end_try(self, run: Try, exit_code: int, now: float) -> None:
        """The service itself retries only tries that lost their VM, and only so often."""
        position = self.wave.indexes.rank(run.task) - 1
        before = self.histories[position]
        seconds = now - (before.started or now)
        history = before._replace(seconds=seconds, exit_code=exit_code or None)
        if exit_code in VM_FAULTS:
            history = history._replace(
                vm_faults=before.vm_faults + 1,
                longest_interrupted=max(before.longest_interrupted, seconds),
                lost=(*before.lost, LostTry(before.node, before.started, seconds)),
            )
        self.histories[position] = history
        self.running.remove(position)
        self._shown = None
        if exit_code in VM_FAULTS and history.vm_faults <= self._retries:
            self.queue.appendleft(position)
        elif exit_code:
            self._failed.add(position)
        else:
            self._succeeded.add(position)
