"""What backends do when a job's run, or its pool's storage, changes under them."""

import asyncio

from poolkeeper.api import names
from poolkeeper.controller.cluster import Data
from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import NAMESPACE, Rig, clouds, on_virtual_time


def container(name):
    return {"url": f"https://mystore.blob.core.windows.net/{name}", "credentialsSecret": "key"}


@clouds
@on_virtual_time
async def test_a_run_that_begins_as_the_last_is_withdrawn_shares_nothing_with_it(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(300, int(run.rerun == 0 and run.index > 0))
        rig.pool()
        job = rig.job(count=3, retries=0)
        await rig.running(job, 3)
        rig.edit(job, rerun=1)
        await rig.until(lambda: rig.status(job).get("rerun") == 1)
        await rig.succeeded(job)
        assert sorted((run.rerun, run.index) for run in rig.tasks.runs) == [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2)]
        await rig.leaves_nothing()


@on_virtual_time
async def test_azure_takes_queued_tasks_back_before_its_nodes_get_another_storage():
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.cluster.secrets[NAMESPACE, "key"] = Data({names.TASK_ENV_LABEL: "true"}, {"accountKey": b"a2V5"})
        pool, job = rig.pool(storage=container("old")), rig.job(count=20, outputs="results")
        await rig.running(job, 8)
        (sent,) = rig.cloud.jobs.values()
        assert sent.queue
        unfinished_at_remount = []

        async def watch(_, name, args):
            if name == "update_pool" and "mountConfiguration" in args[1]:
                unfinished_at_remount.append(len(sent.queue) + len(sent.running))

        rig.faults.append(watch)
        rig.edit(pool, storage=container("new"))
        await rig.until(lambda: unfinished_at_remount)
        assert (unfinished_at_remount[0], len(rig.tasks.runs)) == (0, 8)


@on_virtual_time
async def test_larger_resources_buy_no_nodes_for_the_tasks_that_run_already():
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(10_000)
        rig.pool(maxNodes=8)
        job = rig.job(count=8)
        await rig.running(job, 8)
        rig.edit(job, resources={"cpu": 4})
        await asyncio.sleep(3600)
        assert len(rig.cloud.vms) == 2
