"""One job in several pools, each with spot of its own."""

import pytest

from poolkeeper.simulation.run import simulate
from poolkeeper.simulation.scenario import Report, Scenario, Site, Workload, task_times
from poolkeeper.simulation.trace import Trace
from tests.support.builders import make_job, make_pool

HOUR = 3600
NONE, PLENTY = Trace(300, (0,)), Trace(300, (8,))
clouds = pytest.mark.parametrize("backend", ["azure", "google"])
FOR_DEADLINES = {"fallback": "ForDeadlines", "maxDedicatedNodes": 8}


def site(backend, trace=PLENTY, price=None, **fields):
    prices = price and {"spot": price, "dedicated": 1}
    return Site(make_pool(backend, **{"maxNodes": 8, "prices": prices} | fields).spec, trace)


def run(*sites, count=32, **fields):
    """Also checks that the pools together never pay for more nodes than the job can use."""
    spec = make_job(count, cpu=4, parallelism=8, **fields).spec
    workload = Workload("job", spec, task_times(count, 1200, 0.1, 0))
    report = simulate(Scenario(dict(zip("abc", sites, strict=False)), [workload]))
    assert report.succeeded == count
    assert max(moment.spot + moment.dedicated for moment in report.history) <= 8
    return report


def done(report):
    return [part.succeeded for part in report.pools.values()]


@clouds
@pytest.mark.parametrize(
    ("prices", "expected"), [((None, None), [32, 0]), ((0.3, 0.3), [32, 0]), ((0.3, 0.2), [0, 32])]
)
def test_the_cheapest_pool_gets_the_work_and_the_list_breaks_ties(backend, prices, expected):
    assert done(run(*(site(backend, price=price) for price in prices))) == expected


def test_no_wave_takes_the_tasks_that_another_pool_could_start_now():
    """Either pool's one wave would have room for all six tasks."""
    spec = make_job(6, cpu=4, expectedTaskDuration="10m").spec
    sites = {name: site("google", maxNodes=1) for name in "ab"}
    assert done(simulate(Scenario(sites, [Workload("job", spec, [600] * 6)]))) == [3, 3]


def test_no_wave_queues_a_task_for_which_another_pool_has_a_free_slot():
    """An even share, rounded up, would give the first pool eight tasks and the last none."""
    spec = make_job(13, cpu=1, expectedTaskDuration="10m").spec
    sites = {name: site("google", maxNodes=1) for name in "abc"}
    assert sorted(done(simulate(Scenario(sites, [Workload("job", spec, [600] * 13)])))) == [4, 4, 5]


def test_the_price_is_that_of_a_task_and_not_of_a_node():
    large = site("azure", price=0.5, node={"cpu": 8})
    assert done(run(site("azure", price=0.3), large)) == [0, 32]


@clouds
def test_the_own_cluster_goes_first_and_spot_takes_the_rest(backend):
    own, rented = done(run(site("local", maxNodes=3), site(backend, price=0.3)))
    assert 12 <= own <= 15 and rented >= 17


@clouds
def test_work_follows_spot_from_pool_to_pool_and_buys_nothing(backend):
    early, late = Trace(HOUR, (8,) + (0,) * 23), Trace(HOUR, (0,) + (8,) * 23)
    sites = (site(backend, trace, spot=FOR_DEADLINES) for trace in (early, NONE, late))
    report = run(*sites, finishWithin="6h", expectedTaskDuration="20m")
    assert (report.dedicated_seconds, report.deadlines_met) == (0, 1)
    assert done(report) == pytest.approx([16, 0, 16], abs=2)


@clouds
def test_a_pool_that_gives_some_nodes_keeps_them(backend):
    report = run(site(backend, Trace(300, (3,))), site(backend))
    assert report.preemptions == report.lost_task_seconds == 0
    assert min(done(report)) >= 10 and report.finish < 2 * HOUR


@clouds
def test_work_moves_back_to_a_cheaper_pool_and_no_running_task_is_ended_for_it(backend):
    report = run(site(backend, Trace(HOUR, (0,) + (8,) * 23), 0.1), site(backend, price=0.3), count=80)
    assert done(report)[0] > 40 and report.lost_task_seconds == 0


@clouds
@pytest.mark.parametrize("reserve", [{"spot": FOR_DEADLINES}, {"capacity": "Dedicated"}])
def test_dedicated_nodes_come_only_when_no_spot_will_make_the_deadline(backend, reserve):
    report = run(site(backend, NONE), site(backend, NONE, **reserve), finishWithin="8h", expectedTaskDuration="20m")
    assert report.deadlines_met == 1
    # One node checks the user's guess.
    assert max(moment.dedicated for moment in report.history if moment.seconds < 4 * HOUR) == 1


def test_when_short_waits_until_every_pool_is():
    when_short = {"fallback": "WhenShort", "maxDedicatedNodes": 8}
    assert run(site("azure", NONE, spot=when_short), site("google")).dedicated_seconds == 0
    assert done(run(site("azure", NONE, spot=when_short), site("google", NONE))) == [32, 0]


def test_a_report_gives_the_formula_error_of_a_pool_that_is_not_the_first():
    report = Report(pools={"a": Report(), "b": Report(formula_failures=1, last_formula_error="too few samples")})
    report.add_up_pools()
    assert (report.formula_failures, report.last_formula_error) == (1, "too few samples")
