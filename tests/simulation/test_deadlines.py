"""The deadline policy, end to end in simulation, on both clouds."""

from dataclasses import replace

import pytest

from poolkeeper.planning.deadlines import Deadline
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.planner import plan
from poolkeeper.planning.snapshot import JobInPool, JobMemory, PoolCapacity, QueuedJob, QueueSnapshot
from poolkeeper.simulation.run import lowest_cost, simulate
from poolkeeper.simulation.scenario import Assumptions, Scenario, Site, Workload, task_times
from poolkeeper.simulation.trace import Trace, synthetic_trace
from tests.support.builders import end, make_job, make_pool, observed, snapshots, take

HOUR = 3600
NONE, PLENTY = Trace(300, (0,)), Trace(300, (8,))
clouds = pytest.mark.parametrize("backend", ["azure", "google"])


def pool(backend="azure", fallback="ForDeadlines", most_dedicated=8):
    return make_pool(backend, maxNodes=8, spot={"fallback": fallback, "maxDedicatedNodes": most_dedicated})


def job(count, minutes, within=None, name="job", arrival=0, cpu=4, spread=0.1, **fields):
    spec = make_job(count, cpu=cpu, **({"finishWithin": within} if within else {}), **fields).spec
    return Workload(name, spec, task_times(count, minutes * 60, spread, name), arrival)


def run(backend, trace, *jobs, boot=240, **fields):
    return simulate(Scenario({"pool": Site(pool(backend, **fields).spec, trace)}, jobs, Assumptions(boot=boot)))


@clouds
def test_with_plenty_of_spot_nothing_dedicated_is_bought(backend):
    report = run(backend, PLENTY, job(80, 20, "7h"))
    assert (report.deadlines_met, report.dedicated_seconds) == (1, 0)


@clouds
@pytest.mark.parametrize("guess", [{}, {"expectedTaskDuration": "20m"}])
@pytest.mark.parametrize("shape", [{}, {"cpu": 1}, {"parallelism": 5}])
def test_without_any_spot_the_deadline_is_met(backend, guess, shape):
    assert run(backend, NONE, job(80, 20, "10h", **guess, **shape)).deadlines_met == 1


@clouds
def test_it_waits_for_spot_that_comes_in_time(backend):
    report = run(backend, Trace(HOUR, (0,) * 4 + (8,) * 20), job(80, 20, "12h", expectedTaskDuration="20m"))
    assert report.deadlines_met == 1
    assert report.dedicated_seconds < 0.1 * report.spot_seconds


@clouds
@pytest.mark.parametrize("guess", ["1m", "5h"])
def test_a_wrong_guess_is_corrected_before_it_costs_the_deadline(backend, guess):
    assert run(backend, NONE, job(80, 20, "8h", expectedTaskDuration=guess)).deadlines_met == 1


@clouds
def test_a_later_job_with_an_earlier_deadline_goes_first(backend):
    jobs = job(100, 20, "12h", "relaxed"), job(16, 20, "3h", "urgent", arrival=HOUR), job(8, 20, None, "whenever")
    assert run(backend, Trace(HOUR, (8, 8) + (0,) * 12 + (8,) * 9), *jobs).deadlines_met == 2


@clouds
@pytest.mark.parametrize("guess", [{}, {"expectedTaskDuration": "4h"}])
def test_tasks_that_spot_never_finishes_move_to_dedicated_nodes(backend, guess):
    hourly_loss = Trace(600, (8, 8, 8, 8, 8, 0))
    assert run(backend, hourly_loss, job(8, 240, "14h", **guess)).deadlines_met == 1


@clouds
def test_an_ordered_job_meets_its_deadline(backend):
    assert run(backend, NONE, job(12, 20, "8h", schedulingPolicy="InOrder")).deadlines_met == 1


@clouds
def test_the_limit_on_dedicated_nodes_holds_and_buying_starts_sooner(backend):
    report = run(backend, NONE, job(40, 20, "9h"), most_dedicated=3)
    assert (report.deadlines_met, max(moment.dedicated for moment in report.history)) == (1, 3)


@pytest.mark.parametrize("seed", range(3))
def test_it_is_cheaper_than_covering_every_shortage_and_dearer_than_the_bound(seed):
    trace, work = synthetic_trace(8, seed).starting_at(20 * HOUR), job(160, 20, "14h")
    ours, eager = run("azure", trace, work), run("azure", trace, work, fallback="WhenShort")
    assert ours.deadlines_met == 1
    bound = lowest_cost(Scenario({"pool": Site(pool().spec, trace)}, [work]), 14 * HOUR, 8, 0.3, 1)
    assert bound < ours.cost(0.3, 1) <= eager.cost(0.3, 1)


@clouds
@pytest.mark.parametrize("guess", [{}, {"expectedTaskDuration": "20m"}])
def test_tasks_that_are_sorted_short_first_are_not_taken_for_a_small_job(backend, guess):
    work = job(64, 20, "9h", spread=1.3, **guess)
    assert run(backend, NONE, replace(work, task_seconds=sorted(work.task_seconds))).deadlines_met == 1


@pytest.mark.long
def test_long_tasks_leave_spot_before_it_has_wasted_a_tenth_of_their_cost():
    work, loss_before_the_end = job(40, 240, "60h"), Trace(1800, (8,) * 5 + (0,))
    report = run("azure", loss_before_the_end, work)
    assert (report.deadlines_met, report.preemptions > 0) == (1, True)
    assert report.cost(0.3, 1) < 1.1 * sum(work.task_seconds) / HOUR


@clouds
def test_with_checkpoints_the_same_tasks_stay_on_spot(backend):
    work = job(8, 240, "14h", checkpointEvery="15m", expectedTaskDuration="4h")
    report = run(backend, Trace(1800, (8,) * 5 + (0,)), work)
    assert (report.deadlines_met, report.preemptions > 0, report.dedicated_seconds) == (1, True, 0)
    assert report.lost_task_seconds < report.preemptions * 20 * 60


@clouds
def test_a_slow_boot_is_learned(backend):
    assert run(backend, NONE, job(80, 10, "8h"), boot=40 * 60).deadlines_met == 1


def test_the_policy_sees_nothing_of_the_future():
    past = (8, 0, 3, 0)
    good, bad = (run("azure", Trace(HOUR, past + (later,) * 20), job(100, 20, "7h")) for later in (8, 0))
    assert good.history[:480] == bad.history[:480]
    assert good.history[480:] != bad.history[480:]


def forecast(the_job, nodes=8):
    the_pool = pool()
    (snapshot,) = snapshots(the_job)
    queued = QueuedJob(snapshot, {"pool": JobInPool(the_pool, 0, {})}, JobMemory(), Deadline(0, the_job.deadline))
    capacity = PoolCapacity(the_pool, observed(the_pool, spot=nodes))
    (planned,) = plan(QueueSnapshot([queued], {"pool": capacity}, Pace()), 0).jobs
    return planned.forecast


def test_a_deadline_that_cannot_be_met_is_known_from_the_start():
    assert forecast(make_job(800, cpu=4, finishWithin="10h", expectedTaskDuration="10m")).late
    assert not forecast(make_job(800, cpu=4, finishWithin="20h", expectedTaskDuration="10m")).late


def test_the_estimate_follows_finished_tasks():
    learning = make_job(83, cpu=4, finishWithin="20h", expectedTaskDuration="1h")
    for _ in range(3):
        end(learning, *take(learning), seconds=600)
    assert forecast(learning).finish == pytest.approx(6000)
