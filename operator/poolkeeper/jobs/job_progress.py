"""The read-only side of a job: its fields, and what follows from them. `job.py` makes the changes."""

import math
from collections.abc import Mapping, Sequence

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.jobs import gates, redos, staleness
from poolkeeper.jobs.funds import NO_FUNDS
from poolkeeper.jobs.gates import Upstream
from poolkeeper.jobs.indexes import NO_INDEXES, frozen, parse_indexes
from poolkeeper.jobs.job_limits import NO_LIMITS
from poolkeeper.jobs.ledger import Gate, Ledger, PoolShare
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.snapshot import Age, JobRef, Rank, Standing, Urgency
from poolkeeper.jobs.task import TaskSpec


def tasks_to_cancel(spec: JobSpec) -> AbstractBitMap:
    return parse_indexes(spec.cancel_indexes) if spec.cancel_indexes else NO_INDEXES


class JobProgress:
    """Holds a job's spec, ledger and in-memory state, and answers questions about them. It never changes the ledger."""

    # There may be many thousands of jobs, most of them waiting or finished.
    __slots__ = (
        "funds",
        "has_budget",
        "is_deleting",
        "ledger",
        "limits",
        "pool_states",
        "ready",
        "ref",
        "running",
        "sample_slots",
        "skipped",
        "spec",
        "standing",
        "task",
        "to_cancel",
        "waiting",
    )

    def __init__(self, namespace: str, name: str, spec: JobSpec, ledger: Ledger) -> None:
        self.ref = JobRef(namespace, name, ledger.uid, ledger.run, ledger.run_began)
        self.ledger = ledger
        self.spec = spec
        # How many tasks may run at once while the planner puts the job first to learn its run times. Otherwise 0.
        self.sample_slots = 0
        self.standing = Standing()
        self.limits = NO_LIMITS
        # Whether a quota with a budget matches the job.
        self.has_budget = False
        self.task = TaskSpec.of(spec, ledger.total, None)
        # Start times of the tasks that are reported running.
        self.running: dict[int, float] = {}
        # By the pool's name, in the order of the spec.
        self.pool_states = {pool_name: JobPoolState(pool_name, self.rank(False)) for pool_name in spec.pool_names}
        self.funds = NO_FUNDS
        self.is_deleting = False
        self.to_cancel = tasks_to_cancel(spec)
        # A task that is assigned to no pool is ready, waits for an upstream job, or is skipped since that job failed.
        self.ready = NO_INDEXES
        self.waiting: AbstractBitMap = NO_INDEXES
        self.skipped: AbstractBitMap = NO_INDEXES

    def _sort_unassigned(self) -> None:
        """Divides the unfinished tasks that no pool holds into `ready`, `waiting` and `skipped`."""
        ledger = self.ledger
        ready = BitMap(range(ledger.total)).difference(ledger.succeeded, ledger.failed, self.left_out, ledger.held)
        if ledger.outdated:
            ready -= ledger.outdated
        if self.spec.after:
            self.skipped = gates.failed_upstream(self.gates, ready)
            ready -= self.skipped
            self.waiting = gates.held_back(self.gates, ready)
            if self.spec.in_order and self.waiting:
                self.waiting = ready - BitMap(range(self.waiting.min()))
            ready -= self.waiting
        self.ready = frozen(ready)

    def rank(self, deadlines_first: bool) -> Rank:
        if not deadlines_first:
            due = math.inf
        elif self.sample_slots:
            due = -math.inf
        else:
            due = self.deadline or math.inf
        ledger = self.ledger
        return Rank(Urgency(-self.spec.priority, self.standing, due), Age(ledger.created, ledger.arrival, ledger.uid))

    @property
    def gates(self) -> Sequence[Gate]:
        """One gate for each entry of `after`. All are closed until the upstream jobs have been looked at."""
        if len(self.ledger.gates) == len(self.spec.after):
            return self.ledger.gates
        return [Gate()] * len(self.spec.after)

    @property
    def rows_version(self) -> str:
        """Changes when the job's items do. Empty if the job has no items, or has not read its sheet yet."""
        if self.spec.items or self.spec.matrix:
            return "listed"
        return self.ledger.sheet_digest

    def as_upstream(self) -> Upstream:
        ledger = self.ledger
        return Upstream(
            total=ledger.total,
            succeeded=redos.ready_for_downstream(ledger),
            lost=ledger.failed | self.skipped,
            has_ended=self.finished,
            has_succeeded=self.finished and ledger.verdict is None,
            # Unlike the resource's uid, these two stay the same in a restored copy.
            identity=f"{ledger.created:.0f}-{ledger.arrival}",
            created=ledger.created,
            redos=ledger.redos,
            rows=self.rows_version,
            is_stale=staleness.of_inputs(self.ref.name, self.spec, ledger) is not None,
            keeps_old_results=redos.keeps_old_results(ledger, self.spec),
            storage=ledger.storage if self.spec.outputs else None,
            outputs=ledger.recipe.outputs if ledger.recipe else self.spec.outputs,
        )

    def share_in(self, pool_name: str) -> PoolShare | None:
        return next((share for share in self.ledger.shares.values() if share.pool in ("", pool_name)), None)

    def held_in(self, pool_name: str) -> AbstractBitMap:
        share = self.share_in(pool_name)
        return share.submitted if share else NO_INDEXES

    def running_in(self, pool_name: str) -> Mapping[int, float]:
        if not self.running or len(self.pool_states) == 1:
            return self.running
        held = self.held_in(pool_name)
        return {index: since for index, since in self.running.items() if index in held}

    def cost_in(self, pool_name: str) -> float:
        return self.ledger.usage.spend.get(pool_name, 0.0) if self.ledger.usage else 0.0

    @property
    def spent(self) -> float:
        return sum(self.ledger.usage.spend.values()) if self.ledger.usage else 0.0

    @property
    def cap(self) -> float | None:
        """The cost that the job may reach: the lower of `maxCost` and its part of a budget."""
        return self.limits.cap if self.is_capped_by_budget else self.spec.max_cost

    @property
    def is_capped_by_budget(self) -> bool:
        return self.limits.cap is not None and self.limits.cap < (self.spec.max_cost or math.inf)

    @property
    def submitted(self) -> int:
        return sum(len(share.submitted) for share in self.ledger.shares.values())

    @property
    def left_out(self) -> AbstractBitMap:
        return self.ledger.left_out or NO_INDEXES

    @property
    def failed_in_this_run(self) -> int:
        return self.ledger.failed.difference_cardinality(self.left_out)

    @property
    def failed_by_themselves(self) -> int:
        """How many tasks count towards `maxFailedTasks`."""
        if not self.ledger.cancelled:
            return self.failed_in_this_run
        return self.failed_in_this_run - len(self.ledger.cancelled - self.left_out)

    @property
    def over(self) -> bool:
        """Whether no more tasks will start in this run. Tasks of a stopped job may still be running."""
        ledger = self.ledger
        if ledger.outdated and all(share.submitted <= ledger.outdated for share in ledger.shares.values()):
            # The pools hold only outdated tasks, so nothing is lost by beginning the next run now.
            return True
        settled = len(ledger.succeeded) + self.failed_in_this_run + len(self.left_out) + len(self.skipped)
        return ledger.verdict is not None or 0 < ledger.total <= settled

    @property
    def finished(self) -> bool:
        return self.ledger.finished_at is not None

    @property
    def deadline(self) -> float | None:
        if self.spec.finish_within is None:
            return None
        return self.submitted_at + self.spec.finish_within

    @property
    def submitted_at(self) -> float:
        """When the job was created, or was last reopened after it had ended."""
        return self.ledger.reopened_at or self.ledger.created

    @property
    def wants_rerun(self) -> bool:
        ledger = self.ledger
        last_refused = ledger.refused_rerun.rerun if ledger.refused_rerun else 0
        return self.spec.rerun > max(ledger.rerun, last_refused) and self.finished
