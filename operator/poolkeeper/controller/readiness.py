"""Puts a pool's state into words: why it isn't ready, and why its jobs wait."""

from collections.abc import Sequence

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.queue_waits import QueueWait

_TRANSIENT = (Reason.CLOUD_UNAVAILABLE, Reason.KUBERNETES_UNAVAILABLE)
# A transient error is shown only once a call has failed this many times in a row.
_FAILURES_BEFORE_SHOWN = 3
_NAMES_SHOWN = 5
_SHORTEST_WAIT_SHOWN = 60.0
_WAYS_AHEAD = "to start sooner, raise the job's priority or the pool's maxNodes"


def is_persistent(cause: Cause, failures: int) -> bool:
    return cause.reason not in _TRANSIENT or failures >= _FAILURES_BEFORE_SHOWN


def abbreviate_names(job_names: Sequence[str]) -> str:
    return ", ".join(job_names[:_NAMES_SHOWN]) + (", ..." if len(job_names) > _NAMES_SHOWN else "")


def cleanup_blocked(cause: Cause) -> Cause:
    abandon = f"leave behind whatever remains with the annotation {names.ABANDON_ANNOTATION}=true"
    if cause.reason is Reason.SECRET_NOT_FOUND:
        advice = (
            "if the namespace is being deleted, the Secret can't be created again, "
            f"so {abandon}, and run poolkeeper orphans"
        )
    else:
        advice = f"fix that and the deletion goes on, or {abandon}"
    return Cause(cause.reason, f"{cause.message}; {advice}")


def why_deleting(jobs_under_way: Sequence[str]) -> Cause:
    if not jobs_under_way:
        return Cause(Reason.DELETING, "the pool is being released")
    message = f"deletion waits for running jobs: {abbreviate_names(jobs_under_way)}; delete them to hurry it"
    return Cause(Reason.WAITING_FOR_JOBS, message)


def not_ready(pool_name: str, problem: Cause | None) -> Cause:
    because = f": {problem.reason}: {problem.message}" if problem else " yet"
    return Cause(Reason.POOL_NOT_READY, f"pool {pool_name} is not ready{because}")


def why_jobs_wait(
    tracked: TrackedPool, seen: Observation | None, target: Target | None, problem: Cause | None
) -> Cause:
    pool = tracked.pool
    name = tracked.ref.name
    if tracked.leaving:
        return Cause(Reason.POOL_DELETING, f"pool {name} is being deleted, and starts no new jobs")
    if pool is None or seen is None or target is None or problem:
        return not_ready(name, problem)
    nodes = seen.nodes
    mode = pool.spec.scaling.mode
    if pool.only_watches or (mode != "Active" and not nodes.usable):
        return Cause(Reason.POOL_PAUSED, f"pool {name} has scaling.mode {mode}; set it to Active")
    if target.stalled:
        return Cause(Reason.POOL_STALLED, f"no rule of pool {name} lets it grow; see its Stalled condition")
    if tracked.holds(ConditionType.QUOTA_BLOCKED) and not nodes.usable:
        return Cause(Reason.WAITING_FOR_QUOTA, f"pool {name} is short of quota; see its QuotaBlocked condition")
    if tracked.holds(ConditionType.NODES_UNHEALTHY) and not nodes.usable:
        return Cause(Reason.POOL_UNHEALTHY, f"the nodes of pool {name} fail; see its NodesUnhealthy condition")
    if seen.spot_missing and not (nodes.usable or nodes.booting):
        advice = "if that lasts, the cloud has none to give, so set the pool's spot.fallback or name more pools"
        if pool.spec.spot.fallback == "ForDeadlines":
            advice = "it buys dedicated nodes only when a job's deadline (finishWithin) needs them"
        elif pool.spec.spot.fallback == "WhenShort":
            advice = "it buys dedicated nodes after spot.fallbackAfter"
        return Cause(Reason.POOL_BOOTING, f"pool {name} is waiting for spot nodes, and none is starting; {advice}")
    if not nodes.usable or nodes.booting:
        return Cause(Reason.POOL_BOOTING, f"pool {name} is waiting for nodes")
    return Cause(Reason.POOL_FULL, f"pool {name} has no room for a task of this job yet; {_WAYS_AHEAD}")


def behind_other_job(pool_name: str, wait: QueueWait) -> Cause:
    message = f"pool {pool_name} is full, and this job waits behind job {wait.behind}"
    if wait.seconds is not None and wait.seconds >= _SHORTEST_WAIT_SHOWN:
        message += f", for about {_roughly(wait.seconds)}"
    return Cause(Reason.POOL_FULL, f"{message}; {_WAYS_AHEAD}")


def _roughly(seconds: float) -> str:
    """Round coarsely, since each change of the text is a write to the job's status."""
    if seconds < 90 * 60:
        minutes = min((2, 5, 10, 20, 30, 45, 60, 90), key=lambda minutes: abs(minutes * 60 - seconds))
        return f"{minutes} minutes"
    return f"{round(seconds / 3600)} hours"
