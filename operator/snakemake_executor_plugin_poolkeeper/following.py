"""Follows one ArrayJob, and tells how each of its tasks ended."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Protocol

from poolkeeper.client import Client, JobView, Problem
from snakemake_executor_plugin_poolkeeper.cancelling import cancel_and_wait
from snakemake_executor_plugin_poolkeeper.internals import logger

_OUTPUT_LINES = 40
_OUTPUT_BYTES = 16_384
# Seconds allowed for reading a failed task's output, including the wait behind other failed tasks.
_OUTPUT_TIMEOUT = 30.0


class Reporter(Protocol):
    """Receives the result of each task, by the task's index."""

    def succeeded(self, index: int) -> None: ...

    def failed(self, index: int, why: str) -> None: ...


class Follower:
    """Watches one ArrayJob, logs why it waits, and reports each task's result once."""

    def __init__(
        self,
        client: Client,
        name: str,
        count: int,
        reporter: Reporter,
        readers: asyncio.Semaphore,
        mask: Callable[[str], str],
    ) -> None:
        """`mask` hides secrets in a task's output, which goes in Snakemake's log file."""
        self._client = client
        self._name = name
        self._reporter = reporter
        self._readers = readers
        self._mask = mask
        self._unreported = set(range(count))
        self._logged_reasons: set[str] = set()
        self._preemptions = 0

    async def follow(self, on_end: Callable[[], object]) -> None:
        """Returns when every task's result has been reported. First calls `on_end`, once no task can still run."""
        async with asyncio.TaskGroup() as failure_reports:
            try:
                async for job in self._client.watch(self._name):
                    for message in self._progress_messages(job):
                        logger.info(f"ArrayJob {self._name}: {message}")
                    for index in await self._collect_ended(job):
                        failure_reports.create_task(self._report_failure(job, index))
                    if not self._unreported:
                        break
                failed = job.condition("Failed")
                if failed:
                    why = f"ended without running this job: {failed.reason}: {failed.message}"
                else:
                    command = f"poolkeeper status -n {self._client.namespace} {self._name}"
                    why = f"ended with no result for this job. See: {command}"
            except Problem as problem:
                why = f"could not be followed: {problem}"
                # Snakemake may run these jobs again, and must not find them still running.
                await cancel_and_wait(self._client, self._name)
            on_end()
            for index in sorted(self._unreported):
                self._reporter.failed(index, f"ArrayJob {self._name} {why}")

    async def _collect_ended(self, job: JobView) -> list[int]:
        """Reports the tasks that have newly succeeded, and returns the indexes of those that have newly failed."""
        succeeded = set(job.succeeded)
        failed = set(job.failed)
        if job.status.indexes_truncated:
            # A task has no retries, so any try that failed was its last.
            tries = (await self._client.tries(self._name)).tries
            succeeded |= {record.task for record in tries if record.outcome == "Succeeded"}
            failed |= {record.task for record in tries if record.failed}
        for index in sorted(succeeded & self._unreported):
            self._reporter.succeeded(index)
        failures = sorted((failed - succeeded) & self._unreported)
        self._unreported -= succeeded | failed
        return failures

    def _progress_messages(self, job: JobView) -> Iterator[str]:
        """Yields why the job waits, its notices and its new preemptions. Each reason is given only once."""
        status = job.status
        not_admitted = [
            condition for condition in status.conditions if condition.type == "Admitted" and condition.status == "False"
        ]
        causes = () if job.has_ended else (*not_admitted, *(status.notices or ()))
        for cause in causes:
            if cause.reason not in self._logged_reasons:
                self._logged_reasons.add(cause.reason)
                yield f"{cause.reason}: {cause.message}"
        if status.preemptions > self._preemptions:
            self._preemptions = status.preemptions
            yield f"{status.preemptions} preempted so far; those tasks run again, and spend no retry"

    async def _report_failure(self, job: JobView, index: int) -> None:
        """Reports a failed task, with its cause and the tail of its log."""
        failure = next((recent for recent in job.status.recent_failures or () if recent.index == index), None)
        cause = f"{failure.reason}: {failure.message}" if failure else "failed"
        output = b""
        read_error = ""
        try:
            async with asyncio.timeout(_OUTPUT_TIMEOUT), self._readers:
                # `follow` waits for the lines that a cloud's log has yet to show.
                async for chunk in self._client.output(self._name, index, follow=True):
                    output = (output + chunk.content)[-_OUTPUT_BYTES:]
        except (Problem, TimeoutError) as error:
            read_error = f"Its output could not be read: {str(error) or 'that took too long'}"
        printed = self._mask(output.decode(errors="replace"))
        text = printed or (failure and failure.output) or read_error or "It printed nothing."
        lines = [
            f"task {index} of ArrayJob {self._name}: {cause}",
            *(f"        {line}" for line in text.splitlines()[-_OUTPUT_LINES:]),
            f"    For all of its output: poolkeeper logs -n {self._client.namespace} {self._name} {index}",
        ]
        self._reporter.failed(index, "\n".join(lines))
