"""`poolkeeper simulate` skips the polls of quiet pools, and must come to the same result as with every poll."""

import pytest

from poolkeeper.simulation.run import simulate
from poolkeeper.simulation.scenario import Scenario, Site, Workload, task_times
from poolkeeper.simulation.trace import Trace
from tests.support.builders import make_job, make_pool


def assert_same_result(site, job):
    scenario = Scenario({"pool": site}, [job])
    every_poll = simulate(scenario)
    assert scenario.with_fitting_polls().quiet_poll
    skipping = simulate(scenario.with_fitting_polls())
    assert skipping.finish == pytest.approx(every_poll.finish, rel=0.03)
    assert skipping.cost(0.3, 1) == pytest.approx(every_poll.cost(0.3, 1), rel=0.03)


@pytest.mark.parametrize("backend", ["azure", "google"])
def test_a_job_that_loses_its_spot_nodes(backend):
    pool = make_pool(backend, maxNodes=4, spot={"fallback": "WhenShort", "maxDedicatedNodes": 4})
    job = Workload("job", make_job(40, cpu=4).spec, task_times(40, 1200, 0.25, 0))
    assert_same_result(Site(pool.spec, Trace(3600, (4, 0, 0, 4, 4, 4))), job)


def test_tasks_that_begin_and_end_between_two_polls():
    job = Workload("job", make_job(60, parallelism=2).spec, [5 * 3600] * 2 + [5] * 58)
    assert_same_result(Site(make_pool("azure", maxNodes=1).spec, Trace(300, (1,))), job)
