"""Accepts tasks, gathers them into ArrayJobs, and keeps a follower going for each job."""

import asyncio
import contextlib
import functools
import logging
import secrets
import uuid
from collections import defaultdict

from poolkeeper.api.conditions import Problem
from poolkeeper.storage import Store
from poolkeeper.tes import results, script
from poolkeeper.tes.database import OpenJob
from poolkeeper.tes.gathering import MOST_TASKS, Backlog, Gathered, GatherTimes
from poolkeeper.tes.job_follower import ArrayFollower, FollowerContext
from poolkeeper.tes.job_template import JobTemplate, ServedPools, name_stem, template_of
from poolkeeper.tes.request import TaskRefused, TesTask

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# With many jobs, each is read less often, so that the API server gets no more than this.
_READS_A_SECOND = 20
_RETRY_SECONDS = 2.0
_MOST_RUN_TIMES = 1000


@functools.lru_cache
def _warn_of_parameters(keys: str) -> None:
    """The cache keeps the warning to one, since an engine sends the same parameters with every task."""
    log.warning("these backend parameters are unknown, and have no effect: %r", keys)


class TaskDispatcher:
    """Holds in memory only the ids of tasks that wait to be gathered, and the jobs that are under way."""

    def __init__(self, context: FollowerContext, store: Store, served: ServedPools, times: GatherTimes) -> None:
        self._context = context
        self._database = context.database
        self._clock = context.clock
        self._store = store
        self._served = served
        self._times = times
        self._gathered: dict[JobTemplate, Gathered] = {}
        self._followers: set[ArrayFollower] = set()
        # How long the tasks of each template have taken lately.
        self._run_times: dict[JobTemplate, float] = {}

    async def accept(self, task: TesTask) -> str:
        """Returns the task's id, once the task is stored."""
        task_id = uuid.uuid4().hex
        if task.resources and task.resources.unknown_parameters:
            _warn_of_parameters(", ".join(sorted(task.resources.unknown_parameters))[:1000])
        try:
            template = await asyncio.to_thread(self._check, task)
        except TaskRefused as refusal:
            log.warning("task %s is refused: %s", task_id, refusal)
            await self._database.add(task_id, task, None, results.system_error(str(refusal)), self._clock.now())
        else:
            await self._database.add(task_id, task, template.to_json(), None, self._clock.now())
            self._gather(template, task_id)
        return task_id

    def _check(self, task: TesTask) -> JobTemplate:
        script.task_script(task, self._served.storage)
        return template_of(task, self._served)

    def _gather(self, template: JobTemplate, task_id: str) -> None:
        now = self._clock.steady()
        self._gathered.setdefault(template, Gathered(now, now)).add(task_id, now)

    async def load(self) -> None:
        """Takes up what an earlier server left."""
        for task_id, template in await self._database.ungathered():
            self._gather(JobTemplate.from_json(template), task_id)
        for job in await self._database.open_jobs():
            self._new_follower(job)

    async def run(self) -> None:
        """Goes on until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for follower in self._followers:
                group.create_task(self._follow(follower))
            while True:
                await asyncio.sleep(min(_POLL_SECONDS, max(0.05, self._times.pause / 2)))
                try:
                    for template in self._due():
                        if job := await self._open_job(template):
                            group.create_task(self._follow(self._new_follower(job)))
                except Problem as problem:
                    log.warning("tasks wait, since their job can't be stored: %s", problem)
                    await asyncio.sleep(_RETRY_SECONDS)

    def _due(self) -> list[JobTemplate]:
        backlogs: defaultdict[JobTemplate, Backlog] = defaultdict(Backlog)
        for follower in self._followers:
            # A job that has not been looked at yet has queued tasks.
            own = follower.backlog or Backlog(1, 1)
            others = backlogs[follower.template]
            backlogs[follower.template] = Backlog(others.queued + own.queued, others.unfinished + own.unfinished)
        now = self._clock.steady()
        waiting = self._gathered.items()
        return [template for template, gathered in waiting if gathered.is_due(backlogs[template], self._times, now)]

    async def _open_job(self, template: JobTemplate) -> OpenJob | None:
        """Returns None if all of the tasks were cancelled while they waited."""
        gathered = self._gathered[template]
        task_ids = gathered.ids[:MOST_TASKS]
        job = OpenJob(await self._job_name(task_ids[0]), template.to_json(), is_created=False)
        count = await self._database.open_job(job.name, job.template, task_ids)
        # More tasks may have come meanwhile.
        del gathered.ids[: len(task_ids)]
        gathered.first_at = self._clock.steady()
        if not gathered.ids:
            del self._gathered[template]
        return job if count else None

    async def _job_name(self, first_task_id: str) -> str:
        """Names a job after its first task, without Nextflow's workflow in front or its sample behind."""
        first = await self._database.get(first_task_id, whole=True)
        assert first
        step = first.request.get("name", "").partition(" (")[0].rpartition(":")[2]
        return f"{name_stem(step) or 'tes'}-{secrets.token_hex(5)}"

    def _new_follower(self, job: OpenJob) -> ArrayFollower:
        follower = ArrayFollower(job, self._context, self._run_times.get(JobTemplate.from_json(job.template)))
        self._followers.add(follower)
        return follower

    async def _follow(self, follower: ArrayFollower) -> None:
        is_done = False
        while not is_done:
            pause = max(_POLL_SECONDS, len(self._followers) / _READS_A_SECOND)
            try:
                is_done = await follower.step(self._store)
            except Problem as problem:
                pause = max(pause, _RETRY_SECONDS)
                with contextlib.suppress(Problem):
                    await follower.show_wait(str(problem))
            except Exception:
                # One job's fault must not stop the server, since no poll may fail.
                log.exception("ArrayJob %s can't be followed", follower.name)
                pause = max(pause, _RETRY_SECONDS)
            self._record_run_time(follower)
            if not is_done:
                await asyncio.sleep(pause)
        self._followers.remove(follower)

    def _record_run_time(self, follower: ArrayFollower) -> None:
        """A job that knows its tasks' run time can give a Google VM several in a row from its first wave on."""
        usage = follower.job.status.usage if follower.job else None
        if usage and usage.median_seconds:
            self._run_times.pop(follower.template, None)
            self._run_times[follower.template] = usage.median_seconds
            if len(self._run_times) > _MOST_RUN_TIMES:
                del self._run_times[next(iter(self._run_times))]
