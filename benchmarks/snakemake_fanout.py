"""A Snakemake fan-out of one-line shell jobs: beside the local executor, and on the Google emulator."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from google.cloud import batch_v1

from benchmarks.harness import cluster, operator
from benchmarks.report import print_table
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.google_key import key_credentials
from poolkeeper.planning.pace import Pace
from poolkeeper.sandbox.google.vm_group import INSTANCE_IDS
from poolkeeper.settings import Settings
from tests.support.cluster import JOB, eventually
from tests.support.storage import storage_for

JOBS, ROUNDS, CORES = 1000, 3, 2
CORES_A_VM, MOST_VMS = 4, 10
SNAKEFILE = f"""
rule all:
    input: expand("out/{{n}}.txt", n=range({JOBS}))
rule one:
    output: "out/{{n}}.txt"
    resources: mem_mb=100, disk_mb=100
    shell: "echo {{wildcards.n}} >{{output}}"
"""
# Snakemake's default solver and its limit of 100 jobs a second would both slow the local executor, and flatter us.
FASTEST = ["--scheduler", "greedy", "--max-jobs-per-timespan", "1000000/1s"]


def on_pool(kube, name):
    ours = ["--executor", "poolkeeper", "--poolkeeper-pool", name, "--poolkeeper-namespace", kube.name]
    return [*ours, "--jobs", "unlimited"]


async def seconds_of(kube, parent, flags):
    """From Snakemake's start to its exit."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "Snakefile").write_text(SNAKEFILE)
    started = time.monotonic()
    place = ["--snakefile", folder / "Snakefile", "--directory", folder]
    code, output = await kube.run(sys.executable, "-m", "snakemake", *place, *FASTEST, *flags)
    seconds = time.monotonic() - started
    assert code == 0, output[-3000:]
    assert all((folder / f"out/{n}.txt").read_text() == f"{n}\n" for n in range(JOBS))
    return seconds


async def beside_the_local_executor():
    async with cluster() as kube, operator(kube):
        await kube.pool(node={"cpu": CORES, "memory": "8Gi"}, maxNodes=1)
        await kube.ready()
        ways = {"Snakemake's local executor": ["--cores", CORES], "poolkeeper, a local pool": on_pool(kube, "pool")}
        times = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, flags in ways.items():
                times[name].append(await seconds_of(kube, kube.sandbox.folder, flags))
    baseline = statistics.median(times["Snakemake's local executor"])
    rows = [
        [name, ", ".join(f"{each:.1f}" for each in runs), f"{statistics.median(runs) / baseline:.2f}"]
        for name, runs in times.items()
    ]
    print_table([f"{JOBS} jobs, {CORES} at a time", "Seconds", "Ratio of medians"], rows)
    print(f"Load average: {os.getloadavg()[0]:.1f}\n")


async def with_poolkeeper(kube):
    storage = storage_for("google", kube)
    storage.folder.mkdir(parents=True)
    async with operator(kube):
        await kube.pool("google", storage=storage.spec, maxNodes=MOST_VMS)
        await kube.ready()
        await seconds_of(kube, storage.folder, [*on_pool(kube, "pool"), "--poolkeeper-mount", storage.folder])
    return len(await kube.list(JOB))


async def one_batch_job_a_task(kube):
    google = kube.sandbox.google
    google.behaviour.run_commands = False
    settings = Settings(google_batch_endpoint=google.batch_endpoint, cloud_ca_file=kube.sandbox.certificate.cert_file)
    project = Project("my-project", "europe-west4", key_credentials(google.key_json), settings, Pace())
    task = {"runnables": [{"script": {"text": "true"}}], "compute_resource": {"cpu_milli": 1000}}
    machine = {"policy": {"machine_type": f"n2-standard-{CORES_A_VM}", "provisioning_model": "SPOT"}}
    job = batch_v1.Job(task_groups=[{"task_spec": task, "task_count": 1}], allocation_policy={"instances": [machine]})
    for number in range(JOBS):
        await project.client.create_job(parent=project.parent, job=job, job_id=f"job-{number}")
    await eventually(lambda: all(job.has_ended for job in google.jobs.values()), patience=600)
    await project.close()
    return ""


async def on_google():
    rows = []
    for name, run in {"poolkeeper": with_poolkeeper, "One Batch job a task": one_batch_job_a_task}.items():
        async with cluster() as kube:
            # The emulator numbers each VM that it makes.
            before = next(INSTANCE_IDS)
            array_jobs = await run(kube)
            rows.append([name, array_jobs, len(kube.sandbox.google.jobs), next(INSTANCE_IDS) - before - 1])
    print_table([f"{JOBS} jobs on the Google emulator", "ArrayJobs", "Batch jobs", "VM boots"], rows)


async def main():
    for part in (beside_the_local_executor, on_google):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            await part()


if __name__ == "__main__":
    asyncio.run(main())
