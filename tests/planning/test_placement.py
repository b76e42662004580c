import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolkeeper.api.units import Resources
from poolkeeper.planning.placement import place
from poolkeeper.planning.slices import Slice
from tests.support.builders import ANY_POOL, end, make_job, snapshots

GIB = 2**30
# Each job that has been placed, by its reference.
JOBS = {}


def nodes(count=1, cpu=8, memory=16, gpu=0):
    return [Slice(number, Resources(cpu * 1000, memory * GIB, gpu)) for number in range(count)]


def start(jobs, on, now=0):
    JOBS.update({job.ref: job for job in jobs})
    started = []
    for assignment, bookings in place(snapshots(*sorted(jobs, key=lambda job: job.pool_states["pool"].rank)), on, now):
        JOBS[assignment.job].assign(ANY_POOL, assignment)
        started += bookings
    return started


def owner(booking):
    return JOBS[booking.snapshot.job]


def finish(booking, exit_code=0):
    booking.slice.release(booking)
    end(owner(booking), booking.index, exit_code)


def owners(bookings):
    return [owner(booking) for booking in bookings]


def test_higher_priority_goes_first_then_older():
    old, young, urgent = make_job(cpu=4), make_job(cpu=4), make_job(cpu=4, priority=1)
    assert owners(start([young, urgent, old], nodes())) == [urgent, old]


def test_memory_limits_admission_as_cpu_does():
    assert len(start([make_job(8, memory="6Gi")], nodes())) == 2


def test_small_tasks_fill_gaps_while_older_work_blocks_a_large_one():
    node = nodes()
    old, large, small = make_job(cpu=6), make_job(cpu=8), make_job(100)
    assert owners(start([old, large, small], node)) == [old, small, small]


def test_a_stream_of_small_tasks_cannot_starve_a_large_one():
    node = nodes()
    jobs = _, large, _ = make_job(cpu=6), make_job(cpu=8), make_job(100)
    running = start(jobs, node)
    finish(running[0])
    finish(running[1])
    assert start(jobs, node) == []
    finish(running[2])
    assert owners(start(jobs, node)) == [large]


def test_a_job_that_waits_for_a_gpu_holds_back_only_what_it_needs():
    node = nodes(gpu=1)
    holder, waiter, plain = make_job(gpu=1), make_job(cpu=2, gpu=1, priority=1), make_job(100)
    start([holder], node)
    assert owners(start([waiter, plain], node)) == [plain] * 5


def test_work_that_cannot_delay_a_blocked_job_goes_ahead():
    node = nodes()
    start([make_job(cpu=6)], node)
    blocked, small = make_job(cpu=4, priority=1), make_job(100)
    assert owners(start([blocked, small], node)) == [small, small]


def test_one_blocked_task_reserves_one_node():
    both, small = nodes(2), make_job(100)
    running = start([small], both)
    finish(running[0])
    finish(running[-1])
    assert owners(start([make_job(cpu=8, priority=1), small], both)) == [small]


@pytest.mark.parametrize("field", ["expectedTaskDuration", "taskTimeout"])
def test_only_tasks_that_should_end_before_a_wide_one_can_start_overtake_it(field):
    node = nodes()
    start([make_job(cpu=6, **{field: "1h"})], node)
    wide, long, unknown, short = (
        make_job(cpu=8, **{field: "1h"}),
        make_job(**{field: "31m"}),
        make_job(),
        make_job(9, **{field: "29m"}),
    )
    assert owners(start([wide, long, unknown, short], node, now=1800)) == [short, short]


def test_a_long_task_takes_what_the_waiting_one_leaves():
    node = nodes()
    start([make_job(cpu=5, taskTimeout="1h")], node)
    wide, long = make_job(cpu=7, taskTimeout="1h"), make_job(9, taskTimeout="9h")
    assert owners(start([wide, long], node)) == [long]


def test_learned_times_take_the_place_of_a_guess():
    node, learner = nodes(), make_job(20, parallelism=3, expectedTaskDuration="9h")
    for booking in start([learner], node):
        finish(booking)
    start([make_job(cpu=6, taskTimeout="1h")], node)
    assert owners(start([make_job(cpu=8, priority=1, taskTimeout="1h"), learner], node)) == [learner] * 2


def test_estimates_that_are_too_low_cannot_starve_a_wide_task():
    node = nodes()
    running = start([make_job(cpu=4, expectedTaskDuration="1h")], node)
    jobs = wide, _ = make_job(cpu=8, expectedTaskDuration="1h"), make_job(2, cpu=2, expectedTaskDuration="1m")
    running += start(jobs, node)
    liars = make_job(1000, expectedTaskDuration="1s")
    for hour, booking in enumerate(running[:-1], start=1):
        finish(booking)
        assert start([*jobs, liars], node, now=hour * 3600) == []
    finish(running[-1])
    assert owners(start([*jobs, liars], node, now=9 * 3600)) == [wide]


def test_a_job_with_no_estimate_waits_for_one_generation_though_others_have_estimates():
    node, small = nodes(), make_job(100, taskTimeout="9h")
    finish(start([small], node)[0])
    assert start([make_job(cpu=8, priority=1), make_job(100, taskTimeout="1s")], node) == []


def test_gpus_are_never_shared_and_come_back():
    node, job = nodes(gpu=4), make_job(3, gpu=2)
    first, second = start([job], node)
    assert (first.gpus, second.gpus) == ((0, 1), (2, 3))
    finish(first)
    assert start([job], node)[0].gpus == (0, 1)


def test_a_booking_comes_back_exactly_once():
    (node,) = nodes()
    first, _ = start([make_job(2, cpu=3)], [node])
    node.release(first)
    node.release(first)
    assert node.free.cpu == 5000


def test_a_retry_waits_for_its_grown_memory():
    node, job = nodes(), make_job(3, memory="6Gi", retries=1, retryMemoryFactor=4)
    first, second = start([job], node)
    finish(first, exit_code=137)
    assert start([job], node) == []
    finish(second)
    assert [(booking.index, booking.request.memory) for booking in start([job], node)] == [(0, 16 * GIB)]


job_fields = st.fixed_dictionaries(
    {
        "count": st.integers(1, 12),
        "cpu": st.sampled_from(["500m", 1, 3, 8]),
        "memory": st.sampled_from([None, "1Gi", "7Gi", "16Gi"]),
        "gpu": st.integers(0, 2),
        "priority": st.integers(0, 2),
        "retries": st.integers(0, 2),
        "retryMemoryFactor": st.sampled_from([1, 3]),
        "expectedTaskDuration": st.sampled_from([None, "1s", "1h"]),
    }
).flatmap(lambda fields: st.sampled_from([{}, {"parallelism": 2}, {"schedulingPolicy": "InOrder"}]).map(fields.__or__))


@given(st.lists(job_fields, min_size=1, max_size=8), st.integers(1, 3), st.integers())
def test_nothing_is_overbooked_and_every_index_ends_exactly_once(specs, node_count, seed):
    chance, pool = random.Random(seed), nodes(node_count, gpu=2)
    to_come, jobs, running, ended, order = [make_job(**fields) for fields in specs], [], [], set(), {}
    while to_come or running:
        if to_come and (not running or chance.random() < 0.3):
            jobs.append(to_come.pop(0))
        else:
            booking = running.pop(chance.randrange(len(running)))
            finish(booking, exit_code=int(chance.random() < 0.3))
            if booking.index not in owner(booking).ready:
                ended.add((owner(booking), booking.index))
        for booking in start(jobs, pool):
            assert (owner(booking), booking.index) not in ended
            order.setdefault(owner(booking), []).append(booking.index)
            running.append(booking)
        for node in pool:
            here = [booking for booking in running if booking.slice is node]
            assert Resources(*map(sum, zip((0, 0, 0), *(each.request for each in here), strict=True))).fits(node.size)
            gpus = [gpu for booking in here for gpu in booking.gpus]
            assert len(set(gpus)) == len(gpus) == sum(booking.request.gpu for booking in here)
        assert all(owners(running).count(job) <= job.snapshot(ANY_POOL).max_running for job in jobs)
    assert len(ended) == sum(job.ledger.total for job in jobs)
    assert all(job.over and not job.ledger.succeeded & job.ledger.failed for job in jobs)
    assert all(order[job] == sorted(order[job]) for job in jobs if job.spec.in_order)
    assert all(node.booked == Resources() for node in pool)
