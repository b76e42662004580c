"""One probe's dealings with Azure Batch: a pool and a job, which are deleted afterwards."""

import asyncio
import contextlib
import secrets

from azure.batch import models
from azure.core.exceptions import ResourceExistsError, ResourceNotFoundError

from poolkeeper.api.azure import AzureSpec
from poolkeeper.backends.azure.sdk.connection import BatchConnection
from poolkeeper.planning.pace import Pace
from tests.live.probe import NotShown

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

    def seconds(self, of_service_time):
        return of_service_time / self._speedup

    async def wait(self, of_service_time):
        await asyncio.sleep(self.seconds(of_service_time))

    async def until(self, read, holds):
        while not holds(value := await read()):
            await self.wait(_POLL_SECONDS)
        return value

    async def create(self, formula=None, machine=None, **fields):
        image = self._azure.image
        reference = {"publisher": image.publisher, "offer": image.offer, "sku": image.sku}
        machine = {"imageReference": reference, "nodeAgentSKUId": image.node_agent_sku} | (machine or {})
        body = {"id": self.id, "vmSize": self._azure.vm_size, "virtualMachineConfiguration": machine} | fields
        if formula:
            body |= {"enableAutoScale": True, "autoScaleFormula": formula, "autoScaleEvaluationInterval": "PT5M"}
        await self.client.create_pool(models.BatchPoolCreateOptions(body))
        await self.create_job()

    async def create_job(self, variables=()):
        body = {"id": self.id, "poolInfo": {"poolId": self.id}, "commonEnvironmentSettings": list(variables)}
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
        options = {"autoScaleFormula": formula, "autoScaleEvaluationInterval": "PT5M"}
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

    async def add_task(self, command, **fields):
        body = {"id": secrets.token_hex(4), "commandLine": command} | fields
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
