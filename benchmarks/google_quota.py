"""Twenty arrays against a quota a quarter of their total, on the Google emulator at 300 times real speed."""

import asyncio
import heapq
import random
import time
from functools import partial

from google.cloud import batch_v1

from benchmarks.harness import cluster, cpu_seconds, operator
from benchmarks.report import print_row, print_table
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.google_key import key_credentials
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings
from tests.support.cluster import JOB, eventually

CORES_A_VM, CORES_A_TASK = 8, 2
_chance = random.Random(1)
# Task counts and seconds, which stand for 20 to 60 minutes.
MIXED = [(_chance.choice([8, 12, 24, 48, 96]), round(_chance.uniform(4, 12), 2)) for _ in range(20)]
EVEN = [(count, 8) for count, _ in MIXED]
QUOTA = sum(count for count, _ in MIXED) * CORES_A_TASK // 4 // CORES_A_VM * CORES_A_VM


def work_over_quota(arrays):
    return sum(count * seconds for count, seconds in arrays) * CORES_A_TASK / QUOTA


def oldest_first_without_overhead(arrays):
    lanes = [0.0] * (QUOTA // CORES_A_TASK)
    for count, seconds in arrays:
        for _ in range(count):
            heapq.heapreplace(lanes, lanes[0] + seconds)
    return max(lanes)


async def with_poolkeeper(kube, arrays):
    async with operator(kube):
        settings = {"machineType": f"n2-standard-{CORES_A_VM}"}
        await kube.pool("google", google=settings, node={"cpu": CORES_A_VM}, maxNodes=1000)
        await kube.ready()
        started = time.monotonic()
        for number, (count, seconds) in enumerate(arrays):
            env = [{"name": "EMULATED_SECONDS", "value": str(seconds)}]
            await kube.job(f"array-{number}", count=count, env=env, resources={"cpu": CORES_A_TASK})
        for number in range(len(arrays)):
            await kube.succeeded(f"array-{number}", patience=600)
        return time.monotonic() - started


async def directly(kube, arrays, policy=None):
    google = kube.sandbox.google
    settings = Settings(google_batch_endpoint=google.batch_endpoint, cloud_ca_file=kube.sandbox.certificate.cert_file)
    project = Project("my-project", "europe-west4", key_credentials(google.key_json), settings, Pace())
    started = time.monotonic()
    for number, (count, seconds) in enumerate(arrays):
        task = {
            "runnables": [{"script": {"text": "true"}}],
            "compute_resource": {"cpu_milli": CORES_A_TASK * 1000},
            "environment": {"variables": {"EMULATED_SECONDS": str(seconds)}},
        }
        machine = {"policy": {"machine_type": f"n2-standard-{CORES_A_VM}", "provisioning_model": "SPOT"}}
        job = batch_v1.Job(
            task_groups=[{"task_spec": task, "task_count": count} | (policy or {})],
            allocation_policy={"instances": [machine]},
        )
        await project.client.create_job(parent=project.parent, job=job, job_id=f"array-{number}")
    await eventually(lambda: all(job.has_ended for job in google.jobs.values()), patience=3600)
    await project.close()
    return time.monotonic() - started


async def row(name, run, arrays, quota_check="Queued"):
    async with cluster() as kube:
        google = kube.sandbox.google
        google.behaviour.quotas["N2_CPUS"], google.behaviour.run_commands = QUOTA, False
        google.behaviour.quota_check = quota_check
        seconds = await run(kube, arrays)
        failed = sum(job.state.name == "FAILED" for job in google.jobs.values())
        return [name, f"{seconds / work_over_quota(arrays):.2f}", google.quota_events, len(google.jobs), failed]


async def following_cost():
    """Operator CPU for each poll of a 100,000-task job, in which tasks keep finishing."""
    async with cluster(speedup=5) as kube, operator(kube) as process:
        google = kube.sandbox.google
        google.behaviour.run_commands, google.behaviour.task_seconds, google.behaviour.boot_seconds = False, 2, 0
        await kube.pool("google", google={"machineType": "n2-standard-16"}, node={"cpu": 16}, maxNodes=313)
        await kube.job(count=100_000, expectedTaskDuration="1s")
        await kube.until(JOB, "job", lambda status: status["succeeded"] > 50_000, patience=600)
        cpu, polls = cpu_seconds(process), google.calls["GetJob"]
        await kube.succeeded(patience=600)
        return (cpu_seconds(process) - cpu) / (google.calls["GetJob"] - polls)


async def main():
    print(f"Following a job of 100,000 tasks, second half: {await following_cost():.2f} s of CPU a poll.\n")
    in_order = partial(directly, policy={"scheduling_policy": "IN_ORDER", "parallelism": 1})
    header = ["Submitted by", "Time / (work / quota)", "Quota events", "Batch jobs", "Failed jobs"]
    ours = [
        await row(f"poolkeeper, {name}", with_poolkeeper, arrays) for name, arrays in (("even", EVEN), ("mixed", MIXED))
    ]
    print_table(header, ours)
    best = oldest_first_without_overhead(MIXED) / work_over_quota(MIXED)
    print_row(["Oldest first with no boot or poll, mixed (computed)", f"{best:.2f}", "", "", ""])
    baselines = [
        row("All at once, held in the queue, mixed", directly, MIXED),
        row("All at once, refused VMs, mixed", directly, MIXED, "CreatingVms"),
        row("IN_ORDER, mixed", in_order, MIXED),
    ]
    for finished in asyncio.as_completed(baselines):
        print_row(await finished)


if __name__ == "__main__":
    asyncio.run(main())
