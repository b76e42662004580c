"""What a pool's loop asks of a backend, and what it gives in return.

A pass calls `node_size`, `observe`, `plan`, `converge` and `read_log_tails`, and then `withdraw` for jobs that have
ended or are deleted. Before those, `check_history` is called for jobs that may come from an older backup.
Trouble with the whole pool is raised as `Problem`. The operator may be killed between any two steps, so a backend
must find its way from the offers and the service alone. A new run of a job can begin as soon as `withdraw` has
returned True, so what a backend remembers of a run goes by its `JobRef`.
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
    def report(self, job: JobRef, *task_events: TaskEvent) -> None:
        """Facts count at once, and those of one call are saved together. Those of a job that has gone are dropped."""

    def snapshot(self, job: JobRef) -> JobSnapshot | None:
        """As it stands after all that was reported. None if the job has ended or gone."""

    async def follow(self, snapshots: Iterable[JobSnapshot], read: JobStep) -> dict[str, Cause]:
        """Run `read` for each job, several at once, and return the failures by uid.

        A failure shows on its job and stops no other. A call that hangs goes on in the background, and until it ends
        the job's offer is `stale` and no other step runs for it.
        """

    async def carry_out(self, snapshots: Iterable[JobSnapshot], act: JobStep) -> dict[str, Cause]:
        """As `follow`, for steps that change something."""

    def snapshots(self) -> Iterable[JobSnapshot]:
        """Those of the unfinished jobs as they stand, in rank order."""

    def assign(self, assignment: Assignment) -> None:
        """For a backend that starts tasks between passes. It must then await `persist` before it acts."""

    async def persist(self, job: JobRef) -> None:
        """Returns once the cluster has what it needs to clean up after the job. Raises `Problem` otherwise."""

    def suspect_restore(self, job: JobRef) -> None:
        """The service has something of the job that its ledger doesn't know. It is `stale` until `check_history`."""

    def resource_uid(self, job: JobRef) -> str:
        """The uid of the ArrayJob as it is in the cluster now, for an owner reference."""

    async def save_pool(self) -> None:
        """The same for the pool and its status."""

    async def secret(self, name: str, *, for_tasks: bool = False) -> dict[str, str]:
        """A Secret of the pool's namespace. `for_tasks`: it will reach nodes, so it must be labelled for that."""

    def event(self, cause: Cause, job: JobRef | None = None) -> None: ...

    def wake(self) -> None:
        """Run the loop soon."""


@dataclass(frozen=True)
class Applied:
    # How many nodes have been asked for by now. None if that isn't known.
    nodes: int | None
    # What went wrong with the pool, though the rest of the work was done.
    problem: Cause | None = None


class Backend(Protocol):
    @property
    def conditions(self) -> Mapping[ConditionType, Cause]:
        """What is wrong with a pool that works all the same. Read after each pass."""

    async def node_size(self) -> Resources:
        """What tasks may use of one node. It is kept in `Pool.node`."""

    def check(self, task: TaskSpec) -> Sequence[Cause] | None:
        """What isn't supported here. A cause with the reason FieldIgnored is a warning, and any other a refusal.

        Asked after `observe`, once for each job and again when it or the pool is edited. None if it can't tell yet.
        """

    async def active_jobs(self) -> Collection[str]:
        """The uids of the jobs that have work in the service which `observe` wouldn't end if the ledger lacked it."""

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        """End or adopt what the pool has of the job beyond its ledger, and say what runs from `first_run` on held.

        The job may be a finished one. Asked each pass until nothing is still ending, and the job gets no other step
        meanwhile but `withdraw`. `earlier_pools` are the uids of abandoned pools of this name, whose work goes too.
        """

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        """Report what has happened to the tasks. `snapshots` are those of all unfinished jobs, in rank order."""

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        """What to start or change, with one claim a job at most, and none on a stale offer. No I/O.

        Every claim is granted. One that can't be saved doesn't reach `converge`, just as after a kill.
        """

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        """Ask for the nodes, and carry out the claims, which are saved by now and show in `snapshots`."""

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        """The last `LOG_TAIL_BYTES` of each try's standard output and standard error, or of both as one stream.

        None for a try whose output will never be had. One that is left out is asked for again, for a few polls, and
        so are all after a `Problem`. The backend masks the pool's secrets, and the caller the job's.
        """

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        """End whatever the job still has, and with `erase` remove its traces. Asked each pass until it returns True.

        The job may be a finished one, which `observe` doesn't get. Several jobs are withdrawn at once.
        """

    async def release(self) -> bool:
        """Delete or hand back the pool, whose jobs have been withdrawn and erased. True once done."""

    def logs(self, job: JobRef) -> str | None:
        """Where the job's output is."""

    async def close(self) -> None:
        """Let go of connections and processes."""
