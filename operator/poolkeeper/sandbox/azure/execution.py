"""Places queued tasks on nodes, and decides what becomes of each when its process has ended."""

import asyncio
import math
import shutil
from collections.abc import Iterable

from poolkeeper.sandbox.azure import containers, process, queueing
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import JobRecord, NodeRecord, PoolRecord, StopReason, TaskRecord, now
from poolkeeper.sandbox.azure.wire import Json, TaskError, seconds_in
from poolkeeper.sandbox.commands import SECONDS_AFTER_WARNING

_KILLED = 137
_BAD_EXIT = TaskError("FailureExitCode", "The exit code of the task is not 0.").info
# When a task is stopped for two reasons, the one that is later in this list wins.
_MILDEST_FIRST: list[StopReason | None] = [None, "requeue", "preempt", "timeout", "terminate", "delete"]


def schedule(account: Account) -> None:
    waiting = [job for job in account.jobs.values() if job.queues and job.state == "active"]
    for job in sorted(waiting, key=lambda job: (-job.priority, job.serial)):
        if pool := account.pools.get(job.pool_id):
            _place(account, job, pool)


def stop(tasks: Iterable[TaskRecord], stop_reason: StopReason) -> None:
    """Stop the tasks for this reason. A running task changes state only once its process is gone."""
    for task in list(tasks):
        if task.runner:
            # A second cancellation would interrupt the wait for the killed process.
            if not task.stop_reason:
                task.runner.cancel()
            task.stop_reason = max(task.stop_reason, stop_reason, key=_MILDEST_FIRST.index)
        elif stop_reason == "delete":
            _delete(task)
        elif stop_reason == "terminate":
            queueing.move(task, "completed", _ended(stop_reason))


async def stop_and_wait(tasks: list[TaskRecord], stop_reason: StopReason) -> None:
    stop(tasks, stop_reason)
    if runners := [task.runner for task in tasks if task.runner]:
        await asyncio.wait(runners)


def requeue(task: TaskRecord) -> None:
    task.node = task.folder = task.started_at = task.exit_code = None
    queueing.move(task, "active")


def _place(account: Account, job: JobRecord, pool: PoolRecord) -> None:
    slots = pool.slots
    max_parallel = job.body.get("maxParallelTasks", -1)
    pick = max if pool.fill_type == "pack" else min
    nodes = [node for node in pool.nodes.values() if node.used_slots < slots and node.usable and node.takes_tasks]
    while nodes:
        if 0 < max_parallel <= len(job.running):
            return
        most_free_slots = slots - min(node.used_slots for node in nodes)
        task = queueing.pop_oldest(job, max_slots=most_free_slots)
        if not task:
            return
        most_used = slots - task.slots
        with_room = (node for node in nodes if node.used_slots <= most_used)
        node = pick(with_room, key=lambda node: node.used_slots)
        _start(account, task, node)
        if node.used_slots == slots:
            nodes.remove(node)


def _start(account: Account, task: TaskRecord, node: NodeRecord) -> None:
    if not node.tasks:
        node.state_changed_at = now()
    node.tasks.append(task)
    node.used_slots += task.slots
    task.job.running.add(task)
    task.node = node
    task.started_at = now()
    queueing.move(task, "running")
    task.send_sigterm = asyncio.Event()
    task.runner = asyncio.create_task(process.run(account, task, node))
    task.runner.add_done_callback(lambda runner: _finish(account, task, node, runner))
    time_limit = seconds_in(task.body.get("constraints", {}), "maxWallClockTime", math.inf)
    if time_limit < math.inf:
        timer = asyncio.create_task(_end_at_time_limit(account, task, time_limit))
        task.runner.add_done_callback(lambda _: timer.cancel())


async def _end_at_time_limit(account: Account, task: TaskRecord, seconds: float) -> None:
    await asyncio.sleep(seconds)
    if account.behaviour.warns_at_time_limit and task.send_sigterm:
        task.send_sigterm.set()
        await asyncio.sleep(SECONDS_AFTER_WARNING)
    stop([task], "timeout")


def _finish(account: Account, task: TaskRecord, node: NodeRecord, runner: asyncio.Task[int]) -> None:
    """Free the task's slots, and then delete, requeue, retry or complete the task."""
    stop_reason = task.stop_reason
    task.stop_reason = None
    task.runner = None
    task.job.running.remove(task)
    node.tasks.remove(task)
    node.used_slots -= task.slots
    node.tasks_run += 1
    if not node.tasks and node.usable:
        node.state_changed_at = now()
    account.may_schedule.set()

    if stop_reason == "delete":
        _delete(task)
    elif stop_reason in ("requeue", "preempt"):
        _interrupt(account, task, preempted=stop_reason == "preempt")
    elif task.send_sigterm and task.send_sigterm.is_set() and not stop_reason:
        _complete(account, task, node, _KILLED, _killed(account, "timeout"))
    elif stop_reason or runner.cancelled():
        _complete(account, task, node, _KILLED, _killed(account, stop_reason))
    elif error := runner.exception():
        failure = error if isinstance(error, TaskError) else TaskError("TaskPreparationFailed", str(error))
        _complete(account, task, node, None, failure.info)
    elif runner.result() == 0:
        _complete(account, task, node, 0, None)
    elif _retry_limit(task) == -1 or task.retry_count < _retry_limit(task):
        task.retry_count += 1
        requeue(task)
    else:
        _complete(account, task, node, runner.result(), _BAD_EXIT)


def _interrupt(account: Account, task: TaskRecord, preempted: bool) -> None:
    if not preempted or account.behaviour.preemption_counts_as_requeue:
        task.requeue_count += 1
        task.requeued_at = now()
    if preempted and account.behaviour.preemption_spends_retry:
        task.retry_count += 1
    requeue(task)


def _complete(
    account: Account, task: TaskRecord, node: NodeRecord, exit_code: int | None, failure: Json | None
) -> None:
    try:
        process.upload_outputs(account, task, node, succeeded=not failure)
    except TaskError as error:
        if not failure:
            failure = error.info
    task.exit_code = exit_code
    if account.behaviour.disk_holds_tasks is not None and containers.leaves_data(task):
        node.leftovers.append(now() + account.real(task.retention))
    queueing.move(task, "completed", failure)


def _delete(task: TaskRecord) -> None:
    queueing.remove(task)
    if task.folder:
        shutil.rmtree(task.folder, ignore_errors=True)


def _retry_limit(task: TaskRecord) -> int:
    constraints = task.job.body.get("constraints", {}) | task.body.get("constraints", {})
    return int(constraints.get("maxTaskRetryCount", 0))


def _killed(account: Account, stop_reason: StopReason | None) -> Json:
    if stop_reason == "timeout" and account.behaviour.timeout_failure_code == "FailureExitCode":
        return _BAD_EXIT
    return _ended(stop_reason)


def _ended(stop_reason: StopReason | None) -> Json:
    cause = "it ran past its maximum wall clock time" if stop_reason == "timeout" else "a user asked for it"
    return TaskError("TaskEnded", f"The task was ended because {cause}.").info
