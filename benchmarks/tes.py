"""`poolkeeper tes`: how well it gathers tasks, and how fast it answers polls."""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import psutil

from poolkeeper.jobs.indexes import parse_indexes
from poolkeeper.sandbox.google.vm_group import INSTANCE_IDS
from poolkeeper.sandbox.sandbox import open_sandbox
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.scenario import task_times
from poolkeeper.simulation.virtual_time import run_on_virtual_time
from poolkeeper.tes.gathering import MOST_TASKS, Backlog, Gathered, GatherTimes
from tests.support.cluster import JOB, Namespace, eventually
from tests.support.operator import Operator
from tests.support.rig import Rig
from tests.support.storage import storage_for
from tests.support.tes import shell_task, tes_server
from tests.support.tes_schema import FINAL

# At the sandbox's usual speed, the time that this machine takes to start a task would count as minutes.
_SPEEDUP = 20
_SAMPLES = 200
# The mean minutes and the memory of each stage. The memory differs, so stages never share a job.
_STAGES = [(5, "1Gi"), (20, "2Gi"), (10, "1500Mi"), (3, "500Mi")]
_BATCH = 10_000
_RESULT = b"0\n" + b"\0".join([b"executor", b"0", b"1", b"2", b"output", b"", b""])
_PRICES = {"spot": 0.04, "dedicated": 0.2}


@contextlib.asynccontextmanager
async def served_pool(backend, *flags, **pool_fields):
    with tempfile.TemporaryDirectory() as folder:
        async with open_sandbox(Path(folder), speedup=_SPEEDUP) as sandbox:
            operator = Operator(sandbox)
            await operator.start()
            try:
                kube = await Namespace(sandbox, "bench").open()
                await kube.pool(backend, storage=storage_for(backend, kube).spec, prices=_PRICES, **pool_fields)
                await kube.ready()
                async with tes_server(kube, Path(folder), "--pool", "pool", *flags, checks_replies=False) as server:
                    server.service.log.write_text("")
                    yield kube, server
                    server.service.log.write_text("")
            finally:
                await operator.stop()


async def create_all(server, count, task, clients=1):
    async def client(tasks):
        return [(await server.call("POST", "tasks", task))["id"] for _ in range(tasks)]

    return [
        task_id for ids in await asyncio.gather(*(client(count // clients) for _ in range(clients))) for task_id in ids
    ]


async def scatter():
    """A job for each task takes a Batch job and a boot for each, so it needs no run."""
    async with served_pool("google", maxNodes=10) as (kube, server):
        first_vm = next(INSTANCE_IDS)
        await create_all(server, 1000, shell_task(f"sleep {60 / _SPEEDUP}"))

        async def states():
            found = [task["state"] for task in (await server.list(page_size=1000))["tasks"]]
            return set(found) <= set(FINAL) and found

        assert set(await eventually(states, patience=1800, pause=2)) == {"COMPLETE"}
        google = kube.sandbox.google
        boots = next(INSTANCE_IDS) - first_vm - 1
        jobs = len(await kube.list(JOB))
        print(f"1,000 tasks: {jobs} ArrayJobs, {len(google.jobs)} Batch jobs, {boots} boots")


class Workflow:
    """An engine and a server on virtual time. The server's rule for gathering is the real one."""

    def __init__(self, rig, seed, gathers):
        self._rig = rig
        self._gathers = gathers
        self._seconds = [task_times(_SAMPLES, 60 * minutes, 0.5, (seed, minutes)) for minutes, _ in _STAGES]
        self._gathered = {}
        self._run_times = {}
        # By the job's uid: its stage, its samples, and the indexes that have been seen to succeed.
        self._jobs = {}
        self._open = []
        self._done = 0
        rig.tasks.fate = self._fate

    def _fate(self, run):
        stage, samples, _ = self._jobs[run.job_uid]
        return TryOutcome(self._seconds[stage][samples[run.index]])

    def _send(self, stage, sample):
        now = self._rig.clock.steady()
        if stage == len(_STAGES):
            self._done += 1
        elif self._gathers:
            self._gathered.setdefault(stage, Gathered(now, now)).add(sample, now)
        else:
            self._submit(stage, [sample])

    def _submit(self, stage, samples):
        fields = {"count": len(samples), "resources": {"cpu": 1, "memory": _STAGES[stage][1]}}
        if stage in self._run_times:
            fields["expectedTaskDuration"] = f"{self._run_times[stage]:.0f}s"
        job = self._rig.job(f"job-{len(self._jobs)}", owner="server", ttlSecondsAfterFinished=60, **fields)
        self._jobs[job.uid] = (stage, samples, set())
        self._open.append(job)

    def _poll(self):
        backlogs = [Backlog()] * len(_STAGES)
        for job in list(self._open):
            stage, samples, seen = self._jobs[job.uid]
            status = self._rig.status(job)
            for index in set(parse_indexes(status.get("succeededIndexes", ""))) - seen:
                seen.add(index)
                self._send(stage + 1, samples[index])
            if median := status.get("usage", {}).get("medianSeconds"):
                self._run_times[stage] = median
            unfinished = len(samples) - len(seen)
            queued, others = backlogs[stage]
            backlogs[stage] = Backlog(queued + unfinished - status.get("running", 0), others + unfinished)
            if not unfinished:
                self._open.remove(job)
        for stage, gathered in list(self._gathered.items()):
            if gathered.is_due(backlogs[stage], GatherTimes.after_pause(5), self._rig.clock.steady()):
                self._submit(stage, self._gathered.pop(stage).ids)

    async def run(self):
        began = self._rig.clock.steady()
        for sample in range(_SAMPLES):
            self._send(0, sample)
        while self._done < _SAMPLES:
            await asyncio.sleep(5)
            self._poll()
        return self._rig.clock.steady() - began


async def stages_once(nodes, seed, gathers):
    async with Rig("google", latency=0) as rig:
        rig.pool(maxNodes=nodes)
        seconds = await Workflow(rig, seed, gathers).run()
        await rig.until(lambda: not rig.cloud.vms)
        return rig.report.boots, seconds / 3600, rig.report.cost(*_PRICES.values())


def stages():
    for nodes in (10, 50, 200):
        for gathers in (False, True):
            boots, hours, cost = run_on_virtual_time(stages_once(nodes, 1, gathers))
            how = "gathered" if gathers else "a job for each task"
            print(f"{nodes} nodes, {how}: {boots} boots, {hours:.2f} h, cost {cost:.2f}", flush=True)


async def poll_all(server, ids, view, clients):
    waiting = deque(ids)
    seconds = []

    async def client():
        while waiting:
            began = time.perf_counter()
            await server.call("GET", f"tasks/{waiting.pop()}", view=view)
            seconds.append(time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    rate = len(ids) / (time.perf_counter() - began)
    slow = 1000 * statistics.quantiles(seconds, n=100)[-1]
    print(
        f"{view}, {clients} clients: {rate:.0f} a second, 99 % under {slow:.1f} ms, longest {max(seconds):.2f} s",
        flush=True,
    )


async def all_in_jobs(kube, count):
    return sum(job["spec"]["count"] for job in await kube.list(JOB)) == count


async def complete_without_commands(kube, server, count):
    """Takes tasks through ArrayJobs and the emulator. Running them would take hours, so their results are played."""
    behaviour = kube.sandbox.google.behaviour
    behaviour.run_commands, behaviour.task_seconds = False, 1
    folders = storage_for("google", kube).folder / ".poolkeeper/tes"
    held = set(folders.iterdir())
    played = set()

    async def play_results():
        """A job's folder appears before the job does, so its results are there before any task ends."""
        while True:
            for folder in set(folders.iterdir()) - held - played:
                played.add(folder)
                for index in range(min(count, MOST_TASKS)):
                    (folder / f"{index}.result").write_bytes(_RESULT)
            await asyncio.sleep(0.05)

    playing = asyncio.create_task(play_results())
    ids = await create_all(server, count, shell_task("#" * 2000), clients=8)
    for task_id in ids:
        await server.until(task_id, "COMPLETE", patience=1800)
    await eventually(lambda: not any(any(folder.glob("*.sh")) for folder in played), patience=600, pause=1)
    playing.cancel()


async def polls():
    """A failed call ends the run. A budget of 0 keeps the tasks live, in ArrayJobs that the server follows."""
    async with served_pool("google", maxNodes=50) as (kube, server):
        process = psutil.Process(server.service.process.pid)

        def print_memory(when):
            print(f"{when}: {process.memory_info().rss >> 20} MiB", flush=True)

        held = shell_task("#" * 2000, tags={"poolkeeper.dev/run": "held", "poolkeeper.dev/budget": "0"})
        ids = await create_all(server, 10_000, held, clients=8)
        for view, clients in (("MINIMAL", 1), ("MINIMAL", 8), ("FULL", 8)):
            await poll_all(server, ids, view, clients)
        await eventually(lambda: all_in_jobs(kube, len(ids)), patience=900, pause=1)
        print_memory("10,000 live tasks")
        for finished in range(_BATCH, 100_001, _BATCH):
            await complete_without_commands(kube, server, _BATCH)
            print_memory(f"and {finished:,} complete")


if __name__ == "__main__":
    runs = {"scatter": lambda: asyncio.run(scatter()), "stages": stages, "polls": lambda: asyncio.run(polls())}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=runs)
    only = parser.parse_args().only
    for name in [only] if only else runs:
        runs[name]()
