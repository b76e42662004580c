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
    """Reaches the cluster and the operator's pod with the rights of the user who runs the command."""

    @property
    def connection(self) -> "KubeApi": ...

    def run_at_operator(self, command: Sequence[str]) -> AsyncIterator[bytes]: ...


class TryAddress(NamedTuple):
    """Identifies one try of one task, in one run of a job."""

    # `job.rerun` is the run that the try belongs to.
    job: "JobRef"
    task: int
    attempt: int


class Chunk(NamedTuple):
    """A piece of a try's output."""

    content: bytes
    # Always False where standard output and standard error are kept as one stream.
    is_stderr: bool = False


class TryOutput(Protocol):
    """Reads the output of one try incrementally, so that a user can follow it."""

    @property
    def address(self) -> TryAddress: ...

    @property
    def is_complete(self) -> bool:
        """False if, though the try has ended, the last `read_new` may have missed lines that are still on their way."""

    def read_new(self) -> AsyncIterator[Chunk]:
        """Yield the output written since the last call. If that fails, raise a `Problem` that says what to do."""


class OutputReader(Protocol):
    """Finds the output of a job's tries for `poolkeeper logs`."""

    async def find(self, job: "JobRef", task: int, attempt: int | None) -> TryOutput | None:
        """Find the task's latest try in the run `job.rerun`, or the try `attempt`. None if no such try has begun."""

    async def close(self) -> None: ...
