"""Checks what a pool's `extraJobFields` may set, and reads what they do set."""

from collections.abc import Iterable
from typing import Any

from poolkeeper.backends.extras import owned, plain

PATH = "spec.google.extraJobFields"
_STREAMING = ("taskGroups", "taskSpec", "runnables", "container", "enableImageStreaming")
# The operator owns these fields, even where its request leaves them out.
_OWNED_FIELDS = (
    "taskCount",
    "taskCountPerNode",
    "parallelism",
    "schedulingPolicy",
    "taskEnvironments",
    "environments",
    "maxRetryCount",
    "maxRunDuration",
    "lifecyclePolicies",
    "machineType",
    "provisioningModel",
    "instanceTemplate",
    "accelerators",
    "entrypoint",
    "commands",
    "script",
    "ignoreExitStatus",
    "background",
)


def streams_images(extras: dict[str, Any] | None) -> bool:
    """Whether the extra fields turn on image streaming for any runnable."""
    found: list[Any] = [extras]
    for name in map(plain, _STREAMING):
        objects = [item for item in found if isinstance(item, dict)]
        values = [value for fields in objects for key, value in fields.items() if plain(key) == name]
        found = []
        for value in values:
            if isinstance(value, list):
                found.extend(value)
            else:
                found.append(value)
    return any(found)


def refuse_owned(extras: object, path: str = PATH) -> None:
    """Raise `Problem` if the extra fields set a field that the operator owns."""
    children: Iterable[tuple[object, object]]
    if isinstance(extras, dict):
        children = extras.items()
    elif isinstance(extras, list):
        children = enumerate(extras)
    else:
        return
    for key, value in children:
        in_runnable = ".runnables." in path and key == "environment"
        if in_runnable or plain(str(key)) in map(plain, _OWNED_FIELDS):
            raise owned(f"{path}.{key}")
        if key not in ("labels", "variables"):
            refuse_owned(value, f"{path}.{key}")
