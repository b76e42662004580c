"""The cost that jobs and pools show is what the in-memory cloud bills."""

import asyncio

import pytest

from poolkeeper.jobs.records import unpack
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.bills import BILLING, HOUR, PRICES
from tests.support.random_lab import Lab, lab_rig
from tests.support.rig import Rig, clouds, failing, on_virtual_time


def billing_rig(backend, **options):
    return Rig(backend, BILLING[backend], **options)


def job_cost(rig, job):
    return rig.status(job).get("usage", {}).get("cost", 0)


def records_of(rig, job):
    return [row for page in rig.status(job)["records"]["pages"] for row in unpack(page)]


async def nodes_have_gone(rig, left=0):
    await rig.until(lambda: len(rig.cloud.vms) <= left)
    await asyncio.sleep(180)


async def outage(rig, seconds):
    rig.faults.append(failing(lambda *_: True, cloud_only=True))
    await asyncio.sleep(seconds)
    rig.faults.clear()


async def operator_down(rig, seconds):
    await rig.kill()
    await asyncio.sleep(seconds)
    rig.start()


async def crash_loop(rig, seconds):
    for _ in range(seconds // 45):
        await asyncio.sleep(45)
        await rig.restart()


async def no_trouble(rig, seconds):
    pass


@pytest.mark.long
@clouds
@pytest.mark.parametrize("trouble", [no_trouble, outage, operator_down, crash_loop])
@pytest.mark.parametrize("count", [16, 96], ids=["ends meanwhile", "goes on"])
@on_virtual_time
async def test_a_job_and_its_pool_show_the_bill(backend, trouble, count):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(1200 + 50 * (run.index % 7))
        pool = rig.pool(prices=PRICES)
        job = rig.job(count=count, expectedTaskDuration="20m")
        await rig.running(job, 8)
        await trouble(rig, 2 * HOUR)
        await rig.succeeded(job, patience=24 * HOUR)
        await nodes_have_gone(rig)
        cost = rig.status(pool)["cost"]
        assert job_cost(rig, job) == pytest.approx(rig.cloud.bill, rel=0.05)
        assert cost["spend"] == pytest.approx(rig.cloud.bill, rel=0.05)
        assert cost["spend"] == pytest.approx(job_cost(rig, job) + cost["own"], rel=0.01)
        assert cost["saving"] == pytest.approx(2 * cost["spend"], rel=0.05)


@clouds
@on_virtual_time
async def test_a_running_job_shows_what_it_has_cost_so_far(backend):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(10 * HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(count=8)
        await asyncio.sleep(2 * HOUR)
        assert job_cost(rig, job) == pytest.approx(rig.cloud.bill, rel=0.02)


@clouds
@on_virtual_time
async def test_preempted_nodes_cost_until_they_are_lost(backend):
    async with billing_rig(backend, trace=Trace(1500, (2, 1, 0, 2, 2, 0))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(prices=PRICES)
        job = rig.job(count=64)
        assert (await rig.succeeded(job, patience=24 * HOUR))["preemptions"]
        await nodes_have_gone(rig)
        assert job_cost(rig, job) == pytest.approx(rig.cloud.bill, rel=0.03)


@on_virtual_time
async def test_idle_min_nodes_stay_with_the_pool():
    async with billing_rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        pool = rig.pool(prices=PRICES, minNodes=2)
        await asyncio.sleep(HOUR)
        job = rig.job(count=2)
        await rig.succeeded(job)
        await asyncio.sleep(HOUR)
        cost = rig.status(pool)["cost"]
        assert job_cost(rig, job) == pytest.approx(2, rel=0.02)
        assert cost["spend"] == pytest.approx(rig.cloud.bill, rel=0.01)
        assert cost["own"] == pytest.approx(cost["spend"] - 2, rel=0.01)


@on_virtual_time
async def test_boots_and_idle_time_go_to_the_job_that_caused_them():
    async with billing_rig("azure") as rig:
        rig.pool(prices=PRICES, maxNodes=9)
        steady = rig.job("steady", count=4)
        rig.tasks.fate = lambda run: TryOutcome(3 * HOUR if run.job_uid == steady.uid else 60)
        await asyncio.sleep(HOUR)
        burst = rig.job("burst", count=32)
        await rig.succeeded(steady)
        await nodes_have_gone(rig)
        one_node = (3 * HOUR + 120 + 300) / HOUR * PRICES["spot"]
        assert job_cost(rig, steady) == pytest.approx(one_node, rel=0.03)
        assert job_cost(rig, burst) == pytest.approx(rig.cloud.bill - one_node, rel=0.1)


@clouds
@on_virtual_time
async def test_tries_that_are_cancelled_count_against_the_cap(backend):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(count=8, maxCost=10, expectedTaskDuration="1h")
        for rerun in range(1, 6):
            await asyncio.sleep(HOUR / 2)
            rig.edit(job, cancel=True)
            await rig.ended(job)
            rig.edit(job, cancel=None, rerun=rerun)
        await rig.shows(job, "Admitted", "MaxCostReached")
        await nodes_have_gone(rig)
        assert job_cost(rig, job) == pytest.approx(rig.cloud.bill, rel=0.05)
        assert rig.cloud.bill <= 10 + 4


@clouds
@on_virtual_time
async def test_long_tasks_behind_short_ones_pass_the_cap_by_one_try_a_slot_at_most(backend):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(30 if run.index < 16 else HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(count=400, maxCost=10)
        await rig.shows(job, "Admitted", "MaxCostReached", patience=24 * HOUR)
        await nodes_have_gone(rig)
        assert 8 < rig.cloud.bill <= 10 + 8


@on_virtual_time
async def test_the_cap_allows_for_boots_and_idle_time():
    async with billing_rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(30)
        rig.pool(prices=PRICES, maxNodes=20)
        job = rig.job(count=5000, maxCost=5, expectedTaskDuration="30s")
        await rig.shows(job, "Admitted", "MaxCostReached", patience=24 * HOUR)
        await nodes_have_gone(rig)
        assert rig.status(job)["succeeded"] > 0
        assert 3 < rig.cloud.bill <= 5 + 80 * 30 / HOUR


@clouds
@on_virtual_time
async def test_with_the_operator_down_only_the_tasks_that_a_cloud_holds_can_pass_the_cap(backend):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(count=400, maxCost=10, expectedTaskDuration="20m")
        await rig.running(job, 8)
        await operator_down(rig, 24 * HOUR)
        held = 10 * 3
        idle_and_boots = 2 * PRICES["spot"]
        assert len(rig.tasks.runs) <= held
        assert 10 < rig.cloud.bill <= held + idle_and_boots
        await rig.shows(job, "Admitted", "MaxCostReached")
        assert job_cost(rig, job) == pytest.approx(rig.cloud.bill, rel=0.05)


@on_virtual_time
async def test_an_operator_in_a_crash_loop_lets_idle_nodes_go():
    async with billing_rig("azure") as rig:
        rig.pool(prices=PRICES)
        await rig.succeeded(rig.job(count=8))
        await crash_loop(rig, 1200)
        assert not rig.cloud.vms


@on_virtual_time
async def test_a_stage_that_follows_task_by_task_costs_about_as_much_as_one_submitted_whole():
    async with billing_rig("google") as rig:
        rig.pool("first", prices=PRICES)
        rig.pool(prices=PRICES, maxNodes=8)
        upstream = rig.job("upstream", pool="first", count=64)
        rig.tasks.fate = lambda run: TryOutcome(600 + 97 * (run.index % 11) if run.job_uid == upstream.uid else 300)
        following = rig.job("following", count=64, after=[{"job": "upstream", "when": "EachTask"}])
        await rig.succeeded(upstream)
        assert rig.status(following)["succeeded"] > 16
        await rig.succeeded(following)
        whole = rig.job("whole", count=64)
        await rig.succeeded(whole)
        assert rig.cloud.by_job[following.uid] < 1.25 * rig.cloud.by_job[whole.uid]


@pytest.mark.parametrize("trouble", [no_trouble, outage, operator_down])
@on_virtual_time
async def test_a_wave_that_is_given_up_has_paid_for_the_vms_that_it_lost(trouble):
    async with billing_rig("google", trace=Trace(HOUR, (9,) + (0,) * 20)) as rig:
        began = rig.clock.now()
        rig.tasks.fate = lambda run: TryOutcome(4 * HOUR if run.began < began + HOUR else 60)
        rig.pool(prices=PRICES, spot={"fallback": "WhenShort", "maxDedicatedNodes": 2})
        job = rig.job(count=8)
        await asyncio.sleep(HOUR / 2)
        await trouble(rig, HOUR)
        status = await rig.succeeded(job)
        await nodes_have_gone(rig)
        assert job_cost(rig, job) == pytest.approx(rig.cloud.bill, rel=0.05)
        assert (status["preemptions"], status["records"]["tries"]) == (8, 16)


@on_virtual_time
async def test_min_nodes_that_were_lowered_while_the_operator_was_down_stay_with_the_pool():
    async with billing_rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(1200)
        pool = rig.pool(prices=PRICES, minNodes=1)
        job = rig.job(count=16)
        await asyncio.sleep(900)
        await rig.kill()
        await asyncio.sleep(3 * HOUR)
        rig.edit(pool, minNodes=0)
        rig.start()
        await rig.succeeded(job)
        await nodes_have_gone(rig)
        assert 16 / 3 < job_cost(rig, job) < 9


@on_virtual_time
async def test_a_wave_keeps_the_price_of_its_machine_when_the_pool_gets_another():
    async with billing_rig("google") as rig:
        rig.tasks.fate = lambda run: TryOutcome(2 * HOUR)
        pool = rig.pool(prices={"spot": 1, "dedicated": 2})
        job = rig.job(count=4)
        await rig.running(job, 4)
        await rig.restart()
        larger = {"google": rig.body(pool)["spec"]["google"] | {"machineType": "n2-standard-64"}, "node": {"cpu": 64}}
        rig.edit(pool, prices={"spot": 16, "dedicated": 32}, **larger)
        await rig.succeeded(job, patience=4 * HOUR)
        assert job_cost(rig, job) == pytest.approx(2.07, rel=0.03)
        await asyncio.sleep(180)
        assert rig.status(pool)["cost"]["spend"] == pytest.approx(job_cost(rig, job), rel=0.01)
        assert rig.status(pool)["cost"]["saving"] == pytest.approx(job_cost(rig, job), rel=0.01)
        assert rig.status(pool)["node"]["cpu"] == 64
        assert {row.price_an_hour for row in records_of(rig, job)} == {0.25}


@clouds
@on_virtual_time
async def test_a_new_price_applies_to_the_rest_of_a_running_try(backend):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(2 * HOUR)
        pool = rig.pool(prices={"spot": 1, "dedicated": 2})
        job = rig.job(count=4)
        await rig.running(job, 4)
        await asyncio.sleep(HOUR)
        rig.edit(pool, prices={"spot": 3, "dedicated": 6})
        await rig.succeeded(job, patience=4 * HOUR)
        assert job_cost(rig, job) == pytest.approx(4.07, rel=0.05)
        assert [row.price_an_hour for row in records_of(rig, job)] == pytest.approx([0.5] * 4, rel=0.02)


@pytest.mark.long
@on_virtual_time
async def test_a_try_that_is_reported_just_after_an_outage_is_charged_to_its_own_job():
    async with lab_rig("azure", seed=5) as rig:
        lab = Lab(rig, seed=5)
        await lab.run([lab.outage, lab.operator_down, rig.restart, lab.cancel_and_rerun])
        for job in lab.jobs:
            cores = rig.body(job)["spec"]["resources"]["cpu"]
            seconds = sum(run.ended - run.began for run in rig.tasks.runs if run.job_uid == job.uid)
            assert lab.cost(job) >= 0.99 * cores * seconds / HOUR, job.name
