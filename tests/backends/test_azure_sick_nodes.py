"""A node that fails what others succeed at is taken out, and no other node is."""

import asyncio
import random
from collections import Counter

import pytest

from poolkeeper.api import names
from poolkeeper.controller.cluster import Data
from poolkeeper.jobs import launcher
from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, on_virtual_time

SICK = "vm-1"
FOUR_NODES = "$TargetLowPriorityNodes = 4;\n$NodeDeallocationOption = taskcompletion;"
WHOLE_NODE = {"cpu": 4}


def sick_node(seconds=300, since=0):
    return lambda run: TryOutcome(0.2, 1) if run.vm == SICK and run.index >= since else TryOutcome(seconds)


def has_node(rig, name=SICK):
    return any(vm.name == name for vm in rig.cloud.vms)


def closed_nodes(rig):
    return [vm.name for pool in rig.cloud.pools.values() for vm in pool.closed]


async def four_nodes(rig, **fields):
    pool = rig.pool(minNodes=4, maxNodes=4, **fields)
    await rig.until(lambda: rig.status(pool).get("supply") == 16)
    return pool


@pytest.mark.parametrize("seconds", [2, 300])
@pytest.mark.parametrize(
    "rules",
    [{"retries": 2}, {"retries": 0, "count": 96, "resources": {"cpu": 1}}, {"retries": 2, "maxFailedTasks": 0}],
    ids=["retries", "four a node", "on trial"],
)
@on_virtual_time
async def test_a_sick_node_is_named_and_removed_and_fails_no_task(rules, seconds):
    async with Rig("azure") as rig:
        rig.tasks.fate, rules = sick_node(seconds), {"count": 24, "resources": WHOLE_NODE} | rules
        pool, job = rig.pool(minNodes=4, maxNodes=4), rig.job(**rules)
        await rig.succeeded(job)
        assert rig.tasks.successes == list(range(rules["count"]))
        # A job on trial has so few tasks out that some tries count before the node has failed three different ones.
        assert "maxFailedTasks" in rules or {run.attempt for run in rig.tasks.runs} == {1}
        await rig.until(lambda: rig.condition(pool, "NodesUnhealthy").get("status") != "True" and not has_node(rig))
        await rig.until(lambda: rig.status(pool)["supply"] == 16)
        assert rig.events("NodesRemoved") == [f"removed nodes that fail tasks: {SICK}"]
        assert not {"closedNodes", "sickNodes"} & rig.status(pool)["azure"].keys()


@on_virtual_time
async def test_a_node_that_falls_sick_later_is_removed_under_a_users_formula():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node(since=20)
        await four_nodes(rig, scaling={"formula": FOUR_NODES})
        await rig.succeeded(rig.job(count=60, resources=WHOLE_NODE))
        assert not has_node(rig)
        assert [pool.formula for pool in rig.cloud.pools.values()] == [FOUR_NODES]


@on_virtual_time
async def test_a_sick_node_is_removed_from_an_adopted_pool():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node()
        rig.cloud.add_pool({"id": "theirs", "vmSize": "Standard_D4ds_v5", "taskSlotsPerNode": 4})
        pool = await four_nodes(rig, azure={"poolId": "theirs", "vmSize": None})
        job = rig.job(count=24, resources=WHOLE_NODE)
        assert SICK in await rig.shows(pool, "NodesUnhealthy", "NodesFailTasks")
        await rig.succeeded(job)
        assert not has_node(rig)


@on_virtual_time
async def test_jobs_of_one_task_are_compared_with_each_other():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node()
        await four_nodes(rig)
        for job in [rig.job(f"job-{number}", resources=WHOLE_NODE) for number in range(12)]:
            await rig.succeeded(job)
        await rig.until(lambda: not has_node(rig))


@on_virtual_time
async def test_the_last_retry_of_a_lone_task_runs_on_another_node():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node()
        await four_nodes(rig)
        await rig.succeeded(rig.job(count=4, resources=WHOLE_NODE, retries=2))
        assert [run.attempt for run in rig.tasks.runs if run.vm == SICK] == [1, 2]


@on_virtual_time
async def test_a_paused_pool_keeps_the_node_closed_and_named_through_a_restart_and_opens_it_when_handed_back():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node()
        pool = await four_nodes(rig, deletionPolicy="Retain")
        rig.edit(pool, scaling={"mode": "Paused"})
        await rig.succeeded(rig.job(count=24, resources=WHOLE_NODE))
        await rig.restart()
        await asyncio.sleep(3600)
        assert SICK in await rig.shows(pool, "NodesUnhealthy", "NodesFailTasks")
        assert closed_nodes(rig) == [SICK]
        rig.delete(pool)
        await rig.gone(pool)
        assert (has_node(rig), closed_nodes(rig)) == (True, [])


@on_virtual_time
async def test_a_restart_leaves_no_suspect_closed():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node()
        await four_nodes(rig)
        job = rig.job(count=24, resources=WHOLE_NODE)
        await rig.until(lambda: closed_nodes(rig), every=1)
        await rig.restart()
        await rig.succeeded(job)
        assert (has_node(rig), closed_nodes(rig)) == (False, [])


@on_virtual_time
async def test_an_observed_pool_is_not_touched_and_the_node_is_named():
    async with Rig("azure") as rig:
        rig.tasks.fate = sick_node(since=8)
        pool, job = await four_nodes(rig), rig.job(count=24, resources=WHOLE_NODE)
        await rig.running(job, 4)
        rig.edit(pool, scaling={"mode": "Observe"})
        await rig.until(lambda: any(run.exit_code for run in rig.tasks.runs))
        await asyncio.sleep(900)
        assert SICK in await rig.shows(pool, "NodesUnhealthy", "NodesFailTasks")
        assert (rig.calls["close_node"], rig.calls["remove_nodes"], rig.status(job)["failed"]) == (0, 0, 0)


@on_virtual_time
async def test_a_node_that_someone_else_closed_is_named_and_left_closed():
    async with Rig("azure") as rig:
        pool = await four_nodes(rig)
        await rig.cloud.client.close_node(*rig.cloud.pools, SICK)
        assert SICK in await rig.shows(pool, "NodesUnhealthy", "NodesOffline")
        assert closed_nodes(rig) == [SICK]


@pytest.mark.parametrize("cpu", [1, 4])
@pytest.mark.parametrize("bad", [range(60), (5, 6, 7, 8), (3, 30, 59)], ids=["all", "in a row", "scattered"])
@on_virtual_time
async def test_tasks_that_fail_everywhere_close_no_node_and_get_no_extra_try(bad, cpu):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda run: TryOutcome(0.2, 1) if run.index in bad else TryOutcome(300)
        await four_nodes(rig)
        status = await rig.ended(rig.job(count=60, resources={"cpu": cpu}, retries=2))
        assert Counter(run.index for run in rig.tasks.runs if run.exit_code) == dict.fromkeys(bad, 3)
        assert (status["failed"], rig.calls["close_node"]) == (len(bad), 0)


@on_virtual_time
async def test_bad_inputs_that_look_like_a_sick_node_are_tried_once_more_and_the_node_is_cleared():
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda run: TryOutcome(0.2, 1) if run.index >= 20 else TryOutcome(300 + run.index)
        await four_nodes(rig)
        status = await rig.ended(rig.job(count=26, resources=WHOLE_NODE))
        await asyncio.sleep(60)
        assert (status["failed"], len(rig.tasks.runs)) == (6, 32)
        assert (closed_nodes(rig), rig.calls["remove_nodes"]) == ([], 0)


@pytest.mark.parametrize("seed", range(3))
@on_virtual_time
async def test_tasks_that_fail_at_random_get_no_node_removed(seed):
    async with Rig("azure") as rig:
        chance = random.Random(seed)
        rig.tasks.fate = lambda _: TryOutcome(1, 1) if chance.random() < 0.3 else TryOutcome(30)
        await four_nodes(rig)
        await rig.succeeded(rig.job(count=400, resources=WHOLE_NODE, retries=10))
        assert rig.calls["remove_nodes"] == 0


@pytest.mark.parametrize("code", [launcher.NOTHING_PUBLISHED_EXIT_CODE, launcher.CONFLICT_EXIT_CODE])
@on_virtual_time
async def test_the_launchers_codes_for_outputs_blame_no_node(code):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda run: TryOutcome(0.2, code) if run.vm == SICK else TryOutcome(300)
        rig.cluster.secrets["default", "key"] = Data({names.TASK_ENV_LABEL: "true"}, {"accountKey": b"a2V5"})
        storage = {"url": "https://mystore.blob.core.windows.net/work", "credentialsSecret": "key"}
        await four_nodes(rig, storage=storage)
        status = await rig.ended(rig.job(count=24, resources=WHOLE_NODE, outputs="results", retries=0))
        assert sorted(run.index for run in rig.tasks.runs) == list(range(24))
        assert sum(run.vm == SICK for run in rig.tasks.runs) > 3
        assert (status["preemptions"], closed_nodes(rig), has_node(rig)) == (0, [], True)
