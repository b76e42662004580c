import pytest
from pyroaring import BitMap

from poolkeeper.jobs.snapshot import Assignment
from poolkeeper.jobs.task_events import Ended, Interrupted, Outcome, Started
from poolkeeper.planning.run_times import estimate
from poolkeeper.simulation.scenario import task_times
from tests.support.builders import ANY_POOL, end, make_job, report, snapshots, take


def test_tasks_that_still_run_pull_the_mean_up():
    job, times = make_job(count=100), task_times(100, 1000, 1.0, 0)
    for index in take(job, 100):
        report(job, Started(index, 0))
        if times[index] < 900:
            end(job, index, seconds=times[index])
    assert job.ledger.durations.mean < 500
    assert estimate(*snapshots(job), 900).mean == pytest.approx(sum(times) / 100, rel=0.2)


@pytest.mark.parametrize("longest_first", [False, True])
def test_a_sample_shows_what_is_left_of_a_sorted_job(longest_first):
    times = sorted(task_times(400, 1000, 1.0, 0), reverse=longest_first)
    job = make_job(count=400, finishWithin="9h")
    job.rank_by_deadline(job.pool_states["pool"], True)
    order = list(job.whole_snapshot().in_turn())
    assert (order[:5], sorted(order)) == ([0, 99, 199, 299, 399], list(range(400)))
    for index in order[:200]:
        job.assign(ANY_POOL, Assignment(job.ref, BitMap([index])))
        end(job, index, seconds=times[index])
    left = [times[index] for index in order[200:]]
    assert estimate(*snapshots(job), 0).mean == pytest.approx(sum(left) / 200, rel=0.15)


@pytest.mark.parametrize(("fields", "seconds"), [({}, 700), ({"checkpointEvery": "10m"}, 1800 + 700)])
def test_a_task_took_as_long_as_its_last_try_and_what_its_checkpoints_held(fields, seconds):
    job = make_job(**fields)
    take(job)
    report(job, Interrupted(0, ran_for=2000), Ended(0, 1, Outcome.SUCCEEDED, 700))
    assert (job.ledger.durations.mean, job.ledger.usage.earlier) == (seconds, {})
