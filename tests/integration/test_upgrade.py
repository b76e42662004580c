"""Each earlier release starts jobs on every backend and is killed. Today's operator finishes them."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from poolkeeper.backends.azure.pool_body import metadata
from tests.integration.azure_support import ADOPT
from tests.support.cluster import JOB, POOL, eventually

pytestmark = pytest.mark.long

RELEASES = ("d035fb1", "b04546f")
ROOT = Path(__file__).parents[2]
POOLS = ("local", "azure", "adopted", "google")
THEIR_FORMULA = "$TargetLowPriorityNodes = 0;"
# Two tasks run at a time, and each waits for the gate that its row names.
ROWS = [("a", "open"), ("b", "open"), ("c", "killed"), ("d", "upgraded"), ("e", "open"), ("f", "open")]
SHEET = {"configMapKeyRef": {"name": "sheet", "key": "rows.csv"}, "format": "CSV"}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    """The release's source and CRDs."""
    if not shutil.which("git"):
        pytest.skip("the released code is taken from the history, and git is not installed")
    archive = subprocess.run(["git", "-C", ROOT, "archive", request.param, "operator", "crds"], capture_output=True)
    if archive.returncode:
        pytest.skip(
            f"can't read commit {request.param}; a shallow clone needs git fetch --unshallow: {archive.stderr!r}"
        )
    folder = tmp_path / "release"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # The first asks for a longer page than Azure documents, which the emulator has since learned to refuse.
    account = folder / "operator/poolkeeper/backends/azure/account.py"
    account.write_text(re.sub(r"(?m)^_NODE_COUNTS_PAGE = \d+", "_NODE_COUNTS_PAGE = 10", account.read_text()))
    return folder


@pytest.fixture
async def released_operator(kube, operator, release):
    path = os.pathsep.join([str(release / "operator"), os.environ["PYTHONPATH"]])
    where = "import poolkeeper; print(poolkeeper.__file__)"
    assert str(release) in (await kube.run(sys.executable, "-P", "-c", where, env={"PYTHONPATH": path}))[1]
    await operator.stop()
    await kube.kubectl("replace", "-f", release / "crds")
    try:
        await operator.start(PYTHONPATH=path)
        yield operator
    finally:
        await kube.kubectl("replace", "-f", ROOT / "crds")


class Workload:
    """Three jobs in one pool: one finished, one with a retry to come, and one in mid-run."""

    def __init__(self, kube, tasks, pool):
        self.kube, self.tasks, self.pool = kube, tasks, pool
        self.finished, self.retrying, self.busy = (f"{pool}-{name}" for name in ("finished", "retrying", "busy"))

    async def _create(self, name, body, **fields):
        task = f"{name} ${{TASK_ITEM:-$TASK_INDEX}}.$TASK_ATTEMPT"
        script = f"{self.tasks.note(f'start {task}')}; {body}; {self.tasks.note(f'done {task}')}"
        await self.kube.job(name, script, pool=self.pool, **fields)

    def tries(self, word, job):
        lines = map(str.split, self.tasks.lines)
        return Counter(task for kind, name, task in lines if (kind, name) == (word, job))

    async def begin(self):
        kube, gate = self.kube, self.tasks.gate
        await self._create(self.finished, "true", count=2)
        fails_once = f"if [ $TASK_INDEX.$TASK_ATTEMPT = 1.1 ]; then {gate(self.retrying)}; exit 3; fi"
        await self._create(self.retrying, fails_once, count=2, retries=1)
        # A local task's result can't be learned while no operator runs, so there it waits for the new one.
        waits = gate("upgraded") if self.pool == "local" else gate("$TASK_ITEM_GATE")
        await self._create(self.busy, f"[ $TASK_ITEM_GATE = open ] || {waits}", itemsFrom=SHEET, parallelism=2)

        await kube.until(JOB, self.retrying, lambda status: (status["succeeded"], status["running"]) == (1, 1))
        await kube.edit(JOB, self.retrying, suspend=True)
        await kube.until(JOB, self.retrying, lambda status: True)
        self.tasks.open(self.retrying)
        await kube.until(JOB, self.retrying, lambda status: status.get("recentFailures") and not status["running"])
        await kube.until(JOB, self.busy, lambda status: (status["succeeded"], status["running"]) == (2, 2))
        await eventually(lambda: len(self.tries("start", self.busy)) == 4)
        self.finished_status = await kube.succeeded(self.finished)
        assert self.tries("start", self.retrying) == Counter(["0.1", "1.1"])

    async def finish(self):
        kube = self.kube
        await kube.edit(JOB, self.retrying, suspend=False)
        retried = await kube.succeeded(self.retrying)
        assert [(each["index"], each["exitCode"]) for each in retried["recentFailures"]] == [(1, 3)]
        assert self.tries("start", self.retrying) == Counter(["0.1", "1.1", "1.2"])

        assert (await kube.succeeded(self.busy))["succeededIndexes"] == "0-5"
        once = Counter(f"{item}.1" for item, _ in ROWS)
        assert self.tries("done", self.busy) == once
        assert self.tries("start", self.busy) == once + Counter(["c.1", "d.1"] if self.pool == "local" else [])

        status = await kube.status(JOB, self.finished)
        kept = self.finished_status.keys() - {"ledger"}
        assert {name: status.get(name) for name in kept} == {name: self.finished_status[name] for name in kept}
        assert self.tries("start", self.finished) == Counter(["0.1", "1.1"])


async def test_jobs_that_an_earlier_release_began_are_finished(other_client, released_operator, kube, tasks):
    azure, google, operator = kube.sandbox.azure, kube.sandbox.google, released_operator
    earlier_waves = set(google.jobs)
    await other_client.add_scaling_pool(THEIR_FORMULA, "PT10M", vmSize="Standard_D4ds_v5", taskSlotsPerNode=4)
    await kube.config_map("sheet", {"rows.csv": "name,gate\n" + "".join(f"{name},{gate}\n" for name, gate in ROWS)})
    for backend in ("local", "azure", "google"):
        await kube.pool(backend, name=backend, maxNodes=3)
    await kube.pool("azure", name="adopted", azure=ADOPT, prices={"spot": 0.05, "dedicated": 0.25})
    tasks.open("open")
    workloads = {pool: Workload(kube, tasks, pool) for pool in POOLS}
    await asyncio.gather(*(workload.begin() for workload in workloads.values()))
    spent = (await kube.until(POOL, "adopted", lambda status: status["cost"]["spend"]))["cost"]["spend"]
    batch_pools = dict(azure.pools)

    await operator.kill()
    tasks.open("killed")
    await kube.patch("configmaps", "sheet", {"data": {"rows.csv": "name,gate\nedited,open\n"}})
    await kube.kubectl("replace", "-f", ROOT / "crds")
    await operator.start()
    local = workloads["local"]
    await eventually(lambda: local.tries("start", local.busy).total() == 6)
    tasks.open("upgraded")
    await asyncio.gather(*(workload.finish() for workload in workloads.values()))
    assert azure.pools.keys() == batch_pools.keys()
    assert all(azure.pools[name] is pool for name, pool in batch_pools.items())
    assert (await kube.status(POOL, "adopted"))["cost"]["spend"] >= spent

    await kube.empty()
    assert (list(azure.pools), list(azure.jobs)) == (["pool"], [])
    adopted = azure.pools["pool"]
    assert (adopted.formula, adopted.interval, metadata(adopted.body)) == (THEIR_FORMULA, 600, {})
    assert all(google.jobs[name].has_ended for name in google.jobs.keys() - earlier_waves)
    assert not list((kube.sandbox.folder / "state" / "jobs").iterdir())

    async def only_the_users_sheet_is_left():
        return [each["metadata"]["name"] for each in await kube.list("configmaps")] == ["sheet"]

    await eventually(only_the_users_sheet_is_left)
