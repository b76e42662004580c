"""`retryMemoryFactor` grows a task's memory only after failures that memory could explain."""

import pytest

from poolkeeper.jobs.memory_retries import memory_could_explain
from poolkeeper.jobs.task_events import Ended, Outcome
from tests.support.real_launcher import RealLauncher, storage_named
from tests.support.rig import Rig, clouds, on_virtual_time

GIB = 2**30


@clouds
@on_virtual_time
async def test_tasks_that_retry_together_each_book_what_their_own_failures_ask_for(backend, tmp_path):
    exit_codes = [[1, 1, 1], [137, 137, 137], [1, 134, 2], [137, 1, 137]]
    booked = {index: {} for index in range(len(exit_codes))}

    def plan(variables):
        index, attempt = int(variables["TASK_INDEX"]), int(variables["TASK_ATTEMPT"])
        booked[index][attempt] = int(variables["TASK_MEMORY"]) // GIB
        return 600, f"exit {[*exit_codes[index], 0][attempt - 1]}"

    async with Rig(backend) as rig:
        RealLauncher(rig, tmp_path, plan)
        rig.pool(storage=storage_named(rig, "work"))
        job = rig.job(count=4, retries=3, retryMemoryFactor=2, resources={"memory": "1Gi"}, checkpointEvery="1h")
        await rig.until(lambda: 3 in booked[2])
        await rig.restart()
        await rig.succeeded(job)
    assert [list(each.values()) for each in booked.values()] == [[1, 1, 1, 1], [1, 2, 4, 8], [1, 1, 2, 2], [1, 2, 2, 4]]


@pytest.mark.parametrize(
    ("outcome", "peak", "expected"),
    [
        (Outcome.OOM_KILLED, None, True),
        (Outcome.ERROR, GIB - 1000, True),
        (Outcome.ERROR, GIB // 2, False),
        (Outcome.TIMEOUT, GIB, False),
        (Outcome.STAGING_FAILED, None, False),
    ],
)
def test_memory_explains_a_kill_for_it_and_an_error_at_the_edge_of_the_booking(outcome, peak, expected):
    assert memory_could_explain(Ended(0, 1, outcome, exit_code=1, peak_memory=peak), booked=GIB) == expected
