"""One Batch job of an ArrayJob's run, and the tasks in it.

Azure has no limit on a job's parallel tasks, so only as many are submitted as may run.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.azure import ids, launcher, provider_state, task_body
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.batch_job import ABSENT, UNKNOWN, BatchJobHandle
from poolkeeper.backends.azure.client import AzureApiError, TaskCounts
from poolkeeper.backends.azure.managed_pool import ManagedPool
from poolkeeper.backends.azure.node_judge import FailureAction, NodeTry, TaskKey
from poolkeeper.backends.azure.task_body import TaskBuilder
from poolkeeper.backends.azure.task_state import TaskState
from poolkeeper.backends.azure.task_watch import TaskWatch, result_of_failure
from poolkeeper.backends.azure.wire import Json, describe
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.exit_codes import has_run_to_its_end
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.jobs.task import redact
from poolkeeper.jobs.task_events import Interrupted, Place, Refused, Returned, TaskEvent

# The least time between two reads of a Batch job, in poll intervals.
_READ_INTERVAL = 0.5
# The interval for a Batch job that has no node to run on, or is still being filled with tasks.
_SLOW_READ_INTERVAL = 30
# Azure's task counts can lag, and can stay the same while tasks change, so the tasks are listed this often regardless.
_LIST_EVERY_READS = 6
# Listing this many tasks costs no more than counting them.
_FEW_TASKS = 10
_BLOCKS_A_CALL = 20
_DELETIONS_A_PASS = 500


class DesiredJob(NamedTuple):
    """The settings that a Batch job is reconciled towards."""

    priority: int
    marks: Mapping[str, str]
    # The most unfinished tasks that the Batch job should hold.
    max_running: float


class Array:
    """Submits tasks to one Batch job, and reports what becomes of them.

    Its methods take the job's snapshot as narrowed by `own_snapshot`.
    """

    def __init__(
        self,
        job: JobRef,
        generation: int,
        batch_job: BatchJobHandle,
        managed: ManagedPool,
        host: Host,
        context: Context,
    ) -> None:
        self.job = job
        self.generation = generation
        self.batch_job = batch_job
        self._managed = managed
        self._judge = managed.quarantine.judge
        # Stored in each try's record, to find this Batch job again.
        self._trace = str(generation or "")
        self._host = host
        self._clock = context.clock
        self._poll = context.pace.poll
        self._watch = TaskWatch(self._trace)
        self._counts: TaskCounts | None = None
        self._reads_since_listing = 0
        self._read_at = self._listed_at = -math.inf
        self._is_being_read = False
        # The Batch job's state when its tasks were last listed.
        self._listed_while = UNKNOWN
        # The wall-clock time when `_watch` was last known to match Azure.
        self._confirmed_at = 0.0
        # The causes of failed tries that don't count, by index. Their tasks are deleted, to be added again.
        self._excused: dict[int, str] = {}
        # How many tasks ended between the last two listings.
        self.just_ended = 0
        self.creation_failed = False
        self._has_warned_of_uploads = False
        self._has_suspected_restore = False

    def own_snapshot(self, snapshot: JobSnapshot) -> JobSnapshot:
        """Narrow the job's snapshot to the tasks that were submitted to this Batch job."""
        return provider_state.for_generation(snapshot, self.generation)

    def report_if_taken(self) -> None:
        """Report a lost run's Batch job before it is replaced, since it is the only record of what that run did."""
        if self.batch_job.is_taken and not self._has_suspected_restore:
            self._has_suspected_restore = True
            self._host.suspect_restore(self.job)

    def needs_reading(self, snapshot: JobSnapshot, pool_has_nodes: bool, is_being_filled: bool, steady: float) -> bool:
        """`is_being_filled`: more tasks are about to be added, and a listing after each batch would slow that."""
        state = self.batch_job.state
        submitted = snapshot.submitted
        if state == UNKNOWN or snapshot.stale:
            return True
        if not submitted:
            return False
        if state != "active" or not submitted <= self._watch.present:
            return True
        may_change = pool_has_nodes or not submitted <= self._watch.queued
        interval = _READ_INTERVAL if may_change and not is_being_filled else _SLOW_READ_INTERVAL
        return steady - self._read_at >= self._poll * interval

    async def read(self, api: Api, snapshot: JobSnapshot) -> None:
        self._is_being_read = True
        try:
            await self._read(api, snapshot)
        finally:
            self._is_being_read = False

    async def _read(self, api: Api, snapshot: JobSnapshot) -> None:
        began = self._clock.steady()
        began_at = self._clock.now()
        if self.batch_job.state == UNKNOWN:
            await self.batch_job.read(api)
        if self.batch_job.state == ABSENT or self.batch_job.is_taken:
            self._watch = TaskWatch(self._trace)
            self._give_back(snapshot.submitted)
        elif snapshot.submitted:
            await self._list_tasks_if_changed(api, snapshot, began)
        self._read_at = began
        self._confirmed_at = began_at

    async def _list_tasks_if_changed(self, api: Api, snapshot: JobSnapshot, began: float) -> None:
        """Counting is cheaper than listing, so a large Batch job is counted first."""
        counts = None
        if snapshot.task.count > _FEW_TASKS and self.batch_job.state == "active":
            counts = await api.client.count_tasks(self.batch_job.id)
        self._reads_since_listing += 1
        unchanged = counts and counts == self._counts and snapshot.submitted <= self._watch.present
        is_overdue = began - self._listed_at > _LIST_EVERY_READS * self._poll and bool(snapshot.running)
        if not unchanged or is_overdue or self._reads_since_listing >= _LIST_EVERY_READS:
            await self._list_tasks(api, snapshot)
            self._counts = counts
            self._listed_at = began

    async def _list_tasks(self, api: Api, snapshot: JobSnapshot) -> None:
        batch_job = self.batch_job
        watch = self._watch
        blocks = ids.blocks_of(snapshot.submitted)
        state = batch_job.state
        missing = BitMap(snapshot.submitted)
        ended = 0
        watch.keep_only(blocks)
        for start in range(0, len(blocks), _BLOCKS_A_CALL):
            batch = blocks[start : start + _BLOCKS_A_CALL]
            listed = await api.client.list_tasks(batch_job.id, batch)
            changes = watch.compare(snapshot, batch, listed)
            if not batch_job.has_ended and any(task.was_killed for task in changes.tasks if task.failure is not None):
                await batch_job.read(api)
            if provider_state.was_sent_with_storage(snapshot, self.generation):
                self._warn_of_uploads(api, snapshot, changes.tasks)
                changes = changes._replace(tasks=[task.apart_from_uploads() for task in changes.tasks])
            await self._managed.capacities.learn(api, changes.tasks)
            locate = partial(self._place, snapshot)
            result = watch.apply(snapshot, changes, batch_job.has_ended, locate, self._clock.now())
            self._host.report(self.job, *result.task_events)
            missing -= BitMap([task.task for task in changes.tasks])
            ended += len(result.ended)
            for task in result.ended:
                if task.failure is None or has_run_to_its_end(snapshot.task, task.exit_code):
                    self._judge.record_success(self.job, task)
        self._give_back(missing - watch.present)
        self.just_ended = ended
        self._reads_since_listing = 0
        self._listed_while = state
        for task in self._unsettled():
            if snapshot.over or not _may_be_the_nodes_fault(task, snapshot):
                self.settle(api, snapshot, task.task, FailureAction.COUNT)

    def _warn_of_uploads(self, api: Api, snapshot: JobSnapshot, tasks: list[TaskState]) -> None:
        task = next((task for task in tasks if task.failed_to_upload), None)
        if task and not self._has_warned_of_uploads:
            self._has_warned_of_uploads = True
            cause = self._quote(api, snapshot, task.failure or {})
            message = (
                f"the logs of task {task.task} could not be uploaded, "
                f"and will be lost when its node is removed: {cause}"
            )
            self._host.event(Cause(Reason.STORAGE_UNUSABLE, message), self.job)

    def _place(self, snapshot: JobSnapshot, task: TaskState) -> Place:
        managed = self._managed
        return Place(task.node, managed.capacities.of(task), snapshot.request(task.task, managed.node), task.started)

    def _unsettled(self) -> list[TaskState]:
        return [task for index, task in self._watch.failed.items() if index not in self._excused]

    def failed_tries(self, snapshot: JobSnapshot) -> list[NodeTry]:
        """Return the failed tries that `NodeJudge` has yet to decide on.

        Empty while a slow call is in flight, since that call works from an older snapshot.
        """
        if self._is_being_read or snapshot.stale:
            return []
        tries = []
        for task in self._unsettled():
            has_retries_left = task.is_node_fault or snapshot.has_retries_left(task.task, task.attempt)
            tries.append(self._on_node(task, task.seconds or 0.0, has_retries_left))
        return tries

    def running_tries(self) -> list[NodeTry]:
        confirmed_at = self._confirmed_at
        running = self._watch.running.values()
        return [self._on_node(task, confirmed_at - task.started) for task in running if task.node and task.started]

    def _on_node(self, task: TaskState, seconds: float, has_retries_left: bool = False) -> NodeTry:
        started = task.started or task.ended or 0.0
        return NodeTry(TaskKey(self.job, task.task), task.node or "", started, seconds, has_retries_left)

    def settle(self, api: Api, snapshot: JobSnapshot, index: int, action: FailureAction) -> None:
        """Report a failed try, excuse it as its node's fault, or leave it for a later pass."""
        task = self._watch.failed[index]
        # Most failures are plain exits, whose text is never shown.
        is_plain = (task.failure or {}).get("code") == "FailureExitCode" and not task.is_node_fault
        cause = "" if is_plain else self._quote(api, snapshot, task.failure or {})
        if has_run_to_its_end(snapshot.task, task.exit_code):
            self._drop(BitMap([index]), result_of_failure(task, None, "", self._place(snapshot, task), self._trace))
        elif task.is_node_fault and not task.ran_past(snapshot.task.timeout):
            self._excused[index] = cause
        elif action is FailureAction.GIVE_BACK:
            self._excused[index] = f"node {task.node} was failing every task"
        elif action is FailureAction.COUNT:
            result = result_of_failure(task, snapshot.task.timeout, cause, self._place(snapshot, task), self._trace)
            self._drop(BitMap([index]), result)

    def _drop(self, indexes: AbstractBitMap, task_event: TaskEvent) -> None:
        self._watch.forget(indexes)
        if self._excused:
            for index in indexes:
                self._excused.pop(index, None)
        self._host.report(self.job, task_event)

    def _give_back(self, indexes: AbstractBitMap) -> None:
        if indexes:
            self._drop(indexes, Returned(indexes))

    async def create(
        self, api: Api, snapshot: JobSnapshot, pool_id: str, desired: DesiredJob, has_storage: bool
    ) -> None:
        self.creation_failed = True
        try:
            body = task_body.job_body(
                snapshot, self.batch_job.id, pool_id, desired.priority, desired.marks, has_storage
            )
            await self.batch_job.create(api, body)
        except Problem as problem:
            reason, message = problem.cause
            if "commonEnvironmentSettings" in message and not has_storage:
                message += (
                    "; that setting carries the job's files and env, so shrink them, or give the pool a spec.storage"
                )
            self._fail(snapshot, Problem(reason, message))
        self.creation_failed = self.batch_job.state != "active"

    def _fail(self, snapshot: JobSnapshot, problem: Problem) -> None:
        """Fail the job if Azure will never accept the request. Raise any other error, to be retried."""
        cause = Cause(problem.cause.reason, _hide(snapshot, problem.cause.message))
        if cause.reason is not Reason.CLOUD_REJECTED:
            raise Problem(*cause) from None
        self._host.report(self.job, Refused(cause))

    async def submit(self, api: Api, snapshot: JobSnapshot, tasks: AbstractBitMap, builder: TaskBuilder) -> None:
        """A task that doesn't reach Azure is missing from the next listing, and is then given back."""
        try:
            stored = await builder.store_script(snapshot.task)
        except Problem:
            self._give_back(tasks)
            raise
        for batch in builder.batches(snapshot, tasks, stored):
            sent = BitMap(batch)
            self._watch.record_added(sent, BitMap())
            try:
                errors = await api.client.add_tasks(self.batch_job.id, list(batch.values()))
            except AzureApiError as refusal:
                self._fail(snapshot, refusal)
                return
            added = BitMap([index for index, body in batch.items() if body["id"] not in errors])
            self._watch.record_added(sent, added)
            for task_id, error in errors.items():
                if error["status"] == "clienterror" and error.get("code") != "TaskExists":
                    message = f"Azure refused task {task_id}: {self._quote(api, snapshot, error)}"
                    self._host.report(self.job, Refused(Cause(Reason.CLOUD_REJECTED, message)))
                    return
        if not snapshot.submitted - tasks:
            self._read_at = self._clock.steady()

    def _quote(self, api: Api, snapshot: JobSnapshot, error: Json) -> str:
        """Describe Azure's error, with the pool's and the job's secrets masked."""
        return _hide(snapshot, api.login.redact(describe(error)))

    def needs_adjusting(self, api: Api, snapshot: JobSnapshot, desired: DesiredJob) -> bool:
        if self.batch_job.state == "disabled" and desired.max_running > 0:
            return True
        if self.holds_too_many(snapshot, desired.max_running) or self._wastes_quota(api, snapshot):
            return True
        if snapshot.submitted.intersect(snapshot.to_cancel):
            return True
        return bool(self._excused) or self.batch_job.lacks(desired.priority, desired.marks)

    async def adjust(self, api: Api, snapshot: JobSnapshot, desired: DesiredJob) -> None:
        batch_job = self.batch_job
        if self.holds_too_many(snapshot, desired.max_running):
            await self._shrink_queue(api, snapshot, desired.max_running)
        elif batch_job.state == "disabled" and desired.max_running:
            await batch_job.enable(api)
        elif self._wastes_quota(api, snapshot):
            await batch_job.terminate(api)
        if batch_job.lacks(desired.priority, desired.marks):
            await batch_job.update(api, desired.priority, desired.marks)
        await self._hand_back_excused(api, snapshot)
        await self._delete_cancelled(api, snapshot)

    async def wind_down(self, api: Api, snapshot: JobSnapshot) -> bool:
        """Let a superseded Batch job finish its running tries, and give back its other tasks. True once it ends."""
        batch_job = self.batch_job
        if not snapshot.submitted:
            if batch_job.state != UNKNOWN and not batch_job.has_ended:
                await batch_job.terminate(api)
            return batch_job.state in ("completed", ABSENT)
        if batch_job.state == "completed":
            if await self.stop(api, snapshot):
                self._give_back(BitMap(snapshot.submitted) - BitMap(self._watch.failed))
        elif batch_job.state == "active" or self._watch.queued:
            await self._shrink_queue(api, snapshot, 0)
        await self._hand_back_excused(api, snapshot)
        await self._delete_cancelled(api, snapshot)
        return False

    async def _delete_cancelled(self, api: Api, snapshot: JobSnapshot) -> None:
        """Azure kills a running task that is deleted. A try that has failed already is reported as such instead."""
        cancelled = (snapshot.submitted & snapshot.to_cancel & self._watch.present) - BitMap(self._watch.failed)
        if cancelled:
            await self._delete(api, snapshot, list(cancelled))

    async def _hand_back_excused(self, api: Api, snapshot: JobSnapshot) -> None:
        if self._excused:
            tasks = [self._watch.failed[index] for index in [*self._excused][:_DELETIONS_A_PASS]]
            await run_concurrently(self._excuse(api, snapshot, task) for task in tasks)
            self._host.wake()

    @property
    def has_running_tasks(self) -> bool:
        return bool(self._watch.running)

    def holds_too_many(self, snapshot: JobSnapshot, max_running: float) -> bool:
        return len(snapshot.submitted) > max_running and bool(self._watch.queued) and not self.batch_job.has_ended

    def _wastes_quota(self, api: Api, snapshot: JobSnapshot) -> bool:
        idle = snapshot.spec.suspend and not snapshot.submitted and self.batch_job.state in ("active", "disabled")
        return idle and api.job_quota.is_full(self._clock.now())

    async def _shrink_queue(self, api: Api, snapshot: JobSnapshot, max_running: float) -> None:
        """Delete queued tasks beyond `max_running`. The Batch job is disabled first, so that none starts meanwhile."""
        if self.batch_job.state == "active":
            await self.batch_job.disable(api)
            self._host.wake()
        elif {self.batch_job.state, self._listed_while} <= {"disabling", "disabled"}:
            await self._delete_queued(api, snapshot, int(len(snapshot.submitted) - max_running))

    async def _delete_queued(self, api: Api, snapshot: JobSnapshot, count: int) -> None:
        """Delete the highest indexes first."""
        last_first = list(self._watch.queued)[::-1]
        await self._delete(api, snapshot, last_first[:count])

    async def _delete(self, api: Api, snapshot: JobSnapshot, indexes: list[int]) -> None:
        """Delete tasks, and give them back. Each deletion takes a call, so a pass does only so many."""

        async def delete(index: int) -> None:
            await api.client.delete_task(self.batch_job.id, ids.task_id(index, snapshot.attempt(index)))
            self._give_back(BitMap([index]))

        await run_concurrently(map(delete, indexes[:_DELETIONS_A_PASS]))
        self._host.wake()

    async def _excuse(self, api: Api, snapshot: JobSnapshot, task: TaskState) -> None:
        await api.client.delete_task(self.batch_job.id, ids.task_id(task.task, task.attempt))
        lost = Interrupted(
            task.task, handed_back=True, cause=self._excused[task.task], place=self._place(snapshot, task)
        )
        self._drop(BitMap([task.task]), lost._replace(ran_for=task.seconds or 0.0, is_timed=task.seconds is not None))

    async def stop(self, api: Api, snapshot: JobSnapshot) -> bool:
        """Take one step towards ending the Batch job. True once it has ended.

        An account may have only so many active Batch jobs, so those of finished ArrayJobs are terminated too.
        """
        batch_job = self.batch_job
        if batch_job.state == UNKNOWN:
            await batch_job.read(api)
        if batch_job.is_taken:
            return True
        if batch_job.state == ABSENT or (batch_job.state == "completed" and not snapshot.submitted):
            return True
        if batch_job.state == "completed":
            if self._listed_while != "completed":
                await self._list_tasks(api, snapshot)
            # Queued tasks of a completed job stay queued, and Azure may go on counting them as demand.
            await self._delete_queued(api, snapshot, len(self._watch.queued))
            return not self._watch.queued
        if not batch_job.has_ended:
            await batch_job.terminate(api)
        self._host.wake()
        return False


def _may_be_the_nodes_fault(task: TaskState, snapshot: JobSnapshot) -> bool:
    if has_run_to_its_end(snapshot.task, task.exit_code):
        return False
    is_final = task.exit_code in snapshot.spec.no_retry_exit_codes
    return task.node is not None and not is_final and not task.ran_past(snapshot.task.timeout)


def _hide(snapshot: JobSnapshot, text: str) -> str:
    return redact(text, launcher.hidden_values(snapshot.task))


async def erase(api: Api, prefix: str) -> bool:
    """Delete the Batch jobs of every rerun. True once they are gone."""
    found = await api.client.find_jobs(prefix)
    for batch_job in found:
        if batch_job.state != "deleting":
            await api.client.delete_job(batch_job.id)
    return not found
