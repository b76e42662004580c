"""Real processes under the real loops, over a cluster in memory."""

import asyncio
import contextlib
import shutil
import threading

import pytest

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from poolkeeper.backends.local import processes
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.backends.local.provider import LocalProvider
from poolkeeper.backends.provider import Context
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Data
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.ledger_store import read_inline
from poolkeeper.controller.manager import Manager
from poolkeeper.jobs.task_events import Ended, Outcome
from poolkeeper.settings import Settings
from poolkeeper.simulation.cluster import MemoryCluster
from tests.support.cluster import condition, eventually, pool_spec
from tests.support.tasks import Tasks


class Bench:
    """One operator and its cluster."""

    def __init__(self, state_dir):
        self.context = Context(Settings(allow_local=True, state_dir=state_dir))
        self.cluster = MemoryCluster(Clock())
        self.manager = Manager(self.cluster, self.context, {"local": LocalProvider()})
        self.cluster.watch(self.manager)

    def pool(self, name="pool"):
        return self.cluster.create(names.POOL_KIND, "default", name, pool_spec("local"))

    def job(self, script, name="job", **fields):
        spec = {"pool": "pool", "command": ["sh", "-c", script]} | fields
        return self.cluster.create(names.JOB_KIND, "default", name, spec)

    def status(self, ref):
        return self.cluster.objects[ref].get("status", {})

    async def shows(self, ref, kind, reason):
        await eventually(lambda: condition(self.status(ref), kind).get("reason") == reason, lambda: self.status(ref))

    async def succeeded(self, job):
        await eventually(lambda: "completionTime" in self.status(job), lambda: self.status(job))
        assert self.status(job)["phase"] == "Succeeded", self.status(job)
        return self.status(job)

    async def delete(self, ref):
        self.cluster.begin_deletion(ref)
        await eventually(lambda: ref not in self.cluster.objects)


@pytest.fixture
async def start(tmp_path, caplog):
    """Starts an operator. All of them have one state folder."""
    async with contextlib.AsyncExitStack() as stack:

        def start():
            bench = Bench(tmp_path / "state")
            stack.push_async_callback(bench.manager.stop)
            return bench

        yield start
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def tasks(tmp_path):
    return Tasks(tmp_path)


async def test_pools_of_one_operator_share_the_state_folder_and_the_last_frees_it(start):
    first, second = start(), start()
    one, two = first.pool("one"), first.pool("two")
    for pool in (one, two):
        await first.shows(pool, "Ready", "Ready")
    await first.delete(one)
    waiting = second.pool()
    await second.shows(waiting, "Ready", "StateDirInUse")
    await first.delete(two)
    await second.shows(waiting, "Ready", "Ready")


async def test_a_second_operator_does_not_erase_the_first_ones_job(start, tasks):
    first, second = start(), start()
    first.pool()
    job = first.job(f"{tasks.note()}; {tasks.gate()}", count=1)
    await eventually(lambda: tasks.lines)
    with pytest.raises(Problem, match="another operator"):
        await LocalProvider().erase_kept(job.uid, second.context)
    assert not await LocalProvider().erase_kept("never-ran-here", second.context)
    tasks.open()
    await first.succeeded(job)
    await first.manager.stop()
    assert await LocalProvider().erase_kept(job.uid, second.context)
    third = start()
    await third.shows(third.pool(), "Ready", "Ready")


async def test_a_deletion_says_that_it_waits_for_the_state_folder_and_can_be_abandoned(start):
    first, second = start(), start()
    pool, job = first.pool(), first.job("true", count=1)
    await first.succeeded(job)
    await first.delete(pool)
    await second.shows(second.pool(), "Ready", "Ready")
    first.cluster.begin_deletion(job)
    await first.shows(job, "CleanupBlocked", "StateDirInUse")
    body = first.cluster.objects[job]
    first.cluster.store(
        job, body | {"metadata": body["metadata"] | {"annotations": {names.ABANDON_ANNOTATION: "true"}}}
    )
    await eventually(lambda: job not in first.cluster.objects)


STRAYS = {
    "own session": "setsid sh -c '{}'",
    "own session, silent": "setsid sh -c '{}' >/dev/null 2>&1",
    "own session, no variables": "env -i setsid sh -c '{}'",
    "own group, silent, no variables": "env -i timeout 60 sh -c '{}' >/dev/null 2>&1",
}


@pytest.mark.skipif(not all(map(shutil.which, ["flock", "setsid", "timeout"])), reason="the tasks need these programs")
async def test_no_process_of_a_failed_try_runs_beside_the_retry(start, tasks):
    bench, jobs = start(), []
    bench.pool()
    for number, stray in enumerate(STRAYS.values()):
        # Every process of a try holds the lock, and the first try fails once its stray is under way.
        body = stray.format(f"touch ready; {tasks.gate()}")
        first_try = f"{body} & until [ -e ready ]; do sleep 0.01; done; exit 1"
        script = f"exec 9>lock; flock -n 9 || exit 7; if [ $TASK_ATTEMPT = 1 ]; then {first_try}; fi"
        jobs.append(bench.job(script, f"job-{number}", count=1, retries=1))
    try:
        for job in jobs:
            await bench.succeeded(job)
    finally:
        tasks.open()


async def test_a_failure_ends_no_other_task_and_a_success_costs_no_search(start, tasks, monkeypatch):
    searched, end_try = [], processes.end_try
    monkeypatch.setattr(processes, "end_try", lambda *args: searched.append(args) or end_try(*args))
    bench = start()
    bench.pool()
    fails_once = f"[ $TASK_ATTEMPT = 2 ] && touch {tasks.folder}/gate"
    job = bench.job(f"if [ $TASK_INDEX = 3 ]; then {fails_once}; else {tasks.gate()}; fi", count=20, retries=1)
    assert [failure["index"] for failure in (await bench.succeeded(job))["recentFailures"]] == [3]
    assert len(searched) == 1


async def test_clearing_up_after_a_try_spares_the_files_of_its_retry(start, tasks, monkeypatch):
    retry_runs, drop_scratch, calls = threading.Event(), JobFolder.drop_scratch, []

    def drop_late(*args):
        # The first call comes before the first try, and the second after it.
        calls.append(args)
        if is_after_first_try := len(calls) == 2:
            retry_runs.wait(60)
        drop_scratch(*args)
        if is_after_first_try:
            tasks.open()

    monkeypatch.setattr(JobFolder, "drop_scratch", drop_late)
    bench = start()
    bench.pool()
    script = f'[ $TASK_ATTEMPT = 2 ] || exit 1; {tasks.note()}; {tasks.gate()}; touch "$TASK_OUTPUT/result"'
    job = bench.job(script, count=1, retries=1, outputs="out")
    await eventually(lambda: len(calls) >= 2)
    bench.job("true", "wakes-the-pool", count=1)
    await eventually(lambda: tasks.lines)
    retry_runs.set()
    await bench.succeeded(job)
    assert (bench.context.settings.state_dir / "storage/default/out/result").exists()


@pytest.mark.parametrize(
    "damage",
    [
        'rm -r "$HOME"',
        'rm -r "$HOME"; touch "$HOME"',
        'chmod 0 "$HOME"',
        "rm -r ../output",
        'rm -r "$(dirname "$HOME")"',
    ],
)
async def test_a_task_that_spoils_the_jobs_folders_fails_no_other(start, damage):
    bench = start()
    bench.pool()
    script = f"if [ $TASK_INDEX = 1 ]; then {damage}; else touch file && echo output; fi"
    job = bench.job(script, count=4, parallelism=1)
    assert not (await bench.succeeded(job)).get("recentFailures")
    folder = JobFolder(bench.context.settings.state_dir, job.uid)
    assert (folder.path / "output/0/3.1.log").read_text() == "output\n"
    assert {2, 3} <= {result.task for result in folder.results()}
    assert not [posted for posted in bench.cluster.events if posted.cause.reason == "StateDirUnwritable"]


async def test_results_wait_for_a_sheet_whose_size_was_never_saved_and_leftovers_do_not(start, tasks):
    bench = start()
    job = bench.job(tasks.note(), itemsFrom={"configMapKeyRef": {"name": "sheet", "key": "rows"}})
    folder = JobFolder(bench.context.settings.state_dir, job.uid)
    folder.record_result(Ended(0, 1, Outcome.SUCCEEDED, 1.0, 0))
    folder.close()
    leftover = await asyncio.create_subprocess_exec(shutil.which("sleep"), "60", env={processes.MARKER: job.uid})
    bench.pool()
    assert await leftover.wait() == -9
    bench.cluster.config_maps["default", "sheet"] = Data({}, {"rows": b"a\nb\n"})
    assert (await bench.succeeded(job))["succeeded"] == 2
    assert tasks.indexes == [1]


async def test_a_lost_run_counts_for_nothing_but_says_what_it_overwrote(start, tasks):
    def rerun(bench, job, body, indexes):
        spec = body["spec"] | {"rerun": 1, "rerunOptions": {"rerun": 1, "indexes": indexes}}
        bench.cluster.store(job, body | {"spec": spec, "metadata": body["metadata"] | {"generation": 2}})

    async def has_rerun(bench, job):
        await eventually(lambda: bench.status(job).get("rerun") == 1 and "completionTime" in bench.status(job))
        return bench.status(job)

    lost = start()
    lost.pool()
    job = lost.job(f"{tasks.note()}; echo said", count=3)
    await lost.succeeded(job)
    backup = lost.cluster.objects[job]
    rerun(lost, job, backup, "0,1")
    await has_rerun(lost, job)
    await lost.manager.stop()

    bench = start()
    copy = bench.cluster.create(job.kind, job.namespace, job.name, backup["spec"])
    rerun(bench, copy, bench.cluster.objects[copy] | {"status": backup["status"]}, "1")
    bench.pool()
    status = await has_rerun(bench, copy)
    assert tasks.indexes == [0, 0, 1, 1, 1, 2]
    assert list(read_inline(status["ledger"], copy.uid, 0).overwritten) == [0]
    logs = JobFolder(bench.context.settings.state_dir, job.uid).path.glob("output/rerun-1/0/*")
    assert [each.name for each in logs] == ["1.1.log"]


async def test_a_try_that_is_booked_goes_back_if_its_job_is_held_before_it_starts(start, tasks, monkeypatch):
    bench, saving, go_on = start(), asyncio.Event(), asyncio.Event()
    persist = PoolHost.persist

    async def persist_slowly(host, job):
        saving.set()
        await go_on.wait()
        await persist(host, job)

    monkeypatch.setattr(PoolHost, "persist", persist_slowly)
    pool, job = bench.pool(), bench.job(tasks.note(), count=1, resources={"cpu": 1})
    await saving.wait()
    body = bench.cluster.objects[pool]
    shrunk = body["spec"] | {"node": {"cpu": "500m"}}
    bench.cluster.store(pool, body | {"spec": shrunk, "metadata": body["metadata"] | {"generation": 2}})
    await bench.shows(job, "Admitted", "ExceedsNodeSize")
    go_on.set()
    await eventually(lambda: not read_inline(bench.status(job)["ledger"], job.uid, 0).shares[pool.uid].submitted)
    assert tasks.indexes == []
