"""The Batch job that a wave becomes."""

import math
from typing import Any

from google.cloud import batch_v1
from google.protobuf import json_format

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.google import GoogleSpec
from poolkeeper.api.units import UNLIMITED
from poolkeeper.backends.extras import with_extras
from poolkeeper.backends.google import disks, extra_fields, launcher, mounts, names
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.provider_state import Wave
from poolkeeper.backends.google.sdk import network, runnables, sent_waves
from poolkeeper.backends.google.states import NEVER_THE_TASKS_FAULT
from poolkeeper.jobs.launcher import cloud_time_limit, job_variables, time_variables
from poolkeeper.planning.packing import Packing

Json = dict[str, Any]
Message = Any

_MIB = 2**20
# Google would otherwise book 2,000 MiB, and fit fewer tasks on a VM than were planned.
_UNSTATED_MEMORY_MIB = 128
_MOST_JOB_LABELS = 63


def build(order: WaveRequest) -> batch_v1.Job:
    google = order.google
    packing = order.packing
    spec = order.task
    labels = order.labels
    body: Json = {
        "taskGroups": [_task_group(order)],
        # Only these labels reach the VMs, and so the bill.
        "allocationPolicy": _allocation(google, packing, order.wave) | {"labels": labels},
        "labels": labels,
    }
    if google.cloud_logging:
        body["logsPolicy"] = {"destination": "CLOUD_LOGGING"}
    message = _parse(with_extras(body, google.extra_job_fields or {}, extra_fields.PATH, appendable=("volumes",)))
    # What follows builds on fields that the extras may have set.
    task = message.task_groups[0].task_spec
    if storage := order.pool.spec.storage:
        runnables.mount_storage(task, spec, storage, order.pool.storage_proof)
        if not message.HasField("logs_policy"):
            runnables.mount_logs(task, storage.address, f"{mounts.logs_folder(order.job.uid)}/{order.wave.number}")
            message.logs_policy.destination = batch_v1.LogsPolicy.Destination.PATH
            message.logs_policy.logs_path = f"{mounts.LOGS_ON_VM}/"
    runnables.mount_scratch(task, spec)
    runnables.share_gpus(task, spec, packing)
    if order.pool.spec.limit_memory:
        runnables.limit_memory(task, spec.base_request)
    if seconds := cloud_time_limit(spec):
        runnables.limit_time(task, seconds)
    for interface in message.allocation_policy.network.network_interfaces:
        network.complete(interface, google)
    _add_optional_labels(message, order)
    definition: batch_v1.Job = batch_v1.Job.wrap(message)
    return definition


def _add_optional_labels(message: Message, order: WaveRequest) -> None:
    """Add the labels that only the Batch job carries, as far as there is room for them."""
    pool_label = names.Label(names.POOL_DIGEST_KEY, names.pool_digest(order.pool.name))
    digest_label = names.Label(names.DIGEST_KEY, order.digest)
    for label in filter(None, [order.installation_label, digest_label, pool_label]):
        if label.key in message.labels or len(message.labels) < _MOST_JOB_LABELS:
            message.labels[label.key] = label.value


def _parse(body: Json) -> Message:
    try:
        return json_format.ParseDict(body, batch_v1.Job.pb()())
    except json_format.ParseError as error:
        raise Problem(Reason.INVALID_SPEC, f"{extra_fields.PATH}: {str(error).splitlines()[0]}") from None


def _task_group(order: WaveRequest) -> Json:
    spec = order.task
    packing = order.packing
    wave = order.wave
    node = packing.node
    count = len(wave.indexes)
    assert spec.inputs
    request = spec.base_request
    default_mib = _UNSTATED_MEMORY_MIB
    if node.memory != UNLIMITED:
        default_mib = node.memory // packing.per_node(request) // _MIB
    memory_mib = math.ceil(request.memory / _MIB) or max(1, default_mib)
    compute = {"cpuMilli": request.cpu, "memoryMib": memory_mib}
    if spec.disk:
        compute["bootDiskMib"] = math.ceil(spec.disk / _MIB)
    scripted = count > launcher.MAX_TASK_ENVIRONMENTS
    shared = spec.shared_variables(wave.attempt, request)
    variables = {**spec.inputs.env, **shared, **job_variables(spec, order.job.uid), **time_variables(spec)}
    if order.job.rerun:
        variables[sent_waves.RERUN] = str(order.job.rerun)
    if order.job.began:
        variables[sent_waves.RUN_BEGAN] = str(order.job.began)
    lookup = launcher.script(spec, wave.indexes) if scripted else ""
    task: Json = {
        "runnables": [runnables.command(spec, packing, lookup, order.pool.spec.storage is not None)],
        "computeResource": compute,
        "environment": {"variables": variables, "secretVariables": dict(spec.secret_paths)},
        "volumes": [
            runnables.mount(number, volume, bool(spec.image)) for number, volume in enumerate(spec.shared_volumes)
        ],
    }
    if order.native_retries:
        policy = {"action": "RETRY_TASK", "actionCondition": {"exitCodes": list(NEVER_THE_TASKS_FAULT)}}
        task |= {"maxRetryCount": order.native_retries, "lifecyclePolicies": [policy]}
    group: Json = {
        "taskSpec": task,
        "taskCount": count,
        "parallelism": wave.parallelism,
        "taskCountPerNode": order.tasks_per_vm,
        "schedulingPolicy": "IN_ORDER" if order.in_order else "AS_SOON_AS_POSSIBLE",
    }
    if not scripted:
        group["taskEnvironments"] = [{"variables": spec.own_variables(index)} for index in wave.indexes]
    return group


def _allocation(google: GoogleSpec, packing: Packing, wave: Wave) -> Json:
    gpus = packing.node.gpu
    instance: Json = {"installGpuDrivers": True} if gpus and google.install_gpu_drivers else {}
    allocation: Json = {"instances": [instance]}
    if google.zones:
        allocation["location"] = {"allowedLocations": [f"zones/{zone}" for zone in google.zones]}
    if google.service_account:
        allocation["serviceAccount"] = {"email": google.service_account}
    if google.instance_template:
        instance["instanceTemplate"] = google.instance_template
        return allocation
    instance["policy"] = {
        "machineType": google.machine_type,
        "provisioningModel": "STANDARD" if wave.dedicated else "SPOT",
        "bootDisk": disks.body(google),
    }
    if google.gpu_type and gpus:
        instance["policy"]["accelerators"] = [{"type": google.gpu_type, "count": gpus}]
    if stated := google.network:
        interface: Json = {"network": stated.network, "noExternalIpAddress": not stated.external_ip}
        if stated.subnetwork:
            interface["subnetwork"] = stated.subnetwork
        allocation["network"] = {"networkInterfaces": [interface]}
    return allocation
