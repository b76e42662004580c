"""Brings a pool to its targets, as far as quota and capacity allow."""

from poolkeeper.sandbox.azure import nodes
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import NodeRecord, PoolRecord, now
from poolkeeper.sandbox.azure.wire import Json, ServiceError

_MOST_COMMUNICATING_NODES = 100


def require_steady(pool: PoolRecord) -> None:
    if pool.allocation_state != "steady":
        raise ServiceError(409, "PoolBeingResized", f"The pool is {pool.allocation_state}.")


def start(account: Account, pool: PoolRecord, dedicated: int, low_priority: int, deallocation: str) -> None:
    pool.target_dedicated = dedicated
    pool.target_low_priority = low_priority
    pool.resize_errors = []
    pool.enter_allocation("resizing")
    dead_first = account.behaviour.scale_in_takes_first == "dead"
    for is_dedicated in (True, False):
        staying = sorted(_staying(pool, is_dedicated), key=lambda node: (len(node.tasks), node.dead != dead_first))
        surplus = max(0, len(staying) - pool.target(is_dedicated))
        for node in staying[:surplus]:
            nodes.mark_deleting(node, deallocation)
        _grow(account, pool, is_dedicated)


def stop(account: Account, pool: PoolRecord) -> None:
    pool.enter_allocation("stopping")
    for node in pool.nodes.values():
        if node.leaving_since and any(not task.stop_reason for task in node.tasks):
            node.leaving_since = None
            node.state_changed_at = now()
    account.may_schedule.set()


def advance(account: Account, pool: PoolRecord) -> None:
    if pool.allocation_state == "steady":
        return
    if pool.allocation_state == "stopping":
        errors = [_error("ResizeStopped", "A user stopped the resize.")]
    else:
        errors = [error for is_dedicated in (True, False) if (error := _grow(account, pool, is_dedicated))]
        waits_for_capacity = any(error["code"] == "AllocationTimedout" for error in errors)
        if waits_for_capacity and account.since(pool.allocation_changed_at) < pool.resize_timeout:
            return
        # A resize ends when its nodes are allocated, which is well before they can run a task.
        if any(node.phase == "creating" for node in pool.nodes.values()):
            return
    if account.settled(pool.allocation_changed_at) and not any(node.leaving_since for node in pool.nodes.values()):
        pool.resize_errors = errors
        out_of_quota = any("Quota" in error["code"] for error in errors)
        pool.stalled = out_of_quota and pool.formula is not None and account.behaviour.stalls_after_quota_error
        pool.enter_allocation("steady")


def _staying(pool: PoolRecord, dedicated: bool) -> list[NodeRecord]:
    return [node for node in pool.nodes_of(dedicated) if not node.leaving_since]


def _grow(account: Account, pool: PoolRecord, dedicated: bool) -> Json | None:
    """Add the nodes that quota and capacity allow. Return the error that the resize would end with now, if any."""
    missing = pool.target(dedicated) - len(_staying(pool, dedicated))
    if missing <= 0:
        return None
    if not dedicated and "ephemeralOSDiskSettings" in pool.body["virtualMachineConfiguration"].get("osDisk", {}):
        return _error("AllocationFailed", "Spot nodes can't have an ephemeral OS disk.")
    quota = nodes.spare_quota(account, pool, dedicated)
    capacity = missing if dedicated else nodes.spare_capacity(account, pool)
    if pool.body.get("enableInterNodeCommunication"):
        capacity = min(capacity, _MOST_COMMUNICATING_NODES - len(pool.nodes))
    for _ in range(int(min(missing, quota, capacity))):
        nodes.add(account, pool, dedicated)
    if capacity < min(missing, quota):
        return _error("AllocationTimedout", "The target was not reached within the resize timeout.")
    if quota < missing:
        code = "AccountCoreQuotaReached" if dedicated else account.behaviour.spot_quota_code
        return _error(code, "The account has no core quota left.")
    return None


def _error(code: str, message: str) -> Json:
    return {"code": code, "message": message}
