"""Gathers tasks into ArrayJobs, submits those, and cancels them when the workflow stops."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor

from poolkeeper.client import Problem, connect
from snakemake_executor_plugin_poolkeeper import arrays, internals
from snakemake_executor_plugin_poolkeeper.cancelling import cancel_and_wait
from snakemake_executor_plugin_poolkeeper.following import Follower
from snakemake_executor_plugin_poolkeeper.internals import logger
from snakemake_executor_plugin_poolkeeper.loop_thread import LoopThread
from snakemake_executor_plugin_poolkeeper.runs import Run
from snakemake_executor_plugin_poolkeeper.settings import ExecutorSettings
from snakemake_executor_plugin_poolkeeper.site import Site
from snakemake_executor_plugin_poolkeeper.tasks import Kind, Task, await_function

# How many seconds a task waits for others that can share its ArrayJob.
_LOCAL_GATHER = 0.2
_CLOUD_GATHER = 5.0
_CANCEL_TIMEOUT = 30.0
_OUTPUT_READERS = 8


class _Reporter:
    """Tells Snakemake when the tasks of one ArrayJob start, succeed and fail."""

    def __init__(self, executor: RealExecutor, name: str, tasks: Sequence[Task], call: Callable[..., None]) -> None:
        self._executor = executor
        self._call = call
        self._jobs = [SubmittedJobInfo(task.job, f"{name}/{index}") for index, task in enumerate(tasks)]

    def mark_started(self) -> None:
        for job in self._jobs:
            self._executor.report_job_submission(job)

    def succeeded(self, index: int) -> None:
        self._call(self._executor.report_job_success, self._jobs[index])

    def failed(self, index: int, why: str) -> None:
        self._call(self._executor.report_job_error, self._jobs[index], why)


class Dispatcher:
    """Runs a workflow's ArrayJobs on an event loop of its own. Call its public methods from Snakemake's thread."""

    def __init__(self, workflow: Any, executor: RealExecutor, site: Site, mask: Callable[[str], str]) -> None:
        self._workflow = workflow
        self._executor = executor
        self._site = site
        self._mask = mask
        self._settings: ExecutorSettings = workflow.executor_settings
        self._is_shared: bool = workflow.storage_settings.assume_common_workdir
        self._numbers = itertools.count(1)
        self._gathering: dict[Kind, list[Task]] = {}
        self._work: set[asyncio.Task[None]] = set()
        # The request that makes each ArrayJob, until the job has ended.
        self._live: dict[str, asyncio.Task[Any]] = {}
        self._readers = asyncio.Semaphore(_OUTPUT_READERS)
        # Snakemake's callbacks wait for its scheduler, so they can't run on the loop.
        self._callbacks = ThreadPoolExecutor(1)
        self._resources = contextlib.AsyncExitStack()
        self._thread = LoopThread()
        self._loop = self._thread.loop
        try:
            self._thread.wait_for(self._connect())
            self._run = Run(self._settings, self._client.namespace)
        except BaseException:
            self._disconnect()
            raise

    def add(self, tasks: Sequence[Task]) -> None:
        self._loop.call_soon_threadsafe(self._gather, tasks)

    def close(self) -> None:
        """Cancels every ArrayJob that has not ended, and disconnects."""
        if self._loop.is_closed():
            return
        self._thread.wait_for(self._cancel_all())
        self._callbacks.shutdown(cancel_futures=True)
        self._disconnect()
        self._run.close(all_ended=not self._live)

    async def _connect(self) -> None:
        settings = self._settings
        try:
            connection = connect(settings.namespace, settings.context, settings.kubeconfig)
            self._client = await self._resources.enter_async_context(connection)
        except Problem as problem:
            raise WorkflowError(f"can't reach pool {settings.pool}: {problem}") from None

    def _disconnect(self) -> None:
        self._thread.wait_for(self._resources.aclose())
        self._thread.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        task.add_done_callback(self._stop_workflow_on_fault)

    def _call_back(self, callback: Callable[..., None], *arguments: Any) -> None:
        self._callbacks.submit(callback, *arguments).add_done_callback(self._stop_workflow_on_fault)

    def _stop_workflow_on_fault(self, done: asyncio.Task[None] | Future[None]) -> None:
        """Passes an unexpected exception to Snakemake, which would otherwise wait for ever."""
        if not done.cancelled() and (fault := done.exception()):
            self._callbacks.submit(internals.stop_workflow, self._workflow, fault)

    def _gather(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if task.kind not in self._gathering:
                self._start(self._send_gathered(task.kind))
            self._gathering.setdefault(task.kind, []).append(task)

    async def _send_gathered(self, kind: Kind) -> None:
        # Jobs whose inputs were finished together still reach us in several rounds of Snakemake's scheduler.
        default_wait = _LOCAL_GATHER if self._site.is_local else _CLOUD_GATHER
        await asyncio.sleep(default_wait if self._settings.gather is None else self._settings.gather)
        for part in arrays.split(self._gathering.pop(kind), self._is_shared):
            self._start(self._run_array(arrays.array_name(kind.rule, self._run.id, next(self._numbers)), kind, part))

    async def _run_array(self, name: str, kind: Kind, tasks: Sequence[Task]) -> None:
        reporter = _Reporter(self._executor, name, tasks, self._call_back)
        array = await asyncio.to_thread(self._pack, name, tasks)
        # This comes before any task can write, so that Snakemake treats the outputs as incomplete even after a crash.
        await asyncio.to_thread(reporter.mark_started)
        spec = kind.needs.spec | {
            "pool": self._site.pool,
            "items": array.items,
            "command": ["/bin/sh", "-c", array.command],
            "ttlSecondsAfterFinished": self._settings.ttl,
        }
        files = array.files or None
        request = self._client.submit(name, spec, files=files, secret_env=kind.secret_env, labels=self._run.labels)
        self._live[name] = asyncio.create_task(request)
        try:
            # A request that was broken off could still make a job, which nobody would cancel.
            await asyncio.shield(self._live[name])
        except Problem as problem:
            why = f"ArrayJob {name} could not be submitted: {problem}"
            try:
                # The request may have made the job all the same, and Snakemake may run these tasks again.
                await cancel_and_wait(self._client, name)
            except WorkflowError as cancel_error:
                raise WorkflowError(f"{why}\n{cancel_error}") from None
            del self._live[name]
            for index in range(len(tasks)):
                reporter.failed(index, why)
        else:
            logger.info(f"ArrayJob {name}: submitted {len(tasks)} of {kind.rule} to pool {self._site.pool}")
            follower = Follower(self._client, name, len(tasks), reporter, self._readers, self._mask)
            await follower.follow(on_end=lambda: self._live.pop(name))
        await asyncio.to_thread(self._run.remove, name)

    def _pack(self, name: str, tasks: Sequence[Task]) -> arrays.Array:
        if self._is_shared:
            folder = self._site.shell_word(self._run.folder_of(name))
            array = arrays.with_shared_scripts(tasks, folder, await_function(self._workflow))
        else:
            array = arrays.with_own_scripts(tasks)
        self._run.add(name, (file for task in tasks for file in internals.files_of(task.job)), array.shared_files)
        return array

    async def _cancel_all(self) -> None:
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        await asyncio.gather(*map(self._cancel, list(self._live)))

    async def _cancel(self, name: str) -> None:
        """Cancels an ArrayJob and waits for its tasks to end, since the next run may write the same files."""
        with contextlib.suppress(Problem):
            await self._live[name]
        try:
            if await cancel_and_wait(self._client, name, _CANCEL_TIMEOUT):
                logger.info(f"ArrayJob {name}: cancelled")
        except WorkflowError as error:
            logger.error(f"{error}\nThe next run in this folder will wait for it")
        else:
            del self._live[name]
