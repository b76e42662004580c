"""Jobs and pools for the deciding code, with no cluster."""

import itertools
from dataclasses import replace

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import NodeCounts, PoolNodes, PoolStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.backends.vms import node_size
from poolkeeper.jobs.indexes import first
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.ledger import Ledger
from poolkeeper.jobs.pool import Pool, stated_node
from poolkeeper.jobs.snapshot import Assignment
from poolkeeper.jobs.task import Inputs
from poolkeeper.jobs.task_events import Ended, Outcome
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.packing import Packing
from tests.support.cluster import pool_spec

_arrivals = itertools.count()


def make_pool(backend="local", **fields):
    spec = PoolSpec.model_validate(pool_spec(backend, **fields))
    node = (stated_node if backend == "local" else node_size)(spec, Resources(4000, 8 * 2**30))
    uid = "11111111-2222-3333-4444-555555555555"
    return Pool("default", "pool", uid, spec, node, PoolStatus(), PROVIDERS[backend].traits(spec))


# Every pool from `make_pool` has one uid, so the helpers below serve them all.
ANY_POOL = make_pool()


def make_job(count=1, cpu=1, memory=None, gpu=0, created=0.0, items=None, **fields):
    tasks = {"items": items} if items else {"count": count}
    resources = {"cpu": cpu, "memory": memory, "gpu": gpu}
    spec = JobSpec.model_validate({"pool": "pool", "command": ["true"], "resources": resources} | tasks | fields)
    arrival = next(_arrivals)
    ledger = Ledger(2, f"00000000-0000-0000-0000-{arrival:012}", created, arrival, total=len(items) if items else count)
    job = Job("default", f"job-{arrival}", spec, ledger)
    job.set_inputs(Inputs(items=items and Items(items)))
    return job


def make_task(env=None, **fields):
    """`env` holds the variables as they have been read."""
    task = make_job(env=[{"name": name, "value": value} for name, value in (env or {}).items()], **fields).task
    return replace(task, inputs=replace(task.inputs, env=env or {}))


def snapshots(*jobs):
    return [job.snapshot(ANY_POOL) for job in jobs]


def report(job, *task_events):
    for task_event in task_events:
        job.apply_event(ANY_POOL, task_event, 0.0)


def take(job, count=1):
    """Claims the first tasks that are ready, and returns their indexes."""
    tasks = first(job.ready, count)
    job.assign(ANY_POOL, Assignment(job.ref, tasks))
    return list(tasks)


def end(job, index, exit_code=0, seconds=1.0):
    outcome = Outcome.ERROR if exit_code else Outcome.SUCCEEDED
    job.apply_event(ANY_POOL, Ended(index, job.ledger.failures.get(index) + 1, outcome, seconds, exit_code), 0.0)


def observed(pool, dedicated=0, spot=0, **fields):
    nodes = PoolNodes(spot=NodeCounts(usable=spot), dedicated=NodeCounts(usable=dedicated))
    return Observation(Packing(pool.node), nodes, **fields)
