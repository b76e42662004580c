"""The tasks that other clients, such as Nextflow, have in a pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from poolkeeper.api.units import UNLIMITED, Resources
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.client import Amount, JobSummary


@dataclass
class OtherWork:
    """Sums up the demand that other clients' Batch jobs put on a pool."""

    # The unfinished tasks that fit a node, and the nodes that those tasks would fill.
    tasks: int = 0
    nodes: float = 0.0
    running: int = 0
    # The nodes for the tasks that are known to be able to run now.
    needed_nodes: float = 0.0
    queued_cores: float = 0.0
    booked: Resources = field(default_factory=Resources)
    too_large_by_job: dict[str, int] = field(default_factory=dict)

    def add(self, queued: Amount, running: Amount, has_dependencies: bool, node: Resources, slots: int) -> None:
        if not (pending := queued.tasks + running.tasks):
            return
        size = (queued.slots + running.slots) / pending
        # Tasks of one size leave over what doesn't divide a node. A mix of sizes is taken to fill it.
        per_node = max(1, slots // size if size.is_integer() else slots / size)
        self.tasks += pending
        self.running += running.tasks
        self.nodes += pending / per_node
        # Azure counts a task that waits for another as active, perhaps for ever. Only the formula can tell them apart.
        self.needed_nodes += (running.tasks if has_dependencies else pending) / per_node
        if not has_dependencies:
            self.queued_cores += queued.slots / slots * node.cores
        used = (0 if whole == UNLIMITED else math.ceil(whole * running.slots / slots) for whole in node)
        self.booked = self.booked.plus(Resources(*used))


async def read_other_work(api: Api, jobs: Sequence[JobSummary], node: Resources, slots: int) -> OtherWork:
    work = OtherWork()

    async def read(job: JobSummary) -> None:
        if (counts := await api.client.count_tasks(job.id)) is None:
            return
        queued = counts.queued
        # A task larger than a node may hide in the mean at first, but shows as the others finish.
        if queued.slots > queued.tasks * slots:
            sizes = await api.client.list_queued_slots(job.id)
            fitting = [size for size in sizes if size <= slots]
            queued = Amount(len(fitting), sum(fitting))
            if len(fitting) < len(sizes):
                work.too_large_by_job[job.id] = len(sizes) - len(fitting)
        work.add(queued, counts.running, job.has_dependencies, node, slots)

    await run_concurrently(map(read, jobs))
    return work
