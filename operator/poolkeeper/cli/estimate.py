"""Estimates how long a job takes in one pool and what it costs, for `poolkeeper submit --dry-run`."""

import math
from typing import NamedTuple

from poolkeeper.api.job import JobSpec
from poolkeeper.api.units import format_duration
from poolkeeper.cli.job_report import format_cost
from poolkeeper.cli.text import plural
from poolkeeper.jobs import cost
from poolkeeper.jobs.cost import NodeTime
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.planning.pace import Pace


class Estimate(NamedTuple):
    """What a job takes if it has the pool to itself, its tasks take equally long, and no node is preempted."""

    nodes: int
    seconds: float
    node_seconds: float


def estimate(pool: Pool, job: JobSpec, tasks: int, task_seconds: float) -> Estimate:
    """A task must fit a node."""
    pace = Pace()
    share = cost.share_of_node(job.resources.request, pool.node)
    # The margin keeps a third of a node from counting as a little more.
    tasks_a_node = math.floor(1 / share + 1e-9)
    at_once = min(tasks, tasks_a_node * pool.spec.node_limit, 1 if job.in_order else job.parallelism or tasks)
    nodes = math.ceil(at_once / tasks_a_node)
    rounds = math.ceil(tasks / at_once)
    working = rounds * task_seconds
    if pool.traits.billing is Billing.TRIES:
        return Estimate(nodes, working, tasks * task_seconds * share)
    boots = pace.boot_in(pool.status)
    idle = 0.0
    if pool.spec.google:
        boots *= min(rounds, math.ceil(working / (pool.spec.google.wave_duration or pace.wave)))
    else:
        idle = pool.spec.scale_down_after + pace.evaluation / 2
    # The last round may need fewer nodes.
    nodes_at_the_end = math.ceil((tasks - (rounds - 1) * at_once) / tasks_a_node)
    unneeded = (nodes - nodes_at_the_end) * task_seconds
    return Estimate(nodes, boots + working, nodes * (boots + working + idle) - unneeded)


def describe(pool: Pool, job: JobSpec, tasks: int) -> str:
    request = job.resources.request
    if not request.fits(pool.node):
        return f"A task doesn't fit the present nodes of pool {pool.name}: {request.excess_over(pool.node)}"
    task_seconds = job.expected_task_duration or job.task_timeout
    if task_seconds is None:
        return "For an estimate of its time and cost, add --expected-task-duration"
    found = estimate(pool, job, tasks, task_seconds)
    basis = "" if job.expected_task_duration else ", which is its time limit"
    nodes = f"{found.nodes} {plural('node', found.nodes)}"
    seconds = round(found.seconds) if found.seconds < 600 else 60 * round(found.seconds / 60)
    line = f"If each task takes {format_duration(task_seconds)}{basis}, it takes about {format_duration(seconds)}"
    line += f" on {nodes} of pool {pool.name}"
    limits = []
    if job.finish_within and found.seconds > job.finish_within:
        limits.append("It would miss its deadline")
    if pool.spec.prices:
        amount = cost.cost_of(pool.spec, NodeTime.of(found.node_seconds, pool.spec.on_spot))
        line += f", and costs about {format_cost(amount)}"
        if job.max_cost and amount > job.max_cost:
            limits.append("It would stop at its --max-cost")
        if pool.spec.on_spot:
            dedicated = cost.cost_of(pool.spec, NodeTime(dedicated=found.node_seconds))
            line += f" on spot nodes, or {format_cost(dedicated)} on dedicated ones"
    elif pool.traits.boots:
        line += ", whose prices are not known"
    return ". ".join([line, "Preemptions and other jobs add to that", *limits])
