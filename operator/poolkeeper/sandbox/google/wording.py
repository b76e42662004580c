"""Status events as the service words them, since clients have to parse them."""

from poolkeeper.sandbox.google.quotas import QuotaExcess

UNKNOWN_FAILURE = 50000
PREEMPTED = 50001
TIMED_OUT = 50005
CAUSES = {
    PREEMPTED: "Spot VM preemption",
    50002: "Batch no longer receives VM updates",
    50003: "VM is rebooted during task execution",
    50004: "tasks cannot be canceled",
    TIMED_OUT: "task runs over the maximum runtime",
    50006: "VM is recreated during task execution",
}


def job_change(old: str, new: str, job_name: str) -> str:
    return f"Job state is set from {old} to {new} for job {job_name}."


def task_change(old: str, new: str, vm_path: str, exit_code: int | None) -> str:
    text = f"Task state is updated from {old} to {new} on {vm_path}"
    if exit_code is None:
        return text
    cause = f" due to {CAUSES[exit_code]}" if exit_code in CAUSES else ""
    return f"{text}{cause} with exit code {exit_code}."


def task_failed_job(index: int, task_event: str) -> str:
    return (
        f"Job failed due to task failure. Specifically, task with index {index} failed "
        f'due to the following task event: "{task_event}"'
    )


def quota_delay(job_uid: str, shortage: QuotaExcess) -> str:
    return (
        f"Quota checking process decides to delay scheduling for the job {job_uid} due to inadequate quotas "
        f"[Quota: {shortage.metric}, limit: {shortage.limit:.0f}, usage: {shortage.usage:.0f}, "
        f"wanted: {shortage.wanted}.]."
    )


def quota_exceeded(vm_name: str, shortage: QuotaExcess, region: str) -> str:
    scope = "globally" if shortage.metric.endswith("_ALL_REGIONS") else f"in region {region}"
    cause = f"Quota '{shortage.metric}' exceeded.  Limit: {shortage.limit:.1f} {scope}."
    return _creation_failed("CODE_GCE_QUOTA_EXCEEDED", vm_name, cause)


def zone_exhausted(vm_name: str, project: str, zone: str) -> str:
    cause = f"The zone 'projects/{project}/zones/{zone}' does not have enough resources available."
    return _creation_failed("CODE_GCE_ZONE_RESOURCE_POOL_EXHAUSTED", vm_name, cause)


def non_retryable(cause: str) -> str:
    return f"Job gets non-retryable information Batch Error: code - CODE_GCE_INVALID_FIELD_VALUE, description - {cause}"


def no_agent(window_seconds: float) -> str:
    return f"No VM has agent reporting correctly within time window {window_seconds:.0f} seconds, VM states unknown."


def _creation_failed(code: str, vm_name: str, cause: str) -> str:
    return (
        f"VM in Managed Instance Group meets error: Batch Error: code - {code}, description - error count is 1, "
        f"latest message example: Instance '{vm_name}' creation failed: {cause}"
    )
