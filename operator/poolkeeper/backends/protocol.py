"""What a pool's loop asks of a backend (`Backend`), and what the loop gives in return (`Host`).

A backend never sees a job. It reads a frozen `JobSnapshot`, asks for tasks with an `Assignment`, and reports what
happened to them as `TaskEvent`s.

A pass calls `node_size`, `observe`, `plan`, `converge` and `read_log_tails`, and then `withdraw` for jobs that have
ended or are deleted. Before those, `check_history` is called for jobs that may come from an older backup. An error that
affects the whole pool is raised as `Problem`.

The operator may be killed between any two steps, so a backend must be able to recover from the snapshots and the
service alone. A new run of a job can begin as soon as `withdraw` has returned True, so a backend must key what it
remembers of a run by `JobRef`, not by the job's uid.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from poolkeeper.api.conditions import Cause, ConditionType
from poolkeeper.api.units import Resources
from poolkeeper.backends.history import RunHistory
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import EndedTry, TaskEvent
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation

JobStep = Callable[[JobSnapshot], Awaitable[object]]


class Host(Protocol):
    """The pool's loop, as a backend sees it: the backend's only way to read jobs and to report on them."""

    def report(self, job: JobRef, *task_events: TaskEvent) -> None:
        """Apply task events to the job at once.

        The events of one call are saved together. They are dropped if the job no longer exists.
        """

    def snapshot(self, job: JobRef) -> JobSnapshot | None:
        """The job's snapshot, with every task event reported so far. None if the job has ended or gone."""

    async def follow(self, snapshots: Iterable[JobSnapshot], read: JobStep) -> dict[str, Cause]:
        """Run `read` for each job, several at once, and return the failures by the job's uid.

        A failure shows on its job and stops no other job. A call that hangs goes on in the background. Until that call
        ends, the job's snapshot is `stale` and no other step runs for the job.
        """

    async def carry_out(self, snapshots: Iterable[JobSnapshot], act: JobStep) -> dict[str, Cause]:
        """Run `act` for each job in the way that `follow` does. Use this for steps that change something."""

    def snapshots(self) -> Iterable[JobSnapshot]:
        """The current snapshots of the unfinished jobs, in rank order."""

    def assign(self, assignment: Assignment) -> None:
        """Assign tasks to this pool between passes. The backend must await `persist` before it starts them."""

    async def persist(self, job: JobRef) -> None:
        """Return once the cluster has what is needed to clean up after the job. Raises `Problem` otherwise."""

    def suspect_restore(self, job: JobRef) -> None:
        """Report that the service has work of the job that the ledger doesn't know, as it does after a restore.

        The job's snapshot is then `stale` until `check_history` has run.
        """

    def resource_uid(self, job: JobRef) -> str:
        """The uid of the ArrayJob as it is in the cluster now, for an owner reference."""

    async def save_pool(self) -> None:
        """Do for the pool and its status what `persist` does for a job."""

    async def secret(self, name: str, *, for_tasks: bool = False) -> dict[str, str]:
        """Read a Secret of the pool's namespace.

        Set `for_tasks` if the content will reach nodes. The Secret must then be labelled for that use.
        """

    def event(self, cause: Cause, job: JobRef | None = None) -> None:
        """Record a Warning Event on the job, or on the pool if no job is given."""

    def wake(self) -> None:
        """Run the loop's next pass soon."""


@dataclass(frozen=True)
class Applied:
    """The result of `Backend.converge`."""

    # How many nodes have been requested so far. None if that isn't known.
    nodes: int | None
    # What went wrong with the pool, though the rest of the work was done.
    problem: Cause | None = None


class Backend(Protocol):
    """Runs the tasks of one pool on one service. The pool's loop calls it on every pass."""

    @property
    def conditions(self) -> Mapping[ConditionType, Cause]:
        """What is wrong with a pool that still works. The loop reads this after each pass."""

    async def node_size(self) -> Resources:
        """The resources of one node that tasks may use. The loop keeps the answer in `Pool.node`."""

    def check(self, task: TaskSpec) -> Sequence[Cause] | None:
        """What this pool doesn't support of the task, or None if the backend can't tell yet.

        A cause with the reason FieldIgnored is a warning. Any other cause means that the job can't run here. Called
        after `observe`, once for each job, and again when the job or the pool is edited.
        """

    async def active_jobs(self) -> Collection[str]:
        """The uids of the jobs that have work in the service which `observe` wouldn't end if the ledger lacked it."""

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        """End or adopt the job's work that its ledger doesn't know, and list the tasks of runs from `first_run` on.

        The job may have finished. Called on each pass until nothing is still ending, and meanwhile the job gets no
        other step but `withdraw`. `earlier_pools` are the uids of abandoned pools of this name, whose work is ended
        too.
        """

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        """Report what has happened to the tasks. `snapshots` are those of all unfinished jobs, in rank order."""

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        """Decide what to start or change, without I/O.

        Return at most one assignment for each job, and none for a stale snapshot. Every assignment is accepted. An
        assignment that can't be saved doesn't reach `converge`, just as if the operator had been killed.
        """

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        """Request the nodes, and carry out the assignments, which are saved by now and show in `snapshots`."""

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        """The last `LOG_TAIL_BYTES` of each try's standard output and standard error, or of both as one stream.

        Give None for a try whose output will never be available. A try that is left out is asked for again, for a few
        polls, and so is every try after a `Problem`. The backend masks the pool's secrets. The caller masks the job's.
        """

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        """End whatever the job still has in the service. With `erase`, also remove what the job left there.

        Called on each pass until it returns True, and for several jobs at once. The job may be a finished one, which
        `observe` doesn't get.
        """

    async def release(self) -> bool:
        """Delete or hand back the pool, whose jobs have been withdrawn and erased. True once done."""

    def logs(self, job: JobRef) -> str | None:
        """Where the job's output is."""

    async def close(self) -> None:
        """Close connections and end processes."""
