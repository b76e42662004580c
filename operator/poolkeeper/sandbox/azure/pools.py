"""Creates, updates, resizes and deletes pools, for both the Batch API and Resource Manager."""

from poolkeeper.sandbox.azure import autoscale, nodes, resizing, validation
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import PoolRecord
from poolkeeper.sandbox.azure.wire import Json, ServiceError, invalid, wrong_state

_TARGETS = ("targetDedicatedNodes", "targetLowPriorityNodes")
_ALWAYS_UPDATABLE = {"startTask", "applicationPackageReferences", "metadata"}
UPDATABLE = _ALWAYS_UPDATABLE | {
    *("displayName", "vmSize", "enableInterNodeCommunication", "virtualMachineConfiguration", "taskSlotsPerNode"),
    *("taskSchedulingPolicy", "networkConfiguration", "userAccounts", "mountConfiguration", "upgradePolicy"),
}


def require_active(pool: PoolRecord) -> None:
    if pool.state == "deleting":
        raise ServiceError(409, "PoolBeingDeleted", "The pool is being deleted.")


def create(account: Account, body: Json) -> PoolRecord:
    validation.check_pool(body)
    if existing := account.pools.get(body["id"]):
        require_active(existing)
        raise ServiceError(409, "PoolExists", "The pool already exists.")
    if len(account.pools) >= account.behaviour.pool_quota:
        raise ServiceError(409, "PoolQuotaReached", "The account has no pool quota left.")
    pool = PoolRecord(body=body)
    has_targets = any(name in body for name in _TARGETS)
    if body.get("enableAutoScale"):
        if has_targets:
            raise ServiceError(400, "InvalidAutoScalingSettings", "A pool with autoscale can't set targets.")
        autoscale.enable(account, pool, body)
        pool.autoscale_enabled_at = 0  # creating a pool doesn't count towards the rate limit on enabling autoscale
    elif "autoScaleFormula" in body:
        raise ServiceError(400, "InvalidAutoScalingSettings", "A formula needs enableAutoScale.")
    elif has_targets:
        resize(account, pool, body)
    account.pools[pool.id] = pool
    return pool


def update(pool: PoolRecord, changes: Json) -> None:
    for name in changes:
        if name not in UPDATABLE:
            raise invalid(name, "It can't be updated.")
        if name not in _ALWAYS_UPDATABLE and (pool.nodes or pool.target_dedicated or pool.target_low_priority):
            raise wrong_state(f"{name} can be updated only while the pool is empty.")
    validation.check_pool(pool.body | changes)
    pool.body |= changes


def resize(account: Account, pool: PoolRecord, body: Json) -> None:
    dedicated, low_priority = (validation.integer(body, name, 0, 0) for name in _TARGETS)
    deallocation = validation.deallocation_option(body)
    timeout = validation.resize_timeout(body)
    if pool.formula is not None:
        raise wrong_state("A pool with autoscale can't be resized.")
    resizing.require_steady(pool)
    pool.resize_timeout = timeout
    empty = not (pool.nodes or dedicated or low_priority or pool.target_dedicated or pool.target_low_priority)
    if not empty or account.behaviour.empty_resize_clears_errors:
        resizing.start(account, pool, dedicated, low_priority, deallocation)


def delete(pool: PoolRecord) -> None:
    pool.enter("deleting")
    for node in pool.nodes.values():
        nodes.mark_deleting(node, "requeue")


def advance(account: Account, pool: PoolRecord) -> None:
    nodes.advance(account, pool)
    if pool.state == "active":
        autoscale.advance(account, pool)
        resizing.advance(account, pool)
    elif not pool.nodes and account.settled(pool.state_changed_at):
        del account.pools[pool.id]
