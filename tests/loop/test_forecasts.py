"""`status.deadline` and `status.estimatedFinish`, against what then happens."""

import asyncio
from datetime import datetime

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.rig import Rig, clouds, on_virtual_time

HOUR = 3600
FOR_DEADLINES = {"fallback": "ForDeadlines", "maxDedicatedNodes": 2}


def time_in(status, field):
    return datetime.fromisoformat(status[field]).timestamp()


@clouds
@on_virtual_time
async def test_a_rerun_has_its_whole_time_again_and_so_waits_for_spot(backend):
    async with Rig(backend, trace=Trace(4 * HOUR, (9, 0, 0, 0, 0))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool(spot=FOR_DEADLINES)
        job = rig.job(count=8, finishWithin="5h", expectedTaskDuration="10m")
        await rig.succeeded(job)
        await asyncio.sleep(6 * HOUR)
        began = rig.clock.now()
        rig.edit(job, rerun=1, rerunOptions={"rerun": 1, "all": True})
        await asyncio.sleep(300)
        await rig.restart()
        await asyncio.sleep(120)
        assert time_in(rig.status(job), "deadline") == pytest.approx(began + 5 * HOUR, abs=60)
        assert not any(vm.dedicated for vm in rig.cloud.vms)
        assert time_in(await rig.succeeded(job), "completionTime") < began + 5 * HOUR


@clouds
@pytest.mark.parametrize("fields", [{}, {"finishWithin": "40h"}], ids=["no deadline", "distant deadline"])
@pytest.mark.long
@on_virtual_time
async def test_the_forecast_of_a_running_job_is_when_it_ends(backend, fields):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(1800)
        rig.pool(spot=FOR_DEADLINES)
        job = rig.job(count=80, **fields)
        await asyncio.sleep(1.4 * HOUR)
        forecast = time_in(rig.status(job), "estimatedFinish")
        assert forecast == pytest.approx(time_in(await rig.succeeded(job), "completionTime"), abs=1800)


@clouds
@pytest.mark.parametrize(("hours", "is_at_risk"), [(40, False), (6, True)])
@pytest.mark.long
@on_virtual_time
async def test_the_forecast_allows_for_the_job_that_it_waits_for(backend, hours, is_at_risk):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(1800)
        rig.pool()
        rig.job("first", count=80)
        job = rig.job(count=32, after=[{"job": "first"}], finishWithin=f"{hours}h", expectedTaskDuration="30m")
        await asyncio.sleep(1.4 * HOUR)
        forecast = time_in(rig.status(job), "estimatedFinish")
        assert (rig.condition(job, "DeadlineAtRisk").get("status") == "True") == is_at_risk
        ended = await rig.succeeded(job, patience=12 * HOUR)
        assert forecast == pytest.approx(time_in(ended, "completionTime"), abs=2700)


@clouds
@on_virtual_time
async def test_the_forecast_allows_for_running_tasks_of_a_job_that_ranks_behind(backend):
    async with Rig(backend) as rig:
        rig.pool(spot=FOR_DEADLINES)
        earlier = rig.job("earlier", count=8, expectedTaskDuration="3h")
        rig.tasks.fate = lambda run: TryOutcome(3 * HOUR if run.job_uid == earlier.uid else 900)
        await rig.running(earlier, 8)
        job = rig.job(count=8, expectedTaskDuration="15m", finishWithin="2h")
        await rig.shows(job, "DeadlineAtRisk", "ProjectedLate", patience=300)
        forecast = time_in(rig.status(job), "estimatedFinish")
        assert forecast == pytest.approx(time_in(await rig.succeeded(job), "completionTime"), abs=900)


@clouds
@on_virtual_time
async def test_a_job_that_its_cap_will_stop_has_no_forecast_and_is_at_risk(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(prices={"spot": 4, "dedicated": 12})
        job = rig.job(count=200, maxCost=10, expectedTaskDuration="15m", finishWithin="9h")
        assert "maxCost" in await rig.shows(job, "DeadlineAtRisk", "ProjectedLate", patience=300)
        assert "estimatedFinish" not in rig.status(job)
        rig.edit(job, maxCost=100)
        await rig.shows(job, "DeadlineAtRisk", "Resolved", patience=600)


@on_virtual_time
async def test_a_deadline_gets_its_dedicated_vms_from_an_operator_that_keeps_restarting():
    async with Rig("google", trace=Trace(300, (0,))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(spot=FOR_DEADLINES)
        job = rig.job(count=32, expectedTaskDuration="15m", finishWithin="2h")
        for _ in range(2 * HOUR // 120):
            await asyncio.sleep(120)
            await rig.restart()
        assert rig.status(job)["phase"] == "Succeeded"


@clouds
@on_virtual_time
async def test_a_rerun_of_tasks_that_timed_out_is_not_planned_by_the_short_tasks(backend):
    async with Rig(backend, trace=Trace(HOUR, (9, *[0] * 20))) as rig:
        rig.tasks.fate = lambda run: TryOutcome(2 * HOUR if run.index % 4 == 1 else 300)
        rig.pool(spot=FOR_DEADLINES)
        job = rig.job(count=16, taskTimeout="10m", finishWithin="5h", retries=0)
        await rig.ended(job)
        await asyncio.sleep(HOUR)
        rig.edit(job, taskTimeout="3h", expectedTaskDuration="2h", rerun=1)
        status = await rig.succeeded(job, patience=9 * HOUR)
        assert time_in(status, "completionTime") < time_in(status, "deadline")


@on_virtual_time
async def test_more_nodes_do_not_clear_the_warning_of_a_job_whose_tasks_are_all_in_one_wave():
    async with Rig("google") as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        pool = rig.pool(maxNodes=1)
        job = rig.job(count=24, expectedTaskDuration="10m", finishWithin="45m")
        await rig.running(job, 4)
        rig.edit(pool, maxNodes=6)
        await asyncio.sleep(600)
        assert rig.condition(job, "DeadlineAtRisk")["status"] == "True"
        forecast = time_in(rig.status(job), "estimatedFinish")
        assert time_in(await rig.succeeded(job), "completionTime") == pytest.approx(forecast, abs=600)


@clouds
@on_virtual_time
async def test_a_job_behind_one_that_stops_at_its_cap_has_no_forecast_and_is_at_risk(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool(prices={"spot": 4, "dedicated": 12})
        size = {"count": 64, "expectedTaskDuration": "10m"}
        first = rig.job("first", maxCost=3, **size)
        job = rig.job(after=[{"job": "first", "when": "EachTask"}], finishWithin="9h", **size)
        await rig.shows(first, "Admitted", "MaxCostReached", patience=2 * HOUR)
        assert "upstream job will stop" in await rig.shows(job, "DeadlineAtRisk", "ProjectedLate", patience=300)
        assert "estimatedFinish" not in rig.status(job)


@clouds
@on_virtual_time
async def test_a_job_behind_one_that_gets_no_spot_has_no_forecast_and_is_at_risk(backend):
    async with Rig(backend, trace=Trace(300, (0,))) as rig:
        rig.pool(spot=FOR_DEADLINES)
        size = {"count": 16, "expectedTaskDuration": "10m"}
        rig.job("first", **size)
        job = rig.job(after=[{"job": "first"}], finishWithin="9h", **size)
        assert "no nodes can be had" in await rig.shows(job, "DeadlineAtRisk", "ProjectedLate", patience=HOUR / 2)
        await asyncio.sleep(HOUR)
        assert "estimatedFinish" not in rig.status(job)


@clouds
@pytest.mark.long
@on_virtual_time
async def test_the_forecast_of_a_pipeline_without_spot_allows_for_buying_late(backend):
    async with Rig(backend, trace=Trace(300, (0,))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool(spot=FOR_DEADLINES)
        size = {"count": 32, "expectedTaskDuration": "10m"}
        rig.job("first", finishWithin="3h", **size)
        job = rig.job(after=[{"job": "first"}], finishWithin="7h", **size)
        await asyncio.sleep(HOUR)
        forecast = time_in(rig.status(job), "estimatedFinish")
        ended = await rig.succeeded(job, patience=9 * HOUR)
        assert forecast == pytest.approx(time_in(ended, "completionTime"), abs=HOUR)


@pytest.mark.parametrize("backend", ["azure", "local"])
@pytest.mark.parametrize("pool", ["pool", "own"])
@on_virtual_time
async def test_a_stage_without_a_deadline_has_a_forecast_while_it_follows_another(backend, pool):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool()
        rig.pool("own")
        size = {"count": 48, "expectedTaskDuration": "10m"}
        rig.job("first", parallelism=4, **size)
        job = rig.job(pool=pool, after=[{"job": "first", "when": "EachTask"}], **size)
        await asyncio.sleep(0.8 * HOUR)
        forecast = time_in(rig.status(job), "estimatedFinish")
        assert forecast == pytest.approx(time_in(await rig.succeeded(job), "completionTime"), abs=900)


STAGE = {"count": 32, "expectedTaskDuration": "10m"}


@pytest.mark.parametrize("awaited", [[0, 1, 2, 3], [3]], ids=["all", "the last"])
@on_virtual_time
async def test_the_forecast_allows_for_the_queue_that_upstream_jobs_are_in(awaited):
    async with Rig("local") as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool()
        for number in range(4):
            rig.job(f"first-{number}", **STAGE)
        after = [{"job": f"first-{number}"} for number in awaited]
        job = rig.job(after=after, finishWithin="150m", expectedTaskDuration="10m")
        await asyncio.sleep(300)
        assert rig.condition(job, "DeadlineAtRisk")["status"] == "True"
        forecast = time_in(rig.status(job), "estimatedFinish")
        assert forecast == pytest.approx(time_in(await rig.succeeded(job), "completionTime"), abs=900)


@pytest.mark.parametrize(("backend", "limits"), [("local", {"maxCores": 4}), ("google", {})])
@on_virtual_time
async def test_a_later_stage_with_ample_time_is_not_warned_for_a_quota_or_a_pool_that_is_starting(backend, limits):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool()
        rig.pool("own")
        rig.quota(**limits)
        rig.job("first", **STAGE)
        job = rig.job(pool="own", after=[{"job": "first"}], finishWithin="100h", **STAGE)
        await asyncio.sleep(900)
        assert "estimatedFinish" in rig.status(job)
        assert not rig.events("ProjectedLate")


@on_virtual_time
async def test_a_job_that_needs_the_success_of_one_with_a_failed_task_has_no_forecast():
    async with Rig("local") as rig:
        rig.tasks.fate = lambda run: TryOutcome(600, exit_code=int(run.index == 0))
        rig.pool()
        first = rig.job("first", **STAGE)
        job = rig.job(after=[{"job": "first"}], finishWithin="150m", **STAGE)
        await asyncio.sleep(1500)
        assert rig.status(first)["failed"] == 1
        assert "estimatedFinish" not in rig.status(job)
