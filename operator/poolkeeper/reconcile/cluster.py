"""What the loops need of Kubernetes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from poolkeeper.api.conditions import Cause, Problem, Reason

Body = dict[str, Any]


class Ref(NamedTuple):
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


@dataclass(frozen=True)
class Data:
    """A Secret or a ConfigMap."""

    labels: dict[str, str]
    values: dict[str, bytes] = field(repr=False)


class Cluster(Protocol):
    """Calls raise `Gone`, or a `Problem` if the API server can't be reached or refuses."""

    async def write_status(self, ref: Ref, status: Body) -> None: ...

    async def set_finalizer(self, ref: Ref, known: list[str], present: bool) -> list[str]:
        """`known` are the finalizers last seen. Returns the new ones."""

    async def delete(self, ref: Ref, generation: int) -> None:
        """Delete it unless it has been edited since `generation`."""

    async def read_secret(self, namespace: str, name: str) -> Data | None: ...

    async def read_config_map(self, namespace: str, name: str) -> Data | None: ...

    async def write_config_map(self, owner: Ref, name: str, values: dict[str, bytes]) -> None: ...

    async def delete_config_map(self, namespace: str, name: str) -> None: ...

    def event(self, ref: Ref, cause: Cause, warning: bool) -> None: ...
