"""Runs the real launcher as each try of an in-memory cloud ends, with the variables that were really sent."""

import functools
import os
import subprocess
from dataclasses import replace

from poolkeeper.api.names import TASK_ENV_LABEL
from poolkeeper.controller.cluster import Data
from poolkeeper.jobs import launcher
from tests.support.rig import NAMESPACE


def storage_named(rig, name):
    """For a pool's spec."""
    if rig.backend == "google":
        return {"url": f"gs://{name}"}
    rig.cluster.secrets[NAMESPACE, "key"] = Data({TASK_ENV_LABEL: "true"}, {"accountKey": b"a2V5"})
    return {"url": f"https://mystore.blob.core.windows.net/{name}", "credentialsSecret": "key"}


class _Fate:
    """The cloud asks for the exit code as the try ends."""

    def __init__(self, seconds, finish):
        self.seconds, self._finish = seconds, finish

    @functools.cached_property
    def exit_code(self):
        return self._finish()


class RealLauncher:
    """`plan(variables)` is called as a try starts, and gives how long it takes and its shell script.

    Each bucket is a folder in `buckets`. The script of a try that is killed runs with KILLED=1, and must then fail.
    """

    def __init__(self, rig, buckets, plan):
        self._rig, self._buckets, self._plan = rig, buckets, plan
        # By the id of a Batch job, and on Azure also by that and a task's id.
        self._sent, self._launches = {}, {}
        self._watch_requests(rig._client)
        begin, end = rig.tasks.begin, rig.tasks.end

        def begin_try(run, vm, now):
            begin(run, vm, now)
            variables = self._variables(run, vm)
            seconds, script = self._plan(variables)
            launch = functools.partial(self._launch, script, variables)
            self._launches.setdefault(run, []).append(launch)
            return _Fate(seconds, launch)

        def end_try(run, exit_code, now):
            launch = self._launches[run].pop(0)
            if exit_code is None:
                launch(KILLED="1")
            end(run, exit_code, now)

        rig.tasks.begin, rig.tasks.end = begin_try, end_try

    def _watch_requests(self, client):
        create_job, add_tasks, jobs = client.create_job, getattr(client, "add_tasks", None), self._rig.cloud.jobs

        async def create_and_note(request):
            job_id = request["id"] if add_tasks else request.id
            if job_id not in jobs:
                # An order refers to the operator's own Pool, which an edit changes.
                self._sent[job_id] = request if add_tasks else replace(request, pool=replace(request.pool))
            return await create_job(request)

        async def add_and_note(job_id, bodies):
            for body in bodies:
                if job_id in jobs and body["id"] not in jobs[job_id].tasks:
                    self._sent[job_id, body["id"]] = body
            return await add_tasks(job_id, bodies)

        client.create_job = create_and_note
        if add_tasks:
            client.add_tasks = add_and_note

    def _variables(self, run, vm):
        jobs = self._rig.cloud.jobs
        if self._rig.backend == "google":
            order = next(self._sent[job_id] for job_id, job in jobs.items() if vm in job.vms)
            task = order.task
            shared = task.shared_variables(run.attempt, task.base_request) | launcher.job_variables(task, run.job_uid)
            shared |= launcher.storage_variables(task, "")
            mount = self._mount(order.pool.spec.storage.address.bucket)
            return {**task.inputs.env, **shared, **task.own_variables(run.task), **mount}
        key = next((job_id, task.id) for job_id, job in jobs.items() for task in job.tasks.values() if task.run is run)
        settings = self._sent[key[0]]["commonEnvironmentSettings"] + self._sent[key]["environmentSettings"]
        pool = next(pool for pool in self._rig.cloud.pools.values() if vm in pool.vms)
        (mount,) = pool.body["mountConfiguration"]
        container = mount["azureBlobFileSystemConfiguration"]["containerName"]
        return {setting["name"]: setting["value"] for setting in settings} | self._mount(container)

    def _mount(self, bucket):
        folder = self._buckets / bucket
        folder.mkdir(exist_ok=True)
        # An in-memory cloud has no storage API to write a marker with.
        return {"TASK_STORAGE": str(folder), "POOLKEEPER_STORAGE": str(folder), "POOLKEEPER_PROOF": ""}

    def _launch(self, script, variables, **more):
        env = variables | more | {"PATH": os.environ["PATH"], launcher.SUPERVISED: "1"}
        command = ["sh", "-c", launcher.SCRIPT, "poolkeeper", "sh", "-c", script]
        return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=False).returncode
