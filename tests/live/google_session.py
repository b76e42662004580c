"""One probe's dealings with Google Batch: small jobs, which are deleted afterwards."""

import asyncio
import contextlib
import re
import secrets
from dataclasses import replace

from google.api_core import exceptions
from google.auth.transport.requests import Request
from google.cloud import batch_v1
from pyroaring import BitMap

from poolkeeper.api.google import GoogleSpec
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.provider_state import Wave
from poolkeeper.backends.google.sdk import job_body
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.google_key import key_credentials
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing
from tests.live.probe import NotShown
from tests.support.builders import make_job, make_pool

JobState, TaskState = batch_v1.JobStatus.State, batch_v1.TaskStatus.State
_ENDED = (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
_POLL_SECONDS = 5


def events_of(resource):
    return sorted(resource.status.status_events, key=lambda event: event.event_time)


def exit_codes(task):
    return [event.task_execution.exit_code for event in events_of(task) if event.task_execution.exit_code]


def times_of(task, state):
    return [event.event_time for event in events_of(task) if event.task_state == state]


class Session:
    def __init__(self, trial):
        self._trial, self._google = trial, GoogleSpec.model_validate(trial.account.settings)
        credentials = key_credentials(trial.account.secret["key.json"])
        self._project = Project(self._google.project, self._google.region, credentials, trial.settings, Pace())
        self.client, self.parent, self.label = self._project.client, self._project.parent, trial.name
        self.patience, self._names = trial.patience, set()

    def seconds(self, of_service_time):
        return max(0.03, of_service_time / self._trial.settings.cloud_speedup)

    def _wave_definition(self):
        """Its VMs are standard ones, since a preemption would pass for the service's answer."""
        pool = replace(make_pool("google", google=self._trial.account.settings, node=None), name=self.label)
        job = make_job()
        wave = Wave(0, BitMap([0]), BitMap([0]), attempt=1, parallelism=1, nodes=1, dedicated=True, created=0.0)
        definition = job_body.build(WaveRequest(pool, Packing(pool.node), job.ref, job.task, wave))
        return batch_v1.Job.to_dict(definition, always_print_fields_with_no_presence=False)

    def request(self, script, retries=0, **group):
        """The operator's request for a wave, with the probe's own task group."""
        task = {
            "runnables": [{"script": {"text": script}}],
            "compute_resource": {"cpu_milli": 500, "memory_mib": 256},
            "max_retry_count": retries,
        }
        job = self._wave_definition() | {"task_groups": [{"task_spec": task, **group}]}
        return {"parent": self.parent, "job_id": f"{self.label}-probe-{secrets.token_hex(4)}", "job": job}

    async def send(self, request):
        # Noted first, since a create whose reply is lost may have worked.
        self._names.add(f"{self.parent}/jobs/{request['job_id']}")
        return await self.client.create_job(batch_v1.CreateJobRequest(request))

    async def create(self, script, **options):
        return await self.send(self.request(script, **options))

    async def _pause(self):
        await asyncio.sleep(self.seconds(_POLL_SECONDS))

    async def job_when(self, job, holds):
        while not holds(job := await self.client.get_job(name=job.name)):
            self._require_alive(job)
            await self._pause()
        return job

    async def ended(self, job):
        return await self.job_when(job, lambda job: job.status.state in _ENDED)

    @staticmethod
    def _require_alive(job):
        if job.status.state in _ENDED:
            raise NotShown(f"the job ended early: {events_of(job)[-1].description}")

    @staticmethod
    def counts(job):
        group = job.status.task_groups.get("group0")
        return {state: count for state, count in group.counts.items() if count} if group else {}

    async def listed_tasks(self, job):
        """In the service's order. Tasks can appear minutes after their job."""
        while True:
            with contextlib.suppress(exceptions.NotFound):
                pager = await self.client.list_tasks({"parent": f"{job.name}/taskGroups/group0", "page_size": 500})
                if len(tasks := [task async for task in pager]) == job.task_groups[0].task_count:
                    return tasks
            if (job := await self.client.get_job(name=job.name)).status.state == JobState.FAILED and not self.counts(
                job
            ):
                self._require_alive(job)
            await self._pause()

    async def tasks(self, job):
        return sorted(await self.listed_tasks(job), key=lambda task: int(task.name.rpartition("/")[2]))

    async def first_task(self, job, holds):
        while True:
            job = await self.client.get_job(name=job.name)
            if holds(task := (await self.tasks(job))[0]):
                return task
            self._require_alive(job)
            await self._pause()

    @staticmethod
    def vm_of(task):
        named = re.findall(r"/instances/(\d+)", " ".join(event.description for event in events_of(task)))
        return named[-1] if named else None

    async def count_vms(self, job):
        project, headers, count = self._project, {}, 0
        url = f"{project.compute_url}/aggregated/instances"
        query = {"filter": f'labels.batch-job-id = "{job.name.rpartition("/")[2]}"'}
        await asyncio.to_thread(project.credentials.before_request, Request(), "GET", url, headers)
        while True:
            async with project.session.get(url, params=query, headers=headers) as response:
                if response.status == 403:
                    raise NotShown("the key lacks compute.instances.list")
                response.raise_for_status()
                page = await response.json()
            count += sum(len(zone.get("instances", [])) for zone in page.get("items", {}).values())
            if not page.get("nextPageToken"):
                return count
            query["pageToken"] = page["nextPageToken"]

    async def close(self):
        """Waits until the jobs are gone, so that the next probe's VMs don't add to these."""
        try:
            # The probe may have used up its patience, and the jobs must go all the same.
            async with asyncio.timeout(max(self.patience, 60)):
                for name in self._names:
                    with contextlib.suppress(exceptions.NotFound):
                        await self.client.delete_job(name=name)
                        while await self.client.get_job(name=name):
                            await self._pause()
        finally:
            await self._project.close()
