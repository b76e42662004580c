"""Jobs with long lists of `items`. benchmarks/long_lists.py measures the whole operator."""

import gc
import threading
import tracemalloc

from poolkeeper.backends.provider import Context
from poolkeeper.controller.manager import Manager
from poolkeeper.jobs import output_folders
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings
from poolkeeper.simulation.cluster import MemoryCluster
from tests.support.cluster import condition, eventually
from tests.support.rig import JOB, Rig, on_virtual_time

COUNT = 20_000


def items():
    return [f"é{index:05}" for index in range(COUNT)]


@on_virtual_time
async def test_a_queued_job_keeps_little_more_than_the_text_of_its_items():
    async with Rig("google") as rig:
        await rig.shows(rig.job("first"), "Admitted", "PoolNotFound")
        tracemalloc.start()
        try:
            job = rig.job(items=items())
            await rig.shows(job, "Admitted", "PoolNotFound")
            rig.edit(job, items=items(), priority=1)
            await rig.until(lambda: rig.status(job)["observedGeneration"] == 2)
            rig.wipe()
            gc.collect()
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert kept < 16 * COUNT
        assert list(rig.manager.known[job.uid].job.task.inputs.items.items) == items()


async def test_many_items_are_checked_off_the_event_loop(monkeypatch):
    """On real time, since virtual time has no threads."""
    threads, check = set(), output_folders.check

    def noting_check(*arguments):
        threads.add(threading.current_thread())
        check(*arguments)

    monkeypatch.setattr(output_folders, "check", noting_check)
    context = Context(Settings.model_construct(), Pace())
    cluster = MemoryCluster(context.clock)
    manager = Manager(cluster, context, {})
    cluster.watch(manager)
    spec = {"pool": "pool", "command": ["true"], "items": [*items(), "é00000"], "outputs": "results/{item}"}
    job = cluster.create(JOB, "default", "job", spec)
    failed = await eventually(lambda: condition(cluster.objects[job].get("status", {}), "Failed"))
    await manager.stop()
    assert f"tasks 0 and {COUNT} would share" in failed["message"]
    assert threads and threading.current_thread() not in threads
