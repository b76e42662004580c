"""Takes one ArrayJob from the database to the cluster, and brings each task's end back.

Every step can be repeated, so after a kill the server goes on from what the database says.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.client import Client, JobView
from poolkeeper.clock import Clock
from poolkeeper.storage import Store
from poolkeeper.tes import budgets, engines, results, script
from poolkeeper.tes.database import OpenJob, TaskDatabase
from poolkeeper.tes.gathering import Backlog
from poolkeeper.tes.job_folder import JobFolderOnStorage, for_each, read_if_there
from poolkeeper.tes.job_template import JobTemplate
from poolkeeper.tes.locations import StorageNames
from poolkeeper.tes.request import TaskRefused, TesState
from poolkeeper.tes.results import TaskResult

log = logging.getLogger(__name__)

_UNFINISHED = (TesState.QUEUED, TesState.RUNNING)
# The API server has refused the job itself, and would do so again.
_REFUSALS = (400, 403, 413, 422)
_RESULTS_A_WRITE = 200


@dataclass(frozen=True)
class FollowerContext:
    """What the followers of one server share."""

    client: Client
    database: TaskDatabase
    storage: StorageNames
    clock: Clock


class ArrayFollower:
    """Creates and follows one ArrayJob. Call `step` until it returns True."""

    def __init__(self, job: OpenJob, context: FollowerContext, expected_seconds: float | None = None) -> None:
        self.name = job.name
        self.template = JobTemplate.from_json(job.template)
        # None until the job's tasks have been read.
        self.backlog: Backlog | None = None
        # The job as it was last read.
        self.job: JobView | None = None
        self._is_created = job.is_created
        self._has_scripts = False
        self._expected_seconds = expected_seconds
        self._client = context.client
        self._database = context.database
        self._storage = context.storage
        self._clock = context.clock
        self._marked_cancelled: set[int] = set()
        self._why_waiting: str | None = ""

    async def step(self, store: Store) -> bool:
        """Returns True once every task has ended, and the job's files are gone. Raises `Problem` to be called again."""
        folder = JobFolderOnStorage(store, self.name)
        self.job = job = await self._find()
        if job is None and not self._is_created and _unfinished(states := await self._read_states()):
            try:
                self.job = job = await self._create(store, folder, states)
            except TaskRefused as refusal:
                log.warning("ArrayJob %s is refused: %s", self.name, refusal)
                await self._finish(dict.fromkeys(_unfinished(states), results.system_error(str(refusal))))
        if job is None:
            await self._collect(folder, None, _unfinished(await self._read_states()))
        else:
            await self._follow(folder, job)
            if not job.has_ended:
                return False
        await folder.remove()
        await self._database.close_job(self.name)
        return True

    async def show_wait(self, reason: str | None) -> None:
        if reason != self._why_waiting:
            await self._database.set_why_waiting(self.name, reason)
            self._why_waiting = reason
            if reason:
                log.info("ArrayJob %s waits: %s", self.name, reason)

    async def _read_states(self) -> list[str]:
        states = await self._database.states_in(self.name)
        queued = states.count(TesState.QUEUED)
        self.backlog = Backlog(queued, queued + states.count(TesState.RUNNING))
        return states

    async def _find(self) -> JobView | None:
        try:
            return await self._client.job(self.name)
        except Problem as problem:
            if problem.cause.reason is Reason.INPUT_NOT_FOUND:
                return None
            raise

    async def _create(self, store: Store, folder: JobFolderOnStorage, states: Sequence[str]) -> JobView:
        template = self.template
        if template.budget is not None:
            await budgets.ensure_quota(self._client, template.run, template.budget)
        if not self._has_scripts:
            await folder.create()
            await for_each(lambda index: self._write_script(store, folder, index), _unfinished(states))
            self._has_scripts = True
        spec = template.job_spec(len(states), folder.path, self._expected_seconds)
        if ended := [index for index, state in enumerate(await self._read_states()) if state not in _UNFINISHED]:
            spec["cancelIndexes"] = ",".join(map(str, ended))
        try:
            job = await self._client.submit(self.name, spec, labels={names.RUN_LABEL: template.run})
        except Problem as problem:
            is_refused = isinstance(problem, ApiError) and problem.status in _REFUSALS
            is_invalid = problem.cause.reason in (Reason.INVALID_SPEC, Reason.SIZE_IN_BYTES)
            # An earlier request that got no answer may have created the job just now.
            if (is_refused or is_invalid) and await self._find() is None:
                raise TaskRefused(f"its ArrayJob can't be created: {problem}") from None
            raise
        log.info("ArrayJob %s: submitted %d of run %s", self.name, len(states), template.run)
        return job

    async def _write_script(self, store: Store, folder: JobFolderOnStorage, index: int) -> None:
        task = await self._database.request_in(self.name, index)
        try:
            wrapper_text = b""
            if (wrapper := engines.nextflow_wrapper(task)) and wrapper.url:
                path = self._storage.path_of(wrapper.url)
                if await store.entry(path):
                    wrapper_text = await read_if_there(store, path) or b""
            text = await asyncio.to_thread(
                script.task_script, task, self._storage, wrapper_text.decode(errors="replace")
            )
        except TaskRefused as refusal:
            await self._finish({index: results.system_error(str(refusal))})
        else:
            await folder.write_script(index, text)

    async def _follow(self, folder: JobFolderOnStorage, job: JobView) -> None:
        if not self._is_created:
            await self._database.mark_created(self.name)
            self._is_created = True
        states = await self._read_states()
        unfinished = _unfinished(states)
        if job.has_ended:
            await self._collect(folder, job, unfinished)
            return
        ended = job.succeeded | job.failed
        cancelled = {index for index, state in enumerate(states) if state == TesState.CANCELED}
        await self._cancel(folder, job, (cancelled | set(job.to_cancel)) - set(ended))
        await self._collect(folder, job, [index for index in unfinished if index in ended])
        queued = [index for index in unfinished if states[index] == TesState.QUEUED and index not in ended]
        if queued and job.status.running:
            started = await folder.started()
            if newly_started := [index for index in queued if index in started]:
                await self._database.mark_running(self.name, newly_started)
        await self._read_states()
        await self.show_wait(_why_waiting(job))

    async def _cancel(self, folder: JobFolderOnStorage, job: JobView, indexes: set[int]) -> None:
        if not_in_spec := indexes - set(job.to_cancel):
            await self._client.cancel(self.name, sorted(not_in_spec))
        await for_each(folder.mark_cancelled, indexes - self._marked_cancelled)
        self._marked_cancelled |= indexes

    async def _collect(self, folder: JobFolderOnStorage, job: JobView | None, indexes: Sequence[int]) -> None:
        """Stores the ends of these tasks. A result that the storage's API shows proves that the outputs are there."""
        for start in range(0, len(indexes), _RESULTS_A_WRITE):
            found = await for_each(folder.result, indexes[start : start + _RESULTS_A_WRITE])
            ends = {index: result for index, result in found.items() if result}
            missing = found.keys() - ends.keys()
            if missing and job:
                last_tries = {task_try.task: task_try for task_try in (await self._client.tries(self.name)).tries}
                ends |= {index: results.without_result(job, index, last_tries.get(index)) for index in missing}
            elif missing:
                ends |= dict.fromkeys(missing, results.system_error(f"ArrayJob {self.name} was deleted"))
            await self._finish(ends)

    async def _finish(self, ends: dict[int, TaskResult]) -> None:
        await self._database.finish(self.name, ends, self._clock.now())


def _unfinished(states: Sequence[str]) -> list[int]:
    return [index for index, state in enumerate(states) if state in _UNFINISHED]


def _why_waiting(job: JobView) -> str | None:
    if not job.status.conditions:
        return "the operator has not seen the job yet"
    for condition in job.status.conditions:
        if condition.type == "Admitted" and condition.status == "False":
            return f"{condition.reason}: {condition.message}"
    return None
