"""A job is restored from before a rerun, with the real SDKs against the emulators."""

import pytest

from poolkeeper.controller.ledger_store import read_inline
from tests.support.cluster import JOB, eventually

pytestmark = pytest.mark.long


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_a_lost_run_is_ended_and_counts_for_nothing_in_the_next_with_its_number(kube, operator, tasks, backend):
    tasks.open()
    await kube.pool(backend)
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=3)
    await kube.succeeded()
    backup = await kube.get(JOB, "job")
    (tasks.folder / "gate").unlink()
    await kube.edit(JOB, "job", rerun=1, rerunOptions={"rerun": 1, "indexes": "0,1"})
    await eventually(lambda: len(tasks.indexes) == 5)
    await operator.kill()
    await kube.force_delete(JOB, "job")
    await kube.restore([(JOB, backup)])
    await kube.edit(JOB, "job", rerun=1, rerunOptions={"rerun": 1, "indexes": "1"})
    await operator.start()
    await eventually(lambda: len(tasks.indexes) == 6)
    tasks.open()
    status = await kube.until(JOB, "job", lambda status: status.get("rerun") == 1 and "completionTime" in status)
    assert tasks.indexes == [0, 0, 1, 1, 1, 2]
    assert list(read_inline(status["ledger"], backup["metadata"]["uid"], 0).overwritten) == [0]
