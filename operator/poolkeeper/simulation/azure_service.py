"""Azure Batch in memory: pools that are scaled by the text of their formulas, and jobs whose tasks run on them."""

import functools
import math
import random
import sys

from poolkeeper.backends.azure.client import JobSummary
from poolkeeper.backends.azure.wire import Json, seconds
from poolkeeper.clock import Clock
from poolkeeper.formula import Evaluation, FormulaError, PoolState, evaluate, parse
from poolkeeper.formula.generate import SIGNATURE
from poolkeeper.formula.syntax import Formula
from poolkeeper.simulation.azure_model import KeptTask, MemoryJob, MemoryPool, Sample, Sizes, wire_time
from poolkeeper.simulation.cloud import Cloud, Script, Try, Vm
from poolkeeper.simulation.scenario import Assumptions, Report
from poolkeeper.simulation.trace import Trace

_RESIZE_TIMEOUT = 900
_SHORTEST_RESIZE = 60
_RESTORED_WITHIN = 48 * 3600
_KILLED = 137
_BAD_EXIT = {"category": "UserError", "code": "FailureExitCode", "message": "The exit code of the task is not 0."}
_ENDED = {"category": "UserError", "code": "TaskEnded", "message": "The task was ended."}
_TIMED_OUT = {"code": "AllocationTimedout", "message": "The target was not reached within the resize timeout."}
_OVER_QUOTA = {"code": "AccountCoreQuotaReached", "message": "The account has no core quota left."}
_NEXT_JOB_STATE = {"disabling": "disabled", "enabling": "active", "terminating": "completed"}
_UNMANAGED = "unmanaged"


@functools.lru_cache(maxsize=16)
def _parse(formula: str) -> Formula:
    """Generated formulas have a statement a line and differ in few lines, so `parse` has most of them in its cache."""
    if not formula.startswith(SIGNATURE):
        return parse(formula)
    lines = ["\n" * number + line for number, line in enumerate(formula.splitlines()) if not line.startswith("//")]
    try:
        return Formula(tuple(statement for line in lines for statement in parse(line).statements))
    except FormulaError:
        return parse(formula)


class AzureService(Cloud):
    """Models what Azure Batch does by itself: it schedules tasks, resizes pools and evaluates formulas."""

    def __init__(self, clock: Clock, script: Script, trace: Trace, assumptions: Assumptions, report: Report) -> None:
        super().__init__(clock, script, trace, assumptions, report)
        # Pools by lower-case id. Jobs in the order that they were made, and those of them that have not completed.
        self.pools: dict[str, MemoryPool] = {}
        self.jobs: dict[str, MemoryJob] = {}
        self.live_jobs: dict[str, MemoryJob] = {}
        self.job_quota = math.inf
        # Each pool's active jobs, in the order that they get nodes.
        self._active_jobs: dict[str, list[MemoryJob]] = {}
        self._pool_of: dict[Vm, MemoryPool] = {}
        self._running: dict[tuple[Vm, Try], KeptTask] = {}
        self._rand = random.Random(0)

    def leftovers(self) -> list[str]:
        return [*self.pools, *self.live_jobs]

    def run_unmanaged(self, formula: str, slots_per_node: int) -> None:
        """Create a pool that only this formula scales, with no operator to look after it."""
        self.catch_up()
        self.enable_autoscale(self.add_pool({"id": _UNMANAGED, "taskSlotsPerNode": slots_per_node}), formula, "PT5M")

    def submit_unmanaged(self, job_uid: str, count: int, slots_per_task: int) -> None:
        self.catch_up()
        job = self.add_job(JobSummary(job_uid, _UNMANAGED, "active", 0, False, {}), job_uid)
        for index in range(count):
            job.add(index, 1, slots_per_task, None)
        self.fill(_UNMANAGED)

    def _act(self) -> None:
        for job in [job for job in self.live_jobs.values() if job.summary.state != "active" and not job.running]:
            self._advance_job(job)
        self._restore_preempted()
        for pool in list(self.pools.values()):
            if pool.deleting:
                del self.pools[pool.id]
                continue
            if pool.resizing:
                self._continue_resize(pool)
            self.fill(pool.id)
            self._sample(pool)
            if self.now >= pool.next_evaluation:
                pool.next_evaluation += seconds(pool.interval)
                if not pool.resizing:
                    self._apply_formula(pool)

    # Jobs and tasks.

    def add_job(self, summary: JobSummary, uid: str) -> MemoryJob:
        job = self.jobs[summary.id] = MemoryJob(summary, uid)
        self.move_job(job, "active")
        return job

    def move_job(self, job: MemoryJob, state: str) -> None:
        """Put the job in a state, and sort its pool's active jobs again. Call this after a change of priority too."""
        job.enter(state)
        self.live_jobs[job.summary.id] = job
        if state == "completed":
            del self.live_jobs[job.summary.id]
        pool_id = job.summary.pool_id
        active = (other for other in self.live_jobs.values() if other.summary.state == "active")
        in_pool = (other for other in active if other.summary.pool_id == pool_id)
        self._active_jobs[pool_id] = sorted(in_pool, key=lambda other: -other.summary.priority)
        if state in ("terminating", "deleting"):
            for task in list(job.running):
                self.end_task(task)

    def _advance_job(self, job: MemoryJob) -> None:
        if job.summary.state == "deleting":
            del self.jobs[job.summary.id], self.live_jobs[job.summary.id]
        elif state := _NEXT_JOB_STATE.get(job.summary.state):
            self.move_job(job, state)

    def fill(self, pool_id: str) -> None:
        """Start queued tasks on the pool's nodes, the fullest nodes first."""
        if (pool := self.pools.get(pool_id)) and any(job.queue for job in self._active_jobs.get(pool_id, ())):
            for vm in sorted([vm for vm in pool.vms if vm.free], key=lambda vm: vm.free):
                self._fill(vm)

    def _fill(self, vm: Vm) -> None:
        if not self._takes_tasks(vm) or vm in (pool := self._pool_of[vm]).closed:
            return
        for job in self._active_jobs.get(pool.id, ()):
            while job.queue and (task := next(iter(job.queue))).slots <= vm.free:
                self._run(task, vm)
            if not vm.free:
                break

    def _run(self, task: KeptTask, vm: Vm) -> None:
        task.job.start(task, vm, self.now)
        self._running[vm, task.run] = task
        self._start(vm, task.run, task.slots)
        if task.timeout:
            occupant = vm.tries[task.run]

            def time_out() -> None:
                if vm.tries.get(task.run) is occupant:
                    self.end_task(task)

            self._at(self.now + task.timeout, time_out)

    def end_task(self, task: KeptTask) -> None:
        if vm := task.vm:
            since = vm.tries[task.run].since
            self._kill(vm, task.run)
            task.job.complete(self._running.pop((vm, task.run)), since, self.now, _KILLED, _ENDED)
            self._fill(vm)

    def _on_end(self, vm: Vm, run: Try, since: float, exit_code: int) -> None:
        task = self._running.pop((vm, run))
        task.job.complete(task, since, self.now, exit_code, _BAD_EXIT if exit_code else None)
        self._fill(vm)

    def _on_preempted(self, vm: Vm, lost: list[Try]) -> None:
        self._pool_of[vm].changed()
        for run in lost:
            task = self._running.pop((vm, run))
            task.job.requeue(task, self.now)

    # Pools and nodes.

    def add_pool(self, body: Json) -> MemoryPool:
        pool = MemoryPool(body, self.now)
        self.pools[pool.id] = pool
        return pool

    def remove_node(self, pool: MemoryPool, vm: Vm) -> None:
        self._on_preempted(vm, self._remove_vm(vm))
        del pool.vms[vm], self._pool_of[vm]
        pool.closed.discard(vm)
        pool.changed()

    def _restore_preempted(self) -> None:
        if self.spare_spot > 0 and any(pool.count_nodes(self.now).spot.preempted for pool in self.pools.values()):
            delay = self.assumptions.restore_delay
            now = self.now
            due = [vm for vm in self.vms if vm.preempted_at and delay <= now - vm.preempted_at < _RESTORED_WITHIN]
            for vm in due[: self.spare_spot]:
                self._boot(vm)
                self._pool_of[vm].changed()

    def resize(self, pool: MemoryPool, targets: Sizes, drain: bool) -> None:
        pool.targets = targets
        pool.resizing = True
        pool.allocation_changed_at = self.now
        pool.resize_errors = []
        for dedicated, target in ((True, targets.dedicated), (False, targets.spot)):
            staying = pool.staying(dedicated)
            if (excess := len(staying) - target) > 0:
                # Azure takes nodes that have no task, dead or healthy alike.
                for vm in sorted(staying, key=lambda vm: (len(vm.tries), self._rand.random()))[:excess]:
                    vm.leaving = True
                    if not drain:
                        self.remove_node(pool, vm)
        pool.changed()
        self._continue_resize(pool)

    def _continue_resize(self, pool: MemoryPool) -> None:
        for vm in [vm for vm in pool.vms if vm.leaving and not vm.tries]:
            self.remove_node(pool, vm)
        missing_dedicated = pool.targets.dedicated - len(pool.staying(True))
        missing = pool.targets.spot - len(pool.staying(False))
        spare_quota = sys.maxsize if self.vm_quota is None else max(0, self.vm_quota - len(self.vms))
        is_over_quota = max(0, missing_dedicated) + max(0, missing) > spare_quota
        self._grow(pool, True, min(missing_dedicated, spare_quota))
        missing = min(missing, spare_quota - max(0, missing_dedicated))
        short = missing > self.spare_spot
        lasted = self.now - pool.allocation_changed_at
        self._grow(pool, False, min(missing, self.spare_spot))
        waiting = (short and lasted < _RESIZE_TIMEOUT) or any(vm.leaving for vm in pool.vms)
        if not waiting and lasted >= _SHORTEST_RESIZE:
            self.end_resize(pool, [*([_TIMED_OUT] if short else []), *([_OVER_QUOTA] if is_over_quota else [])])

    def _grow(self, pool: MemoryPool, dedicated: bool, count: int) -> None:
        for _ in range(count):
            vm = self._add_vm(dedicated, pool.slots)
            pool.vms[vm] = None
            self._pool_of[vm] = pool
            pool.changed()

    def end_resize(self, pool: MemoryPool, errors: list[Json]) -> None:
        pool.resizing = False
        pool.allocation_changed_at = self.now
        pool.resize_errors = errors
        for vm in pool.vms:
            vm.leaving = False
        pool.changed()

    # Autoscale.

    def _sample(self, pool: MemoryPool) -> None:
        jobs = self._active_jobs.get(pool.id, ())
        nodes = pool.count_nodes(self.now)
        queued = sum(len(job.queue) for job in jobs)
        in_pool = [job for job in self.live_jobs.values() if job.summary.pool_id == pool.id]
        running = sum(len(job.running) for job in in_pool)
        busy_slots = sum(job.running_slots for job in in_pool)
        values = {
            "ActiveTasks": queued,
            "RunningTasks": running,
            "PendingTasks": queued + running,
            "PreemptedNodeCount": nodes.spot.preempted,
            "UsableNodeCount": nodes.usable,
            "CPUPercent": min(100.0, 100 * busy_slots / max(1, nodes.usable * pool.slots)),
        }
        pool.unreadable.append(Sample(self.now, values))
        while pool.unreadable and pool.unreadable[0].taken <= self.now - self.assumptions.sample_lag:
            sample = pool.unreadable.popleft()
            for name, value in sample.values.items():
                pool.samples.setdefault(name, []).append((sample.taken, value))

    def enable_autoscale(self, pool: MemoryPool, formula: str, interval: str) -> None:
        if pool.formula is None:
            pool.samples = {}
        pool.formula = formula
        pool.interval = interval
        pool.formula_sent_at = self.now
        pool.next_evaluation = self.now + seconds(interval)
        self._apply_formula(pool)

    def evaluate(self, pool: MemoryPool, formula: str) -> Evaluation | FormulaError:
        state = PoolState(self.now, *pool.targets, *pool.held, pool.slots, pool.samples)
        try:
            return evaluate(_parse(formula), state, self._rand)
        except FormulaError as error:
            return error

    def describe_run(self, result: Evaluation | FormulaError) -> Json:
        if isinstance(result, FormulaError):
            return {"timestamp": wire_time(self.now), "error": {"code": result.code, "message": str(result)}}
        return {"timestamp": wire_time(self.now), "results": result.results}

    def _apply_formula(self, pool: MemoryPool) -> None:
        assert pool.formula is not None
        result = self.evaluate(pool, pool.formula)
        pool.last_run = self.describe_run(result)
        pool.changed()
        if isinstance(result, FormulaError):
            # The pool stays as it is.
            self.report.formula_failures += 1
            self.report.last_formula_error = str(result)
            return
        pool.targets = Sizes(result.target_dedicated, result.target_low_priority)
        if pool.targets != pool.held:
            self.resize(pool, pool.targets, drain=result.deallocation in ("taskcompletion", "retaineddata"))
