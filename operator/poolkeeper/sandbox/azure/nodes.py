"""Moves a node through its states: booting, preempted, broken and leaving the pool."""

import shutil
from collections.abc import Iterable

from poolkeeper.sandbox.azure import execution
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import NodeRecord, PoolRecord, now

_RESTORATION_SECONDS = 48 * 3600


def add(account: Account, pool: PoolRecord, dedicated: bool) -> None:
    node_id = f"tvmps_{account.chance.getrandbits(128):032x}_{'d' if dedicated else 'p'}"
    pool.nodes[node_id] = NodeRecord(node_id, pool, dedicated, account.folder / "nodes" / node_id)


def live_spot(pool: PoolRecord) -> list[NodeRecord]:
    return [node for node in pool.nodes.values() if not node.dedicated and not node.preempted_at]


def busiest(nodes: Iterable[NodeRecord], count: int | None) -> list[NodeRecord]:
    return sorted(nodes, key=lambda node: -len(node.tasks))[:count]


def preempt(account: Account, node: NodeRecord) -> None:
    node.enter("unusable" if account.behaviour.preempts_through_unusable else "preempted")
    node.preempted_at = now()
    execution.stop(node.tasks, "preempt")


def break_down(node: NodeRecord, state: str) -> None:
    node.enter(state)
    if state == "starttaskfailed":
        node.start_task_exit_code = 1
    execution.stop(node.tasks, "preempt")


def mark_deleting(node: NodeRecord, deallocation: str) -> None:
    if not node.leaving_since:
        node.leaving_since = node.state_changed_at = now()
    if deallocation != "taskcompletion":
        execution.stop(node.tasks, "terminate" if deallocation == "terminate" else "requeue")


def spare_capacity(account: Account, pool: PoolRecord) -> float:
    """Return how many more spot nodes the pool can have. The number is negative if it has too many."""
    capacity = account.behaviour.spot_capacity
    return float("inf") if capacity is None else capacity - len(live_spot(pool))


def spare_quota(account: Account, pool: PoolRecord, dedicated: bool) -> int:
    """Return how many more nodes of this pool's size fit in the account's core quota."""
    behaviour = account.behaviour
    used_cores = 0
    for other in account.pools.values():
        counted = sum(behaviour.preempted_hold_quota or not node.preempted_at for node in other.nodes_of(dedicated))
        used_cores += other.cores * counted
    quota = behaviour.dedicated_core_quota if dedicated else behaviour.spot_core_quota
    return (quota - used_cores) // pool.cores


def advance(account: Account, pool: PoolRecord) -> None:
    if (spare := spare_capacity(account, pool)) < 0:
        for node in busiest(live_spot(pool), int(-spare)):
            preempt(account, node)
    for node in list(pool.nodes.values()):
        if node.leaving_since:
            if not node.tasks and account.settled(node.leaving_since):
                del pool.nodes[node.id]
                shutil.rmtree(node.folder, ignore_errors=True)
        elif node.preempted_at:
            _advance_preempted(account, node, account.since(node.preempted_at))
        elif node.phase != "ready" and not node.dead:
            _boot(account, node)
        elif node.usable and _is_full(account, node):
            break_down(node, "unusable")


def _is_full(account: Account, node: NodeRecord) -> bool:
    limit = account.behaviour.disk_holds_tasks
    return limit is not None and sum(until > now() for until in node.leftovers) > limit


def _advance_preempted(account: Account, node: NodeRecord, seconds_gone: float) -> None:
    behaviour = account.behaviour
    if node.phase != "preempted":
        if account.settled(node.state_changed_at):
            node.enter("preempted")
    elif (
        behaviour.restores_preempted
        and not node.tasks
        and behaviour.boot_seconds <= seconds_gone < _RESTORATION_SECONDS
        and spare_capacity(account, node.pool) > 0
        and (behaviour.preempted_hold_quota or spare_quota(account, node.pool, dedicated=False) > 0)
    ):
        shutil.rmtree(node.folder, ignore_errors=True)
        node.preempted_at = node.start_task_exit_code = None
        node.booted_at = now()
        node.leftovers = []
        node.enter("creating")


def _boot(account: Account, node: NodeRecord) -> None:
    elapsed = account.since(node.booted_at)
    boot_time = account.behaviour.boot_seconds
    start_task = node.pool.body.get("startTask")
    if elapsed >= boot_time:
        fails = account.behaviour.start_task_fails
        node.start_task_exit_code = int(fails) if start_task else None
        if start_task and fails and start_task.get("waitForSuccess", True):
            node.enter("starttaskfailed")
        else:
            node.enter("ready")
        account.may_schedule.set()
    elif node.phase == "creating" and elapsed >= boot_time * 0.4:
        node.enter("starting")
    elif node.phase == "starting" and start_task and elapsed >= boot_time * 0.8:
        node.enter("waitingforstarttask")
