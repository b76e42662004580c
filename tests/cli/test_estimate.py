"""The estimate of `submit --dry-run`, against the simulation, which runs the operator's own deciding code."""

import pytest

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.cli.estimate import describe, estimate
from poolkeeper.jobs.pool import Pool
from poolkeeper.simulation.run import simulate
from poolkeeper.simulation.scenario import Scenario, Site, Workload
from poolkeeper.simulation.trace import Trace
from tests.support.cluster import pool_spec


def pool(backend, **fields):
    spec = PoolSpec.model_validate(pool_spec(backend, maxNodes=4, **fields))
    provider = PROVIDERS[backend]
    return Pool("lab", "pool", "uid", spec, provider.node_size_from_spec(spec), PoolStatus(), provider.traits(spec))


def job(**fields):
    return JobSpec.model_validate({"pool": "pool", "count": 1, "command": ["true"]} | fields)


@pytest.mark.parametrize("backend", ["azure", "google"])
@pytest.mark.parametrize(
    ("tasks", "minutes", "fields"),
    [(64, 30, {}), (3, 60, {"resources": {"cpu": 3}}), (40, 10, {"parallelism": 6}), (20, 45, {})],
)
def test_it_is_near_the_simulation(backend, tasks, minutes, fields):
    found = pool(backend, capacity="Dedicated")
    spec = job(count=tasks, expectedTaskDuration=f"{minutes}m", **fields)
    trace = Trace(nodes=(4,), gap=3600)
    report = simulate(Scenario({"pool": Site(found.spec, trace)}, [Workload("job", spec, [minutes * 60] * tasks)]))
    estimated = estimate(found, spec, tasks, minutes * 60)
    assert estimated.seconds == pytest.approx(report.finish, rel=0.15)
    assert estimated.node_seconds == pytest.approx(report.dedicated_seconds, rel=0.15)


def test_it_says_what_it_rests_on_and_what_it_lacks():
    priced = pool("local", prices={"spot": 0, "dedicated": 2})
    expected = "If each task takes 1h00m, which is its time limit, it takes about 2h00m on 4 nodes of pool pool"
    assert describe(priced, job(taskTimeout="1h"), 20).startswith(f"{expected}, and costs about 10.00.")
    limited = describe(priced, job(taskTimeout="1h", maxCost=9, finishWithin="90m"), 20)
    assert limited.endswith("It would miss its deadline. It would stop at its --max-cost")
    assert "--expected-task-duration" in describe(priced, job(), 20)
    assert "doesn't fit" in describe(priced, job(resources={"cpu": 5}), 1)
    assert "prices are not known" in describe(pool("google"), job(taskTimeout="1h"), 1)
