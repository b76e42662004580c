"""The calls that the backend makes to a Batch account. `sdk/` sends them, and `simulate` answers them itself.

A call raises `AzureApiError` if Azure refuses it, and `Problem` if no answer comes. Pools and request bodies are JSON
as on the wire.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.backends.azure.task_state import Block, TaskState
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task import redact


class AzureApiError(Problem):
    """Azure answered a call with an error, whose HTTP status and error code are kept."""

    def __init__(self, reason: Reason, message: str, status: int, code: str) -> None:
        super().__init__(reason, message)
        self.status = status
        self.code = code


class AccountPools(NamedTuple):
    """The account's pools and their node counts, by lower-case pool id. A pool without nodes may have no counts."""

    pools: Mapping[str, Json]
    nodes: Mapping[str, PoolNodes]


class JobSummary(NamedTuple):
    """The fields of a Batch job that the backend reads."""

    id: str
    # `pool_id` and `state` are in lower case.
    pool_id: str
    state: str
    priority: int
    has_dependencies: bool
    metadata: Mapping[str, str]


class Amount(NamedTuple):
    """A number of tasks, and the task slots that they need in total."""

    tasks: int
    slots: int


class TaskCounts(NamedTuple):
    """Azure's count of one Batch job's tasks by state."""

    queued: Amount
    running: Amount
    completed: int


class AzureClient(Protocol):
    """Makes calls to one Batch account on behalf of one pool."""

    async def snapshot(self) -> AccountPools:
        """List every pool of the account."""

    async def get_pool(self, pool_id: str) -> Json | None: ...

    async def create_pool(self, body: Json) -> bool:
        """Return False if the pool exists already."""

    async def create_pool_with_identity(self, azure: AzureSpec, body: Json) -> bool:
        """As `create_pool`, but through Resource Manager. Only the VM size, image and metadata of `body` are sent."""

    async def update_pool(self, pool_id: str, fields: Json, etag: str | None = None) -> bool:
        """Return False if the pool no longer has that eTag."""

    async def replace_pool_properties(self, pool_id: str, fields: Json) -> None: ...

    async def delete_pool(self, pool_id: str) -> None: ...

    async def enable_autoscale(self, pool_id: str, formula: str, interval: str) -> bool:
        """Return False if Azure accepts no formula at the moment."""

    async def disable_autoscale(self, pool_id: str) -> None: ...

    async def evaluate_autoscale(self, pool_id: str, formula: str) -> Json | None:
        """Evaluate the formula without applying it. Azure does so only for a pool that has autoscale on."""

    async def resize_pool(self, pool_id: str, options: Json) -> None:
        """Does nothing to a pool that is being resized."""

    async def stop_resize(self, pool_id: str) -> None: ...

    async def list_nodes(self, pool_id: str, states: Sequence[str]) -> list[Json]:
        """List the nodes in these states, or all nodes if `states` is empty."""

    async def remove_nodes(self, pool_id: str, node_ids: Sequence[str]) -> None:
        """The tasks on the nodes are requeued."""

    async def close_node(self, pool_id: str, node_id: str) -> None:
        """Cordon a node: it finishes its tasks and gets no more. Does nothing if the node is closed, dead or gone."""

    async def open_node(self, pool_id: str, node_id: str) -> None: ...

    async def list_live_jobs(self) -> Mapping[str, JobSummary]:
        """The account's jobs in any state but completed, by id."""

    async def find_jobs(self, prefix: str) -> list[JobSummary]:
        """List the Batch jobs whose id starts with `prefix`, in any state."""

    async def get_job(self, job_id: str) -> JobSummary | None: ...

    async def create_job(self, body: Json) -> None: ...

    async def update_job(self, job_id: str, fields: Json) -> None:
        """Updating, disabling, enabling, terminating and deleting do nothing if the job is gone or in a wrong state."""

    async def disable_job(self, job_id: str) -> None:
        """The Batch job's running tasks go on."""

    async def enable_job(self, job_id: str) -> None: ...

    async def terminate_job(self, job_id: str) -> None: ...

    async def delete_job(self, job_id: str) -> None: ...

    async def add_tasks(self, job_id: str, bodies: Sequence[Json]) -> Mapping[str, Json]:
        """Return the errors of tasks that were not added, by task id. Each `status` is clienterror or servererror."""

    async def count_tasks(self, job_id: str) -> TaskCounts | None: ...

    async def list_tasks(self, job_id: str, blocks: Sequence[int]) -> Mapping[int, Block]:
        """Our tasks in these blocks. A block without tasks may be left out."""

    async def find_tasks(self, job_id: str, states: Sequence[str]) -> list[TaskState]:
        """List our tasks in these states, or all our tasks if `states` is empty."""

    async def list_queued_slots(self, job_id: str) -> list[int]:
        """Return the number of slots that each queued task needs."""

    async def delete_task(self, job_id: str, task_id: str) -> None: ...

    async def measure_task_files(self, job_id: str, task_id: str) -> Mapping[str, int]:
        """The sizes of the files in a task's folder, by name. Empty if no node has that folder."""

    async def read_task_file(self, job_id: str, task_id: str, name: str, span: range) -> bytes:
        """`span` is in bytes, and isn't empty."""


@dataclass(repr=False)
class Login:
    """The pool on whose behalf a client calls, with its credentials and the secrets to mask in Azure's messages."""

    pool: Pool
    # The content of the pool's Secret. None for the operator's own identity.
    secret: Mapping[str, str] | None
    # The secret values that the pool hands to its nodes.
    node_secrets: set[str] = field(default_factory=set)

    @property
    def azure(self) -> AzureSpec:
        assert self.pool.spec.azure
        return self.pool.spec.azure

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, str]] | None]:
        """Pools with equal keys may share a connection."""
        return self.azure.host, None if self.secret is None else frozenset(self.secret.items())

    def redact(self, text: str) -> str:
        own = [self.secret.get(key, "") for key in ("accountKey", "clientSecret")] if self.secret else []
        return redact(text, (*own, *self.node_secrets))


Connect = Callable[[Login, Context], AbstractAsyncContextManager[AzureClient]]
