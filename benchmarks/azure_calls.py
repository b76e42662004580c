"""Counts the calls that a job of 10,000 tasks costs on the Azure emulator."""

import asyncio

from benchmarks.harness import cluster, operator
from benchmarks.report import print_table

POLL = ("list_pools", "list_pool_node_counts", "list_jobs", "get_job_task_counts")


async def main():
    async with cluster() as kube, operator(kube):
        azure = kube.sandbox.azure
        azure.behaviour.run_commands, azure.behaviour.task_seconds = False, 2
        await kube.pool("azure", node={"cpu": 8}, maxNodes=100, azure={"vmSize": "Standard_D8ds_v5"})
        await kube.job(count=10_000)
        await kube.succeeded(patience=600)
        beyond = {name: count for name, count in azure.calls.items() if name not in POLL}
        rows = [*sorted(beyond.items()), ("Beyond the poll", sum(beyond.values())), ("Polls", azure.calls[POLL[0]])]
        print_table(["Call", "Count"], rows)


if __name__ == "__main__":
    asyncio.run(main())
