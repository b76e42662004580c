"""Says what `poolkeeper down` leaves unfinished, and what goes on running and costing in a cloud."""

from collections.abc import Iterator, Sequence

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.cli.job_report import format_cost
from poolkeeper.cli.text import plural, printable
from poolkeeper.client import JobView, connect, pool_faults
from poolkeeper.client.pools import pool_of
from poolkeeper.controller.cluster import Body
from poolkeeper.controller.readiness import abbreviate_names
from poolkeeper.home import Home
from poolkeeper.kube.listing import list_objects

_WHAT_CLOUDS_DO = (
    "A cloud runs the tasks that it has been given, and no others. Until the next `up`, nothing enforces maxCost.",
    "To end that work now: poolkeeper up, poolkeeper cancel JOB, and then poolkeeper down",
)


async def describe(home: Home) -> list[str]:
    if not (home.control_plane.exists() and home.kubeconfig.exists()):
        return []
    try:
        async with connect(kubeconfig=str(home.kubeconfig)) as client:
            connection = client.access.connection
            pools = [body async for body in list_objects(connection, names.POOL_KIND, None)]
            jobs = [JobView(body) async for body in list_objects(connection, names.JOB_KIND, None)]
    except Problem:
        return ["If you have cloud pools, their nodes may still run. To see: poolkeeper up, and then poolkeeper down"]
    return list(_lines(pools, [job for job in jobs if not job.has_ended or _is_being_deleted(job.body)]))


def _lines(pools: Sequence[Body], unfinished: Sequence[JobView]) -> Iterator[str]:
    if unfinished:
        job_names = abbreviate_names([_full_name(job.body) for job in unfinished])
        yield f"Unfinished, to go on after the next `up`: {job_names}"
    cloud_pools = [pool for pool in pools if pool["spec"].keys() & {"azure", "google"}]
    busy = [line for pool in cloud_pools if (line := _cloud_work(pool, unfinished))]
    if busy:
        yield from (*busy, *_WHAT_CLOUDS_DO)
    elif cloud_pools:
        yield "Nothing runs in a cloud"


def _cloud_work(pool: Body, unfinished: Sequence[JobView]) -> str | None:
    meta = pool["metadata"]
    parsed = pool_of(pool)
    spec = parsed.spec
    status = parsed.status
    nodes = status.nodes or PoolNodes()
    count = nodes.spot.billed + nodes.dedicated.billed
    jobs = [
        job.name
        for job in unfinished
        if job.body["metadata"]["namespace"] == meta["namespace"] and meta["name"] in job.pool_names
    ]
    if not (count or status.applied_demand or jobs):
        return None
    line = f"Pool {_full_name(pool)} has {count} {plural('node', count)} on {spec.backend.title()}"
    prices = spec.prices
    if count and prices:
        hourly = nodes.spot.billed * prices.spot + nodes.dedicated.billed * prices.dedicated
        line += f", at {format_cost(hourly)} an hour"
    elif count:
        line += ", at an unknown price"
    if jobs and not _is_being_deleted(pool):
        line += f", and may start up to {spec.node_limit} for {abbreviate_names(jobs)}"
    if spec.azure and spec.min_nodes:
        line += f". It keeps its minNodes of {spec.min_nodes} for good"
    if fault := pool_faults.fault_of(pool):
        line += f". The operator can't stop its work until this is mended: {printable(fault)}"
    return line


def _is_being_deleted(body: Body) -> bool:
    return "deletionTimestamp" in body["metadata"]


def _full_name(body: Body) -> str:
    meta = body["metadata"]
    return str(meta["name"]) if meta["namespace"] == "default" else f"{meta['namespace']}/{meta['name']}"
