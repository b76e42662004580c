"""Each measurement beside its baseline, in one run. Name some to run only those."""

import asyncio
import os
import statistics
import sys
import time
import timeit
import tracemalloc

import psutil

from benchmarks import client
from benchmarks.harness import cluster, cpu_seconds, operator
from benchmarks.report import print_row, print_table
from poolkeeper.api.units import Resources
from poolkeeper.planning.placement import place
from poolkeeper.planning.slices import Slice
from poolkeeper.sandbox import programs
from poolkeeper.sandbox.service import Service
from tests.support.builders import ANY_POOL, end, make_job, snapshots
from tests.support.cluster import POOL, condition, eventually

WIDTH = os.cpu_count()
MIB = 2**20


def compare(work, ours, name, theirs, unit="s"):
    print_row([work, f"{ours:.3g} {unit}", f"{name}: {theirs:.3g} {unit}", f"{ours / theirs:.2f}"])


async def shell_seconds(command, path=""):
    started = time.monotonic()
    process = await asyncio.create_subprocess_shell(command, env=os.environ | {"PATH": f"{os.environ['PATH']}:{path}"})
    assert await process.wait() == 0
    return time.monotonic() - started


async def local_tasks(count=20_000, turns=5):
    """Medians of runs in turns, since either side can take twice as long from one minute to the next."""
    parallel = await programs.install(("parallel",))
    xargs_seconds = []
    our_seconds = []
    async with cluster() as kube, operator(kube):
        await kube.pool(node={"cpu": WIDTH}, minNodes=1, maxNodes=1)
        await kube.ready()
        for turn in range(turns):
            xargs_seconds.append(await shell_seconds(f"seq {count} | xargs -P {WIDTH} -n 1 true"))
            async with client.watch(kube) as changes:
                started = time.monotonic()
                await kube.job(f"job-{turn}", command=["true"], count=count)
                ended = await client.until_all(changes, 1, lambda status: status.get("phase") == "Succeeded")
            our_seconds.append(ended - started)
    ours = statistics.median(our_seconds)
    compare("20,000 local tasks", ours, "xargs", statistics.median(xargs_seconds))
    compare(
        "", ours, "GNU parallel", await shell_seconds(f"seq {count} | parallel --will-cite -j {WIDTH} true", parallel)
    )


async def start_and_idle(make_service, count, idle=60):
    """Seconds until every job has a status; then the share of a core, the writes and the MiB while idle."""
    async with cluster() as kube:
        await kube.pool(scaling={"mode": "Paused"})
        await client.in_parallel(lambda n: kube.job(f"job-{n}"), range(count))
        service = make_service(kube.sandbox)
        try:
            async with client.watch(kube) as changes:
                started = time.monotonic()
                service.start()
                seconds = await client.until_all(changes, count, lambda status: "phase" in status) - started
            await asyncio.sleep(15)
            process = psutil.Process(service.process.pid)
            cpu, writes = cpu_seconds(process), await client.api_writes(kube)
            await asyncio.sleep(idle)
            usage = (cpu_seconds(process) - cpu) / idle * 100, await client.api_writes(kube) - writes
            memory = process.memory_info().rss / MIB
        finally:
            await service.stop(grace_seconds=3)
        started = time.monotonic()
        await client.in_parallel(lambda n: client.write_status(kube, f"job-{n}", "Running"), range(count))
        return seconds, *usage, memory, time.monotonic() - started


def plain_kopf(sandbox):
    argv = [sys.executable, "-m", "kopf", "run", "--all-namespaces", "--standalone", "benchmarks/plain_kopf.py"]
    return Service(argv, sandbox.folder / "kopf.log", os.environ | sandbox.env)


async def waiting_jobs(count=3000):
    ours = await start_and_idle(lambda sandbox: sandbox.operator(), count)
    theirs = await start_and_idle(plain_kopf, count)
    compare("Start until 3,000 waiting jobs have a status", ours[0], "plain kopf", theirs[0])
    compare("", ours[0], "bare status writes", ours[4])
    compare(f"Idle with them ({ours[2]} API writes in a minute)", ours[1], "plain kopf", theirs[1], "% of a core")
    compare("", ours[3], "plain kopf", theirs[3], "MiB")


async def first_task(repeats=40):
    bare, ours = [], []
    async with cluster() as kube:
        async with client.watch(kube) as changes:
            await asyncio.gather(kube.job("opens-the-watch", pool="absent"), anext(changes))
            for n in range(repeats):
                started = time.monotonic()
                await asyncio.gather(kube.job(f"bare-{n}", pool="absent"), anext(changes))
                bare.append(time.monotonic() - started)
                await asyncio.sleep(0.2)
        async with operator(kube):
            await kube.pool(minNodes=1)
            await kube.ready()
            for n in range(repeats):
                await asyncio.sleep(0.5)
                mark, started = kube.sandbox.folder / f"mark-{n}", time.time()
                await kube.job(f"job-{n}", command=["sh", "-c", f"date +%s.%N > {mark}"])
                await asyncio.sleep(0.2)
                await kube.succeeded(f"job-{n}")
                ours.append(float(mark.read_text()) - started)
    medians = [statistics.median(times) * 1000 for times in (ours, bare)]
    compare("Apply until the first task runs, median", medians[0], "create and watch event", medians[1], "ms")


async def commands(jobs=20, repeats=9):
    async def median_seconds(*words):
        times = []
        for _ in range(repeats):
            started = time.monotonic()
            code, output = await kube.run(*words)
            assert code == 0, output
            times.append(time.monotonic() - started)
        return statistics.median(times)

    async with cluster() as kube, operator(kube):
        await kube.pool()
        for number in range(jobs):
            await kube.job(f"job-{number}", count=24)
            await kube.succeeded(f"job-{number}")
        here = f"-n {kube.name}"
        for ours, theirs in (
            ("--help", "--help"),
            (f"list {here}", f"get ajob {here}"),
            (f"status job-0 {here}", f"get ajob job-0 {here}"),
        ):
            seconds = await median_seconds("poolkeeper", *ours.split())
            compare(
                f"poolkeeper {ours.split()[0]}", seconds, "kubectl", await median_seconds("kubectl", *theirs.split())
            )


def blocked_pass(count):
    node = Slice(0, Resources(8000))
    next(place(snapshots(make_job(cpu=7)), [node], 0))
    jobs = snapshots(*(make_job(cpu=2 + n % 6) for n in range(count)))
    return min(timeit.repeat(lambda: list(place(jobs, [node], 0)), number=1, repeat=9)) * 1000


def large_job(count):
    """KiB that the queued job takes, and seconds to place and record all its tasks."""
    tracemalloc.start()
    resident = psutil.Process().memory_info().rss
    jobs = [make_job(count) for _ in range(2000)]
    snapshots(*jobs)
    # The bitmaps are native, and invisible to tracemalloc.
    size = max(tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss - resident) / len(jobs) / 1024
    tracemalloc.stop()
    job, node, started = jobs[0], Slice(0, Resources(64_000)), time.process_time()
    while not job.over:
        for assignment, bookings in place(snapshots(job), [node], 0):
            job.assign(ANY_POOL, assignment)
            for booking in bookings:
                node.release(booking)
                end(job, booking.index)
    return size, time.process_time() - started, jobs


async def growth():
    compare("One admission pass, 10,000 blocked jobs", blocked_pass(10_000), "1,000", blocked_pass(1000), "ms")
    small, large = large_job(100_000), large_job(1_000_000)
    compare("Placing and recording 1,000,000 tasks", large[1], "100,000", small[1])
    compare("Memory of that job while queued", large[0], "100,000", small[0], "KiB")


# For each of 30 pools of 20 cores: how many jobs, their cores, seconds and priority.
KUEUE_CLASSES = ((350, 1, 0.2, 50), (100, 5, 0.5, 100), (50, 20, 1.0, 200))


async def kueue_shape(pools=30):
    mix = sorted((n / kind[0], kind) for kind in KUEUE_CLASSES for n in range(kind[0]))
    jobs = [(f"job-{pool}-{n}", f"pool-{pool}", *kind[1:]) for n, (_, kind) in enumerate(mix) for pool in range(pools)]

    async def create(kube, name, pool, cores, seconds, priority):
        await kube.job(name, pool=pool, command=["sleep", str(seconds)], resources={"cpu": cores}, priority=priority)

    async def bare_job(job):
        await create(kube, *job)
        for phase in ("Running", "Succeeded"):
            await client.write_status(kube, job[0], phase)

    async with cluster() as kube:
        started = time.monotonic()
        await client.in_parallel(bare_job, jobs)
        bare = time.monotonic() - started
    async with cluster() as kube, operator(kube):
        for pool in range(pools):
            await kube.pool(name=f"pool-{pool}", node={"cpu": 20}, minNodes=1, maxNodes=1)
        async with client.watch(kube) as changes:
            started = time.monotonic()
            finished = client.until_all(changes, len(jobs), lambda status: status.get("phase") == "Succeeded")
            ended, _ = await asyncio.gather(finished, client.in_parallel(lambda job: create(kube, *job), jobs))
    own_time = sum(count * cores * seconds for count, cores, seconds, _ in KUEUE_CLASSES) / 20
    compare(
        "15,000 jobs on 30 pools", ended - started, "bare client" if bare > own_time else "tasks", max(bare, own_time)
    )


async def many_pools(count=500, seconds=60):
    """At the clouds' own pace. One pool in five has a job running."""
    async with cluster(speedup=1) as kube, operator(kube) as process:
        clouds = {"azure": kube.sandbox.azure, "google": kube.sandbox.google}
        clouds["azure"].behaviour.pool_quota = count
        for cloud in clouds.values():
            cloud.behaviour.run_commands, cloud.behaviour.task_seconds, cloud.behaviour.boot_seconds = False, 3600, 1
        await client.in_parallel(lambda n: kube.pool(list(clouds)[n % 2], name=f"pool-{n}"), range(count))
        await client.in_parallel(lambda n: kube.job(f"job-{n}", pool=f"pool-{n}", count=8), range(count // 5))

        async def settled():
            await asyncio.sleep(3)
            statuses = [body.get("status", {}) for body in await kube.list(POOL)]
            ready = all(condition(status, "Ready").get("status") == "True" for status in statuses)
            return ready and sum(status["supply"] == 8 for status in statuses) == count // 5

        await eventually(settled, patience=600)
        await asyncio.sleep(20)
        for cloud in clouds.values():
            cloud.calls.clear()
        cpu = cpu_seconds(process)
        await asyncio.sleep(seconds)
        calls = ", ".join(f"{name} {cloud.calls.total() * 60 / seconds:.0f}" for name, cloud in clouds.items())
        usage = f"{(cpu_seconds(process) - cpu) / seconds:.1%} of a core, {process.memory_info().rss / MIB:.0f} MiB"
        print_row(["500 cloud pools, 100 of them busy", usage, f"calls a minute: {calls}", ""])


async def main(chosen):
    print_table(["Work", "poolkeeper", "Baseline", "Ratio"], [])
    for measure in (local_tasks, waiting_jobs, first_task, commands, growth, kueue_shape, many_pools):
        if measure.__name__ in chosen or not chosen:
            await measure()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
