"""Reads what Azure says of a pool."""

from collections.abc import Collection

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.api.pool_status import LastEvaluation, NodeCounts, PoolNodes
from poolkeeper.backends.azure.wire import Json, describe, epoch, seconds

_USABLE = ("idle", "running")
_BOOTING = ("creating", "starting", "waitingforstarttask", "rebooting", "reimaging", "upgradingos")
BROKEN = ("unusable", "starttaskfailed", "unknown")
_RESULTS_LIMIT = 2048
_NAMED_NODES = 5
_CAPACITIES = ("Dedicated", "LowPriority")


def nodes(counts: Json) -> PoolNodes:
    return PoolNodes(spot=_counts(counts.get("lowPriority")), dedicated=_counts(counts.get("dedicated")))


def _counts(by_state: Json | None) -> NodeCounts:
    counts = {state.lower(): count for state, count in (by_state or {}).items()}

    def total(*states: str) -> int:
        return sum(counts.get(state, 0) for state in states)

    return NodeCounts(
        usable=total(*_USABLE),
        booting=total(*_BOOTING),
        draining=total("leavingpool", "offline"),
        preempted=total("preempted"),
        unusable=total(*BROKEN),
    )


def is_steady(pool: Json) -> bool:
    return bool(pool["allocationState"].lower() == "steady")


def is_empty(pool: Json) -> bool:
    sizes = ("currentDedicatedNodes", "currentLowPriorityNodes", "targetDedicatedNodes", "targetLowPriorityNodes")
    return is_steady(pool) and not any(map(pool.get, sizes))


def allocation_changed_at(pool: Json) -> float:
    return epoch(pool.get("allocationStateTransitionTime")) or 0.0


def formula(pool: Json) -> str | None:
    return pool.get("autoScaleFormula") if pool.get("enableAutoScale") else None


def same_formula(one: str | None, other: str | None) -> bool:
    """Azure may give a formula back without the space around it, or with other line ends."""
    if one is None or other is None:
        return False
    return one == other or one.strip().splitlines() == other.strip().splitlines()


def scales_by(pool: Json, wanted: str, interval: str) -> bool:
    return same_formula(formula(pool), wanted) and seconds(pool["autoScaleEvaluationInterval"]) == seconds(interval)


def has_stalled(pool: Json, since: float) -> bool:
    """Whether, from `since` until now, the formula hasn't run or Azure has done nothing to reach its targets."""
    run = pool.get("autoScaleRun") or {}
    short = any(pool.get(f"current{name}Nodes", 0) < pool.get(f"target{name}Nodes", 0) for name in _CAPACITIES)
    neglected = (epoch(run.get("timestamp")) or 0.0) < since or (short and not run.get("error"))
    return is_steady(pool) and allocation_changed_at(pool) < since and neglected


def target_nodes(pool: Json) -> int:
    return int(pool.get("targetDedicatedNodes", 0) + pool.get("targetLowPriorityNodes", 0))


def evaluation(run: Json) -> LastEvaluation:
    return LastEvaluation(
        time=run.get("timestamp"),
        results=run.get("results", "")[:_RESULTS_LIMIT] or None,
        error=describe(run["error"])[:_RESULTS_LIMIT] if run.get("error") else None,
    )


def resize_conditions(pool: Json) -> dict[ConditionType, Cause]:
    conditions = {}
    for error in pool.get("resizeErrors") or []:
        code = error.get("code", "").lower()
        if "quota" in code:
            message = f"{describe(error)} Raise the account's quota, or lower maxNodes."
            conditions[ConditionType.QUOTA_BLOCKED] = Cause(Reason.QUOTA_EXCEEDED, message)
        elif code != "resizestopped":
            message = f"{describe(error)} Try another vmSize, or a spot fallback."
            conditions[ConditionType.CAPACITY_SHORT] = Cause(Reason.ALLOCATION_FAILED, message)
    return conditions


def name_nodes(node_ids: Collection[str]) -> str:
    more = f" and {len(node_ids) - _NAMED_NODES} more" if len(node_ids) > _NAMED_NODES else ""
    return ", ".join(sorted(node_ids)[:_NAMED_NODES]) + more


def why_broken(node: Json) -> Cause:
    if node["state"].lower() == "starttaskfailed":
        run = node.get("startTaskInfo", {})
        cause = describe(run["failureInfo"]) if run.get("failureInfo") else "no cause given"
        return Cause(Reason.START_TASK_FAILED, f"the start task failed with exit code {run.get('exitCode')}: {cause}")
    errors = "; ".join(map(describe, node.get("errors") or [])) or "Azure gives no cause"
    return Cause(Reason.NODES_UNUSABLE, f"nodes are {node['state'].lower()}: {errors}")
