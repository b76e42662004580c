"""Edits in mid-run, changes of storage, and what Azure's tries are recorded with."""

import asyncio
from collections import Counter

import pytest

from poolkeeper.api.names import TASK_ENV_LABEL
from poolkeeper.backends.azure import provider_state
from poolkeeper.controller.cluster import Data
from poolkeeper.jobs.records import Records
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.rig import NAMESPACE, Rig, on_virtual_time

GIB = 2**30


@pytest.fixture
def rows(monkeypatch):
    """Every record that is made, even if its operator is then killed."""
    made, add = [], Records.add
    monkeypatch.setattr(Records, "add", lambda records, row: made.append(row) or add(records, row))
    return made


def storage(rig, container="work"):
    rig.cluster.secrets[NAMESPACE, "key"] = Data({TASK_ENV_LABEL: "true"}, {"accountKey": b"a2V5"})
    return {"url": f"https://mystore.blob.core.windows.net/{container}/lab", "credentialsSecret": "key"}


@pytest.mark.parametrize("restart_after", [None, 0.05, 0.2, 12, 200])
@on_virtual_time
async def test_an_edit_reaches_queued_tasks_while_a_long_try_runs_on(rows, restart_after):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda run: TryOutcome(5000 if (run.index, run.attempt) == (0, 1) else 7)
        rig.pool(maxNodes=1)
        job = rig.job(count=150, resources={"memory": "1Gi"}, taskTimeout="1h")
        await rig.until(lambda: rig.tasks.successes)
        rig.edit(job, resources={"memory": "2Gi"}, taskTimeout="1m", retries=1)
        edited_at = rig.clock.now()
        if restart_after:
            await asyncio.sleep(restart_after)
            await rig.restart()
        await rig.until(lambda: len(rig.tasks.successes) == 149, patience=600)
        assert [run.index for run in rig.tasks.running] == [0]
        (failure,) = (await rig.succeeded(job))["recentFailures"]
        assert failure["message"] == "ran past taskTimeout of 1h00m"
        assert Counter(run.index for run in rig.tasks.runs) == Counter([0, *range(150)])
        assert {row.booked_memory for row in rows if row.started < edited_at - 1} == {GIB}
        assert {row.booked_memory for row in rows if row.started > edited_at + 30} == {2 * GIB}
        assert [row.seconds for row in rows if row.outcome == "Timeout"] == [3600]
        await rig.until(lambda: not rig.cloud.live_jobs, patience=60)
        await rig.leaves_nothing()


@on_virtual_time
async def test_tasks_that_an_earlier_release_sent_are_not_sent_again(monkeypatch):
    async with Rig("azure") as rig:
        with monkeypatch.context() as earlier_release:
            earlier_release.setattr(provider_state, "after_adding", lambda *_: {})
            earlier_release.setattr(provider_state, "after_edit", lambda *_: None)
            rig.pool(maxNodes=1)
            job = rig.job(count=12)
            await rig.running(job, 4)
            await rig.kill()
        rig.start()
        await rig.succeeded(job)
        assert (len(rig.cloud.jobs), len(rig.tasks.runs), rig.calls["disable_job"]) == (1, 12, 0)


@on_virtual_time
async def test_a_superseded_batch_job_that_someone_terminates_gives_its_tasks_back():
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(1000)
        rig.pool(maxNodes=1)
        job = rig.job(count=6)
        await rig.running(job, 4)
        (first,) = rig.cloud.jobs
        rig.edit(job, taskTimeout="1h")
        await rig.until(lambda: len(rig.cloud.jobs) == 2)
        await rig.cloud.client.terminate_job(first)
        assert not (await rig.succeeded(job)).get("recentFailures")
        assert rig.tasks.successes == list(range(6))


@pytest.mark.parametrize("had_storage", [False, True])
@on_virtual_time
async def test_no_task_starts_on_a_node_that_lacks_the_new_storage(had_storage):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        pool = rig.pool(minNodes=1, maxNodes=1, storage=storage(rig, "old") if had_storage else None)
        job = rig.job(count=8)
        await rig.running(job, 4)
        rig.edit(pool, storage=storage(rig))
        if had_storage:
            rig.edit(job, cancel=True)
            await rig.ended(job)
            rig.edit(job, cancel=None, rerun=1)
        else:
            await rig.until(lambda: "PoolUpdatePending" in str(rig.status(job)["conditions"]), patience=700)
        await rig.succeeded(job)
        assert list(Counter(run.vm for run in rig.tasks.runs).values()) == [4, 8 if had_storage else 4]
        (batch_pool,) = rig.cloud.pools.values()
        (mount,) = batch_pool.body["mountConfiguration"]
        assert mount["azureBlobFileSystemConfiguration"]["containerName"] == "work"


@pytest.mark.parametrize("is_mixed", [False, True])
@on_virtual_time
async def test_nodes_are_listed_for_their_capacity_only_in_a_mixed_pool(rows, is_mixed):
    async with Rig("azure", trace=Trace(300, (1 if is_mixed else 4,))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool(maxNodes=4, spot={"fallback": "WhenShort", "maxDedicatedNodes": 1} if is_mixed else None)
        job, kinds = rig.job(count=60), {}

        def record_kinds():
            kinds.update({vm.name: "Dedicated" if vm.dedicated else "Spot" for vm in rig.cloud.vms})
            return "completionTime" in rig.status(job)

        await rig.until(record_kinds)
        assert [row.capacity for row in rows] == [kinds[row.node] for row in rows]
        assert len({row.capacity for row in rows}) == 1 + is_mixed
        assert rig.calls["list_nodes"] <= 2 * is_mixed


@on_virtual_time
async def test_the_capacity_of_a_node_that_came_and_went_unseen_is_unknown(rows):
    async with Rig("azure") as rig:
        rig.pool()
        job = rig.job()
        await rig.until(lambda: any(each.tasks for each in rig.cloud.jobs.values()))
        await rig.kill()
        await rig.until(lambda: rig.tasks.successes and not rig.cloud.vms)
        rig.start()
        await rig.succeeded(job)
        assert [(row.capacity, row.seconds) for row in rows] == [(None, 60)]


@on_virtual_time
async def test_a_preempted_try_is_recorded_with_its_node_and_time(rows):
    async with Rig("azure", trace=Trace(900, (1, 0, 1, 1, 1, 1, 1, 1))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(1500)
        rig.pool(maxNodes=1)
        await rig.succeeded(rig.job())
        lost, _ = rig.tasks.runs
        row, _ = rows
        assert (row.outcome, row.node, row.capacity) == ("Interrupted", lost.vm, "Spot")
        assert row.seconds == pytest.approx(lost.ended - lost.began, abs=0.1)
