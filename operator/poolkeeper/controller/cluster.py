"""The interface through which the controller reads and writes Kubernetes objects."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from poolkeeper.api.conditions import Cause, Problem, Reason

Body = dict[str, Any]


class Ref(NamedTuple):
    """Identifies one pool, job or quota. The uid tells it from an earlier or later object of the same name."""

    kind: str
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"


class Gone(Problem):
    """The object was deleted, though another may have its name by now."""

    def __init__(self, ref: Ref) -> None:
        super().__init__(Reason.DELETING, f"{ref} was deleted")


class Conflict(Problem):
    """Someone else has written the object since the version that a write named."""

    def __init__(self, ref: Ref, current: Body) -> None:
        super().__init__(Reason.KUBERNETES_UNAVAILABLE, f"{ref} keeps changing while it is written")
        self.current = current


def version_of(metadata: Body) -> int:
    """Kubernetes gives each write to a kind of object a higher number."""
    return int(metadata["resourceVersion"])


@dataclass(frozen=True)
class Data:
    """The labels, values and resource version of a Secret or a ConfigMap."""

    labels: dict[str, str]
    values: dict[str, bytes] = field(repr=False)
    version: int = 0


class Cluster(Protocol):
    """The calls that the controller makes to the Kubernetes API.

    They raise `Gone` for a deleted object, or a `Problem` if the API server can't be reached or refuses.
    """

    async def current(self, ref: Ref) -> Body: ...

    async def write_status(self, ref: Ref, version: int, status: Body) -> int:
        """Returns the new version, or raises `Conflict` if the object is no longer at `version`."""

    async def write_finalizers(self, ref: Ref, version: int, finalizers: list[str]) -> int:
        """Returns the new version, or raises `Conflict` if the object is no longer at `version`."""

    async def delete(self, ref: Ref, generation: int) -> None:
        """Delete the object, unless it has been edited since `generation`."""

    async def read_secret(self, namespace: str, name: str) -> Data | None: ...

    async def read_config_map(self, namespace: str, name: str) -> Data | None: ...

    async def config_map_version(self, namespace: str, name: str) -> int | None: ...

    async def write_config_map(self, owner: Ref, name: str, values: dict[str, bytes]) -> int: ...

    async def replace_config_map(
        self, owner: Ref, name: str, values: dict[str, bytes], version: int | None
    ) -> int | None:
        """Write the ConfigMap only if it is at `version`, or, with None, only if it doesn't exist.

        Returns the new version, or None if that precondition failed.
        """

    async def delete_config_map(self, namespace: str, name: str) -> None: ...

    async def list_usage(self, namespace: str) -> list[Body]: ...

    async def replace_usage(self, namespace: str, name: str, spec: Body, version: int | None) -> int | None:
        """Write a BatchUsage, with the precondition and the result that `replace_config_map` has."""

    async def delete_usage(self, namespace: str, name: str) -> None: ...

    def event(self, ref: Ref, cause: Cause, warning: bool) -> None: ...
