"""Says why a pool can't act on what a command has just asked of it."""

import contextlib

from poolkeeper.api import names
from poolkeeper.api.conditions import ConditionType, Problem, Reason
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.controller.cluster import Body

_NO_FAULTS = (Reason.WAITING_FOR_JOBS, Reason.DELETING)


def fault_of(pool: Body) -> str | None:
    conditions = {condition["type"]: condition for condition in pool.get("status", {}).get("conditions", [])}
    for kind, status in ((ConditionType.CLEANUP_BLOCKED, "True"), (ConditionType.READY, "False")):
        found = conditions.get(kind)
        if found and found["status"] == status and found["reason"] not in _NO_FAULTS:
            return f"{found['reason']}: {found.get('message', '')}"
    return None


async def why_tasks_may_go_on(session: Session, job: JobView) -> str | None:
    """Why a cancelled job's tasks may not end yet, if one of its cloud pools has a fault."""
    for name in job.pool_names:
        with contextlib.suppress(Problem):
            pool = await session.read(names.POOL_KIND, name)
            if pool["spec"].keys() & {"azure", "google"} and (fault := fault_of(pool)):
                return f"its tasks may go on running and costing until pool {name} works again: {fault}"
    return None
