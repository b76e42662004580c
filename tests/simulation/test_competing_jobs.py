"""Jobs that compete for the same nodes are planned together."""

import pytest

from poolkeeper.simulation.run import simulate
from poolkeeper.simulation.scenario import Scenario, Site, Workload
from poolkeeper.simulation.trace import Trace
from tests.support.builders import make_job, make_pool

HOUR = 3600
NO_SPOT = Trace(300, (0,))
clouds = pytest.mark.parametrize("backend", ["azure", "google"])


def sites(backend, **nodes):
    def site(count):
        fallback = {"fallback": "ForDeadlines", "maxDedicatedNodes": count}
        return Site(make_pool(backend, maxNodes=count, spot=fallback).spec, NO_SPOT)

    return {name: site(count) for name, count in nodes.items()}


def job(name, hours, pools, count=96, **fields):
    due = {"finishWithin": f"{hours}h"} if hours else {}
    spec = make_job(count, **due, **fields).spec.model_copy(update={"pool": None, "pools": list(pools)})
    return Workload(name, spec, [HOUR / 2] * count)


@clouds
@pytest.mark.parametrize("nodes", [{"a": 4}, {"a": 2, "b": 2}], ids=["one pool", "two pools"])
@pytest.mark.parametrize(
    "guess", [pytest.param({}, marks=pytest.mark.long), {"expectedTaskDuration": "30m"}], ids=["no guess", "guess"]
)
def test_two_jobs_share_the_dedicated_nodes_and_are_both_on_time(backend, nodes, guess):
    jobs = [job("first", 8, nodes, **guess), job("second", 9, nodes, **guess)]
    report = simulate(Scenario(sites(backend, **nodes), jobs))
    assert report.deadlines_met == 2, report.finishes
    assert report.dedicated_seconds < 1.25 * 24 * HOUR


@pytest.mark.long
@clouds
@pytest.mark.parametrize(("first", "second"), [("a", "ab"), ("ab", "a")])
def test_a_job_with_one_pool_and_a_job_with_two_allow_for_each_other(backend, first, second):
    jobs = [job("first", 8, first, count=64), job("second", 9, second, count=64)]
    report = simulate(Scenario(sites(backend, a=2, b=2), jobs))
    assert report.deadlines_met == 2, report.finishes


@clouds
def test_a_deadline_buys_nodes_for_the_work_in_its_way(backend):
    jobs = [job("urgent", None, "ab", count=64, priority=1), job("due", 9, "ab", count=64)]
    assert simulate(Scenario(sites(backend, a=2, b=2), jobs)).deadlines_met == 1
