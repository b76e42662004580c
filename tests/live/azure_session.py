"""One probe's dealings with Azure Batch: a pool and a job, which are deleted afterwards."""

import asyncio
import contextlib
import secrets
import shlex

from azure.batch import models
from azure.core.exceptions import ResourceExistsError, ResourceNotFoundError

from poolkeeper.api.azure import AzureSpec
from poolkeeper.backends.azure import pool_body, provisioning
from poolkeeper.backends.azure.sdk.connection import BatchConnection
from poolkeeper.backends.azure.task_body import TaskBuilder, job_body
from poolkeeper.jobs.task import Inputs
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing
from tests.live.probe import NotShown
from tests.support.builders import make_job, make_pool

_POLL_SECONDS = 5
# Azure takes one formula in 30 s.
_FORMULA_SPACING = 35


def fixed_size(nodes, kind="LowPriority"):
    return f"$Target{kind}Nodes = {nodes}; $NodeDeallocationOption = taskcompletion;"


class Session:
    def __init__(self, trial):
        self.account, self._speedup = trial.account, trial.settings.cloud_speedup
        self.patience = trial.patience + self.seconds(60 * trial.account.preemption_minutes)
        self._azure = AzureSpec.model_validate(trial.account.settings)
        self._batch = BatchConnection(self._azure.host, trial.account.secret, trial.settings, Pace())
        self.client = self._batch.client
        # Of the pool and of the job. The inventory knows them by this prefix.
        self.id = f"pk-{trial.name}-probe-{secrets.token_hex(4)}"
        self._pool = self._elastic_pool(containers=False)
        self._pool_body = {}

    def seconds(self, of_service_time):
        return of_service_time / self._speedup

    async def wait(self, of_service_time):
        await asyncio.sleep(self.seconds(of_service_time))

    async def until(self, read, holds):
        while not holds(value := await read()):
            await self.wait(_POLL_SECONDS)
        return value

    def _elastic_pool(self, containers):
        """One task fills a node, so that a probe knows which nodes are busy."""
        azure = self.account.settings | {"taskSlotsPerNode": 1, "containers": {"enabled": containers}}
        return make_pool("azure", azure=azure)

    async def create(self, formula=None, machine=None, containers=False, **fields):
        """The operator's request for a pool, with the fields that the probe asks about."""
        self._pool = self._elastic_pool(containers)
        body = pool_body.build(self._pool, self._pool.spec.azure, {}) | {"id": self.id} | fields
        body["virtualMachineConfiguration"] |= machine or {}
        if formula:
            body |= provisioning.autoscale_fields(formula)
        await self.client.create_pool(models.BatchPoolCreateOptions(body))
        self._pool_body = body
        await self.create_job()

    async def create_job(self, variables=None):
        job = make_job()
        job.set_inputs(Inputs(env=variables or {}))
        body = job_body(job.snapshot(self._pool), self.id, self.id, priority=0, marks={}, has_storage=False)
        await self.client.create_job(models.BatchJobCreateOptions(body))

    async def pool(self):
        return (await self.client.get_pool(self.id)).as_dict()

    async def steady(self):
        return await self.until(self.pool, lambda pool: pool["allocationState"].lower() == "steady")

    async def nodes(self):
        return {node.id: node["state"].lower() async for node in self.client.list_nodes(self.id)}

    async def working_nodes(self, count):
        for error in (await self.steady()).get("resizeErrors") or []:
            if error["code"] != "ResizeStopped":
                raise NotShown(f"the pool got no nodes ({error['code']})")
        await self.until(self.nodes, lambda nodes: sum(each in ("idle", "running") for each in nodes.values()) >= count)

    async def enable(self, formula):
        await self.wait(_FORMULA_SPACING)
        options = {"autoScaleFormula": formula, "autoScaleEvaluationInterval": pool_body.EVALUATION_INTERVAL}
        while True:
            await self.steady()
            # The old formula may have begun another resize since.
            with contextlib.suppress(ResourceExistsError):
                return await self.client.enable_pool_auto_scale(
                    self.id, models.BatchPoolEnableAutoScaleOptions(options)
                )

    async def evaluate(self, expression):
        options = models.BatchPoolEvaluateAutoScaleOptions({"autoScaleFormula": f"value = {expression};"})
        return await self.client.evaluate_pool_auto_scale(self.id, options)

    async def value_of(self, expression):
        run = await self.evaluate(expression)
        if run.error:
            raise NotShown(f"{expression} gave {run.error.code}")
        return float(run.results.rpartition("value=")[2])

    async def resize(self, spot_nodes):
        options = {"targetDedicatedNodes": 0, "targetLowPriorityNodes": spot_nodes}
        await self.client.begin_resize_pool(self.id, models.BatchPoolResizeOptions(options))
        return await self.steady()

    async def add_task(self, command, image=None, **fields):
        """The operator's request for a task. `fields` replace those that the probe asks about."""
        builder = TaskBuilder(self._pool.spec, Packing(self._pool.node, 1), self._pool_body, None, (), "", None)
        snapshot = make_job(command=shlex.split(command), image=image).snapshot(self._pool)
        (bodies,) = builder.batches(snapshot, [0], stored=None)
        body = bodies[0] | {"id": secrets.token_hex(4)} | fields
        await self.client.create_task(self.id, models.BatchTaskCreateOptions(body))
        return body["id"]

    async def task_when(self, task_id, *states):
        async def read():
            return (await self.client.get_task(self.id, task_id)).as_dict()

        return await self.until(read, lambda task: task["state"].lower() in states)

    async def run(self, command, **fields):
        """Returns how the task ended."""
        return (await self.task_when(await self.add_task(command, **fields), "completed"))["executionInfo"]

    async def terminate_job(self):
        await self.client.begin_terminate_job(self.id, models.BatchJobTerminateOptions(termination_reason="Probe"))

    async def close(self):
        """Waits until they are gone, so that the next probe has the quota."""
        client = self.client
        try:
            async with asyncio.timeout(max(self.patience, 60)):
                for delete, read in (
                    (client.begin_delete_job, client.get_job),
                    (client.begin_delete_pool, client.get_pool),
                ):
                    with contextlib.suppress(ResourceNotFoundError):
                        with contextlib.suppress(ResourceExistsError):
                            await delete(self.id)
                        while await read(self.id):
                            await self.wait(_POLL_SECONDS)
        finally:
            await self._batch.close()
