"""The checks that request bodies must pass."""

import math
import re
from typing import Any

from poolkeeper.sandbox.azure.behaviour import AzureBehaviour
from poolkeeper.sandbox.azure.wire import Json, ServiceError, invalid, seconds_in

_LONGEST_TEXT = 32_768
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Constrained sizes, such as Standard_E8-4ds_v5, take the quota of their full size.
_VM_SIZE = re.compile(r"standard_[a-z]{1,3}([1-9]\d*)[a-z0-9_-]*", re.IGNORECASE)


def required(body: Json, name: str, kind: type = str) -> Any:
    if body.get(name) is None:
        raise ServiceError(400, "MissingRequiredProperty", f"{name} is missing.", PropertyName=name)
    if not isinstance(body[name], kind):
        raise invalid(name, "It has the wrong type.")
    return body[name]


def integer(body: Json, name: str, default: int, least: int, most: int = 2**31 - 1) -> int:
    value = body.get(name, default)
    if type(value) is not int or not least <= value <= most:
        raise invalid(name, f"It must be a whole number from {least} to {most}.")
    return value


def choice(body: Json, name: str, *choices: str) -> str:
    """Return the property in lower case, which must be one of the choices. The first choice is the default."""
    value = str(body.get(name, choices[0])).lower()
    if value not in choices:
        raise invalid(name, f"It must be one of {', '.join(choices)}.")
    return value


def deallocation_option(body: Json) -> str:
    return choice(body, "nodeDeallocationOption", "requeue", "terminate", "taskcompletion")


def resize_timeout(body: Json) -> float:
    return seconds_in(body, "resizeTimeout", 900, least=300)


def evaluation_interval(body: Json, default: float = 900) -> float:
    return seconds_in(body, "autoScaleEvaluationInterval", default, least=300, most=168 * 3600)


def cores_of(vm_size: str) -> int:
    size = _VM_SIZE.fullmatch(vm_size)
    if not size:
        raise invalid("vmSize", "There is no such size.")
    return int(size[1])


def check_pool(body: Json) -> None:
    _check_id_and_metadata(body)
    cores = cores_of(required(body, "vmSize"))
    integer(body, "taskSlotsPerNode", default=1, least=1, most=min(4 * cores, 256))
    machine = required(body, "virtualMachineConfiguration", dict)
    required(machine, "imageReference", dict)
    required(machine, "nodeAgentSKUId")
    choice(body.get("taskSchedulingPolicy", {}), "nodeFillType", "spread", "pack")
    if len(body.get("mountConfiguration", [])) > 10:
        raise invalid("mountConfiguration", "It takes up to 10 mounts.")
    if "startTask" in body:
        required(body["startTask"], "commandLine")


def check_job(body: Json, behaviour: AzureBehaviour) -> None:
    _check_id_and_metadata(body)
    _check_constraints(body)
    required(required(body, "poolInfo", dict), "poolId")
    integer(body, "priority", default=0, least=-1000, most=1000)
    choice(body, "onAllTasksComplete", "noaction", "terminatejob")
    limit = integer(body, "maxParallelTasks", default=-1, least=-1)
    if limit == 0 or (limit > 0 and not behaviour.allows_max_parallel_tasks):
        raise invalid("maxParallelTasks", "It must be -1, or positive on an account that has the feature.")
    settings = body.get("commonEnvironmentSettings", [])
    length = sum(len(required(setting, "name")) + len(setting.get("value", "")) for setting in settings)
    if behaviour.limits_job_variables and length > _LONGEST_TEXT:
        raise invalid("commonEnvironmentSettings", f"They take up to {_LONGEST_TEXT} characters.")


def check_task(body: Json, job_body: Json) -> None:
    _check_id_and_metadata(body)
    _check_constraints(body)
    if len(required(body, "commandLine")) > _LONGEST_TEXT:
        raise invalid("commandLine", f"It takes up to {_LONGEST_TEXT} characters.")
    integer(body, "requiredSlots", default=1, least=1)
    for setting in body.get("environmentSettings", []):
        required(setting, "name")
    if "containerSettings" in body:
        _check_container(body["containerSettings"])
    choice(body.get("userIdentity", {}).get("autoUser", {}), "elevationLevel", "nonadmin", "admin")
    for output in body.get("outputFiles", []):
        _check_output_file(output)

    if "dependsOn" in body:
        _check_dependencies(body["dependsOn"], job_body)


def _check_output_file(output: Json) -> None:
    required(output, "filePattern")
    destination = required(output, "destination", dict)
    container = required(destination, "container", dict)
    required(container, "containerUrl")
    options = required(output, "uploadOptions", dict)
    required(options, "uploadCondition")
    choice(options, "uploadCondition", "taskcompletion", "tasksuccess", "taskfailure")


def _check_dependencies(depends_on: Json, job_body: Json) -> None:
    if not job_body.get("usesTaskDependencies"):
        raise ServiceError(400, "TaskDependenciesNotSpecifiedOnJob", "The job does not use task dependencies.")
    if sum(map(len, depends_on.get("taskIds", []))) > 64_000:
        raise ServiceError(400, "TaskDependencyListTooLong", "The task ids exceed 64,000 characters.")
    for span in depends_on.get("taskIdRanges", []):
        required(span, "start", int)
        required(span, "end", int)


def _check_container(settings: Json) -> None:
    required(settings, "imageName")
    choice(settings, "workingDirectory", "taskworkingdirectory", "containerimagedefault")
    for entry in settings.get("containerHostBatchBindMounts", []):
        choice(entry, "source", "shared", "startup", "vfsmounts", "task", "jobprep", "applications")


def _check_id_and_metadata(body: Json) -> None:
    if not _ID.fullmatch(required(body, "id")):
        raise invalid("id", "It takes up to 64 letters, digits, hyphens and underscores.")
    if len(body.get("displayName", "")) > 1024:
        raise invalid("displayName", "It takes up to 1024 characters.")
    for item in body.get("metadata", []):
        required(item, "name")
        required(item, "value")


def _check_constraints(body: Json) -> None:
    constraints = body.get("constraints", {})
    integer(constraints, "maxTaskRetryCount", default=0, least=-1)
    seconds_in(constraints, "maxWallClockTime", math.inf)
    seconds_in(constraints, "retentionTime", math.inf)
