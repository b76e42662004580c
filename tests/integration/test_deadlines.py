import pytest

from tests.support.cluster import JOB, POOL, condition

FOR_DEADLINES = {"fallback": "ForDeadlines", "maxDedicatedNodes": 2}


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_dedicated_nodes_are_bought_only_once_the_deadline_needs_them(kube, tasks, backend):
    getattr(kube.sandbox, backend).behaviour.spot_capacity = 0
    await kube.pool(backend, spot=FOR_DEADLINES, prices={"spot": 1, "dedicated": 3600})
    await kube.job(script=tasks.gate(), count=2, resources={"cpu": 4}, finishWithin="100h", expectedTaskDuration="1h")
    await kube.shows(POOL, "pool", "CapacityShort", "AllocationFailed")
    status = await kube.status(JOB, "job")
    assert status["estimatedFinish"] < status["deadline"] and not condition(status, "DeadlineAtRisk")
    assert await kube.metric("poolkeeper_node_seconds_total", capacity="dedicated") == [0]

    await kube.edit(JOB, "job", finishWithin="2h")
    await kube.running(2)
    tasks.open()
    await kube.succeeded()
    await kube.until(POOL, "pool", lambda status: status["cost"]["spend"] > 0 and not status["supply"])
    (seconds,) = await kube.metric("poolkeeper_node_seconds_total", capacity="dedicated")
    assert await kube.metric("poolkeeper_pool_spend") == [pytest.approx(seconds, rel=0.5)]


async def test_a_condition_warns_early_and_again_when_the_deadline_has_passed(kube, tasks):
    await kube.pool()
    await kube.job(script=tasks.gate(), count=100, finishWithin="2h", expectedTaskDuration="1h")
    await kube.shows(JOB, "job", "DeadlineAtRisk", "ProjectedLate")
    assert await kube.metric("poolkeeper_jobs_deadline_at_risk") == [1]
    await kube.edit(JOB, "job", finishWithin="200h")
    await kube.shows(JOB, "job", "DeadlineAtRisk", "Resolved")
    await kube.edit(JOB, "job", finishWithin="1ms")
    await kube.shows(JOB, "job", "DeadlineAtRisk", "DeadlineMissed")
