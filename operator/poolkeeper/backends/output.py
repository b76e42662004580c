"""How a backend gives a user the output of tasks. Nothing here holds more than a chunk in memory."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    # Every command that talks to a cluster imports this module, and most need no more of the API.
    from poolkeeper.backends.kube_api import KubeApi
    from poolkeeper.jobs.snapshot import JobRef

# Runs a command in the operator's pod with the user's rights, and gives its output. Raises `Problem`.
OperatorShell = Callable[[Sequence[str]], AsyncIterator[bytes]]


class ClusterAccess(Protocol):
    """With the user's own rights."""

    @property
    def connection(self) -> "KubeApi": ...

    def run_at_operator(self, command: Sequence[str]) -> AsyncIterator[bytes]: ...


class TryAddress(NamedTuple):
    # Its `rerun` is the run that the try belongs to.
    job: "JobRef"
    task: int
    attempt: int


class Chunk(NamedTuple):
    content: bytes
    # False also where the two streams are kept as one.
    is_stderr: bool = False


class TryOutput(Protocol):
    @property
    def address(self) -> TryAddress: ...

    @property
    def is_complete(self) -> bool:
        """False if, though the try has ended, the last `read_new` may have missed lines that are still on their way."""

    def read_new(self) -> AsyncIterator[Chunk]:
        """What has been written since the last call. Raises `Problem`, with what to do, if it can't be had."""


class OutputReader(Protocol):
    async def find(self, job: "JobRef", task: int, attempt: int | None) -> TryOutput | None:
        """A try of the run `job.rerun`: the latest that has begun, unless `attempt` names one. None if none has."""

    async def close(self) -> None: ...
