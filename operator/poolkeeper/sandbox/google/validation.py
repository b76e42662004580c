"""Validates the job in a CreateJob request, and fills in its defaults."""

import re

from google.cloud import batch_v1

from poolkeeper.sandbox.google.behaviour import GoogleBehaviour
from poolkeeper.sandbox.google.wire import Message, RpcError, require

IN_ORDER = batch_v1.TaskGroup.SchedulingPolicy.IN_ORDER
MAX_PARALLELISM = 5_000
MAX_TASKS_PER_VM = 20
SKIP_QUOTA_CHECK = "goog-batch-skip-quota-check"
RFC_1035 = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?"


def check_job(job_id: str, job: Message, region: str, behaviour: GoogleBehaviour) -> None:
    require(re.fullmatch(RFC_1035, job_id), f"job_id field is invalid: it must match ^{RFC_1035}$")
    require(job.ByteSize() <= 1_000_000, "the job definition is larger than 1 MB")
    _check_range("priority", job.priority, 99)
    _check_labels(job.labels, 63)
    require(len(job.task_groups) == 1, "task_groups field is invalid: a job has exactly one task group")
    _check_group(job.task_groups[0], behaviour)
    _check_allocation(job.allocation_policy, region)
    to_path = job.logs_policy.destination == batch_v1.LogsPolicy.Destination.PATH
    require(job.logs_policy.logs_path or not to_path, "logs_path field is required with destination PATH")


def fill_defaults(group: Message) -> None:
    group.task_count = group.task_count or len(group.task_environments) or 1
    usual_parallelism = 1 if group.scheduling_policy == IN_ORDER else min(group.task_count, MAX_PARALLELISM)
    group.parallelism = group.parallelism or usual_parallelism
    resources = group.task_spec.compute_resource
    resources.cpu_milli = resources.cpu_milli or 2000
    resources.memory_mib = resources.memory_mib or 2000


def _check_range(field: str, value: int, limit: int) -> None:
    require(0 <= value <= limit, f"{field} field is invalid: {value} is outside [0, {limit}]")


def _check_labels(labels: Message, limit: int) -> None:
    require(len(labels) <= limit, f"labels field is invalid: more than {limit} labels")
    for key, value in labels.items():
        well_formed = re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)
        require(well_formed, f"labels field is invalid: {key[:80]!r} has a malformed key or value")
        reserved = key.startswith(("batch-", "goog-", "google-")) and key != SKIP_QUOTA_CHECK
        require(not reserved, f"labels field is invalid: {key!r} has a reserved prefix")


def _check_group(group: Message, behaviour: GoogleBehaviour) -> None:
    _check_range("task_count", group.task_count, 100_000)
    _check_range("parallelism", group.parallelism, MAX_PARALLELISM)
    _check_range("task_count_per_node", group.task_count_per_node, MAX_TASKS_PER_VM)
    _check_range("task_environments", len(group.task_environments), 200)
    if group.task_environments:
        matches = group.task_count in (0, len(group.task_environments))
        require(matches, "task_count field is invalid: it differs from the length of task_environments")
    if group.scheduling_policy == IN_ORDER:
        allowed = (1,) if behaviour.in_order_needs_parallelism else (0, 1)
        require(group.parallelism in allowed, "parallelism field is invalid: it must be 1 with IN_ORDER")
    _check_task_spec(group.task_spec)
    for environment in group.task_environments:
        _check_environment(environment)


def _check_task_spec(spec: Message) -> None:
    resources = spec.compute_resource
    lowest = min(resources.cpu_milli, resources.memory_mib, resources.boot_disk_mib)
    require(lowest >= 0, "compute_resource field is invalid: it is negative")
    require(spec.max_run_duration.ToNanoseconds() >= 0, "max_run_duration field is invalid: it is negative")
    _check_range("max_retry_count", spec.max_retry_count, 10)
    _check_range("lifecycle_policies", len(spec.lifecycle_policies), 1)
    for policy in spec.lifecycle_policies:
        require(spec.max_retry_count, "lifecycle_policies field needs a max_retry_count of at least 1")
        require(policy.action and policy.action_condition.exit_codes, "lifecycle_policies need an action and codes")
    _check_environment(spec.environment)
    require(spec.runnables, "runnables field is required")
    for runnable in spec.runnables:
        if runnable.HasField("barrier"):
            raise RpcError("UNIMPLEMENTED", "the emulator does not run barriers")
        runs = runnable.container.image_uri or runnable.script.text or runnable.script.path
        require(runs, "runnables field is invalid: each needs a script, or a container with an image_uri")
        _check_environment(runnable.environment)
    for volume in spec.volumes:
        require(volume.WhichOneof("source") and volume.mount_path.startswith("/"), "volumes need a source and a path")
        require("://" not in volume.gcs.remote_path, "remote_path field is invalid: it starts with the bucket's name")
        joined = volume.HasField("gcs") and any("," in option for option in volume.mount_options)
        require(not joined, "mount_options field is invalid: give each option an entry of its own")


def _check_environment(environment: Message) -> None:
    for name, path in environment.secret_variables.items():
        is_version = re.fullmatch(r"projects/[^/]+/secrets/[^/]+/versions/[^/]+", path)
        require(is_version, f"secret_variables field is invalid: {name[:80]} does not name a secret version")


def _check_allocation(allocation: Message, region: str) -> None:
    _check_labels(allocation.labels, 61)
    for location in allocation.location.allowed_locations:
        inside = location == f"regions/{region}" or re.fullmatch(f"zones/{region}-[a-z]", location)
        require(inside, f"allowed_locations field is invalid: {location[:80]} is not in {region}")
    require(all(re.fullmatch(RFC_1035, tag) for tag in allocation.tags), "tags field is invalid: see RFC 1035")
    for interface in allocation.network.network_interfaces:
        _check_interface(interface, region)


def _check_interface(interface: Message, region: str) -> None:
    forms = {"network": f"global/networks/{RFC_1035}", "subnetwork": f"regions/{region}/subnetworks/{RFC_1035}"}
    for field, form in forms.items():
        if url := getattr(interface, field):
            matches = re.fullmatch(f"((https://www.googleapis.com/compute/v1/)?projects/[^/]+/)?{form}", url)
            require(matches, f"{field} field is invalid: it is not matching the expected format: {form}")
        else:
            require(not interface.no_external_ip_address, f"{field} field is required with no_external_ip_address")
