"""Broken scripts and broken VMs on Google, where a wave can't be changed once it is sent."""

import random
from collections import Counter

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, on_virtual_time

EIGHT_SLOTS = {"maxNodes": 2, "node": {"cpu": 4}}


def about_a_minute(run):
    return random.Random(run.index).uniform(30, 90)


async def wave_sizes(fate, **fields):
    async with Rig("google") as rig:
        rig.tasks.fate = fate
        # With a waveDuration, the first wave is sized by the job's guess.
        rig.pool(**EIGHT_SLOTS, google={"waveDuration": "1h"})
        await rig.ended(rig.job(count=300, expectedTaskDuration="1s", **fields))
        return [len(job.wave.indexes) for job in rig.cloud.jobs.values()]


@pytest.mark.parametrize("seconds", [lambda _: 1, about_a_minute], ids=["at once", "after a while"])
@pytest.mark.parametrize("guess", [{}, {"expectedTaskDuration": "1m"}], ids=["untimed", "timed"])
@on_virtual_time
async def test_a_broken_script_stops_early(seconds, guess):
    async with Rig("google") as rig:
        rig.tasks.fate = lambda run: TryOutcome(seconds(run), 1)
        rig.pool(**EIGHT_SLOTS)
        job = rig.job(count=300, retries=2, maxFailedTasks=0, **guess)
        await rig.shows(job, "Failed", "MaxFailedTasksExceeded")
        await rig.leaves_nothing()
        assert len(rig.tasks.runs) <= 48


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [({}, [300]), ({"maxFailedTasks": 300}, [300]), ({"maxFailedTasks": 0}, [16, 284])],
)
@on_virtual_time
async def test_a_healthy_job_pays_one_short_wave_and_only_if_failures_can_stop_it(fields, sizes):
    assert await wave_sizes(lambda _: TryOutcome(1), **fields) == sizes


@on_virtual_time
async def test_the_failures_that_a_job_tolerates_are_not_spread_over_many_boots():
    assert await wave_sizes(lambda _: TryOutcome(1, 1), maxFailedTasks=99) == [100]


@on_virtual_time
async def test_a_vm_that_fails_everything_costs_a_task_one_try_at_most():
    async with Rig("google") as rig:
        rig.tasks.fate = lambda run: TryOutcome(0.1, 1) if run.vm == "vm-0" else TryOutcome(60)
        rig.pool(maxNodes=4, node={"cpu": 1})
        await rig.succeeded(rig.job(count=24, retries=1, expectedTaskDuration="1m"))
        lost = Counter(run.index for run in rig.tasks.runs if run.exit_code)
        assert len(lost) > 12 and set(lost.values()) == {1}
