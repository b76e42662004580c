"""The JSON that the service shows. A view names every property, unset ones too, for $select to check against."""

from collections import Counter

from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import JobRecord, NodeRecord, PoolRecord, Resource, TaskRecord
from poolkeeper.sandbox.azure.wire import Json, duration, timestamp, without_nulls

NODE_STATES = (
    *("creating", "idle", "offline", "preempted", "rebooting", "reimaging", "running", "starting", "startTaskFailed"),
    *("leavingPool", "unknown", "unusable", "waitingForStartTask", "deallocated", "deallocating", "upgradingOS"),
)
_SECRETS = {"password", "accountKey", "sasKey", "sshPrivateKey"}


def pool_view(account: Account, pool: PoolRecord) -> Json:
    autoscales = pool.formula is not None
    identities = [{"resourceId": resource_id} for resource_id in pool.identities]
    view = _resource(
        pool,
        f"{account.endpoint}/pools/{pool.id}",
        "virtualMachineConfiguration vmSkuProfile networkConfiguration startTask applicationPackageReferences"
        " userAccounts metadata mountConfiguration upgradePolicy",
    )
    return _without_secrets(view) | {
        "vmSize": pool.body["vmSize"].lower(),
        "allocationState": pool.allocation_state,
        "allocationStateTransitionTime": timestamp(pool.allocation_changed_at),
        "resizeTimeout": duration(pool.resize_timeout),
        "resizeErrors": pool.resize_errors or None,
        "currentDedicatedNodes": len(pool.nodes_of(dedicated=True)),
        "currentLowPriorityNodes": len(pool.nodes_of(dedicated=False)),
        "targetDedicatedNodes": pool.target_dedicated,
        "targetLowPriorityNodes": pool.target_low_priority,
        "enableAutoScale": autoscales,
        "autoScaleFormula": pool.formula,
        "autoScaleEvaluationInterval": duration(pool.interval) if autoscales else None,
        "autoScaleRun": pool.last_run if autoscales else None,
        "enableInterNodeCommunication": pool.body.get("enableInterNodeCommunication", False),
        "taskSlotsPerNode": pool.slots,
        "taskSchedulingPolicy": {"nodeFillType": account.spell(pool.fill_type.capitalize())},
        "identity": {"type": "UserAssigned", "userAssignedIdentities": identities} if identities else None,
    }


def node_counts_view(account: Account, pool: PoolRecord) -> Json:
    counts = pool.lagging_counts.read(pool.node_counts(), account.real(account.behaviour.counts_lag_seconds))
    view: Json = {"poolId": pool.id}
    for kind in ("dedicated", "lowPriority"):
        view[kind] = {state: counts[f"{kind}/{state.lower()}"] for state in NODE_STATES}
        view[kind]["total"] = sum(view[kind].values())
    return view


def node_view(account: Account, node: NodeRecord) -> Json:
    broken = node.phase == "unusable" and not node.preempted_at
    unset = "ipAddress ipv6Address recentTasks totalTasksSucceeded endpointConfiguration nodeAgentInfo"
    return dict.fromkeys(unset.split()) | {
        "id": node.id,
        "url": _node_url(account, node),
        "state": node.state,
        "schedulingState": "enabled" if node.takes_tasks else "disabled",
        "stateTransitionTime": timestamp(node.state_changed_at),
        "lastBootTime": timestamp(node.booted_at),
        "allocationTime": timestamp(node.created_at),
        "affinityId": f"TVM:{node.id}",
        "vmSize": node.pool.body["vmSize"].lower(),
        "isDedicated": node.dedicated,
        "totalTasksRun": node.tasks_run,
        "runningTasksCount": len(node.tasks),
        "runningTaskSlotsCount": node.used_slots,
        "startTask": node.pool.body.get("startTask"),
        "startTaskInfo": _start_task_info(account, node),
        "errors": [{"code": "DiskFull", "message": "The node has run out of disk space."}] if broken else None,
        "virtualMachineInfo": {"imageReference": node.pool.body["virtualMachineConfiguration"]["imageReference"]},
    }


def job_view(account: Account, job: JobRecord) -> Json:
    execution = {
        "startTime": timestamp(job.created_at),
        "endTime": timestamp(job.state_changed_at) if job.state == "completed" else None,
        "poolId": job.pool_id,
        "terminateReason": job.terminate_reason,
    }
    echoed = "constraints commonEnvironmentSettings poolInfo onTaskFailure networkConfiguration metadata"
    return _resource(job, f"{account.endpoint}/jobs/{job.id}", echoed) | {
        "priority": job.priority,
        "usesTaskDependencies": job.body.get("usesTaskDependencies", False),
        "maxParallelTasks": job.body.get("maxParallelTasks", -1),
        "onAllTasksComplete": job.body.get("onAllTasksComplete", "noaction").lower(),
        "executionInfo": without_nulls(execution),
    }


def task_counts_view(counts: Counter[str]) -> Json:
    states = ("active", "running", "completed", "succeeded", "failed")
    return {
        "taskCounts": {state: counts[f"tasks/{state}"] for state in states},
        "taskSlotCounts": {state: counts[f"slots/{state}"] for state in states},
    }


def task_view(account: Account, task: TaskRecord) -> Json:
    failure = None
    if task.failure:
        failure = task.failure | {"category": account.spell(task.failure["category"])}
    node_info = None
    if node := task.node:
        node_info = {"poolId": node.pool.id, "nodeId": node.id, "nodeUrl": _node_url(account, node)}
    execution = {
        "startTime": timestamp(task.started_at),
        "endTime": timestamp(task.state_changed_at) if task.state == "completed" else None,
        "exitCode": task.exit_code,
        "failureInfo": failure,
        "retryCount": task.retry_count,
        "requeueCount": task.requeue_count,
        "lastRequeueTime": timestamp(task.requeued_at),
        "result": account.spell(task.result.capitalize()) if task.result else None,
    }
    echoed = (
        "commandLine exitConditions containerSettings resourceFiles outputFiles environmentSettings affinityInfo"
        " constraints userIdentity dependsOn applicationPackageReferences"
    )
    return _resource(task, task_url(account, task), echoed) | {
        "requiredSlots": task.slots,
        "executionInfo": without_nulls(execution),
        "nodeInfo": node_info,
    }


def task_url(account: Account, task: TaskRecord) -> str:
    return f"{account.endpoint}/jobs/{task.job.id}/tasks/{task.id}"


def _node_url(account: Account, node: NodeRecord) -> str:
    return f"{account.endpoint}/pools/{node.pool.id}/nodes/{node.id}"


def _resource(resource: Resource, url: str, echoed: str) -> Json:
    """Return the properties that all resources have. `echoed` names those that are shown as they were received."""
    names = f"id displayName stats previousState previousStateTransitionTime {echoed}".split()
    return {name: resource.body.get(name) for name in names} | {
        "url": url,
        "eTag": resource.etag,
        "creationTime": timestamp(resource.created_at),
        "lastModified": timestamp(resource.modified_at),
        "state": resource.state,
        "stateTransitionTime": timestamp(resource.state_changed_at),
    }


def _without_secrets(body: Json) -> Json:
    def scrub(value: object) -> object:
        if isinstance(value, list):
            return [scrub(item) for item in value]
        return _without_secrets(value) if isinstance(value, dict) else value

    return {name: scrub(value) for name, value in body.items() if name not in _SECRETS}


def _start_task_info(account: Account, node: NodeRecord) -> Json | None:
    info = {"state": "running", "startTime": timestamp(node.booted_at), "retryCount": 0}
    code = node.start_task_exit_code
    if code is None:
        return info if node.phase == "waitingforstarttask" else None
    info |= {"state": "completed", "exitCode": code, "result": account.spell("Failure" if code else "Success")}
    if not code:
        return info
    failure = {"category": account.spell("UserError"), "code": "FailureExitCode", "message": "The start task failed."}
    return info | {"failureInfo": failure}
