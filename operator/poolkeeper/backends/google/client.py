"""What the backend asks of Google. The SDK answers in `sdk/`, and a model of the service in simulations."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from pyroaring import AbstractBitMap

from poolkeeper.api.units import Resources
from poolkeeper.backends.google.names import Label
from poolkeeper.backends.google.order import WaveOrder
from poolkeeper.backends.google.states import (
    BatchJob,
    BatchTaskState,
    LogPage,
    LogQuery,
    QuotaReading,
    SentWave,
    TaskHistory,
    TaskPage,
)
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool


class GoogleClient(Protocol):
    """For one project and region. Every call is safe to repeat, ends in bounded time, and fails with `Problem`."""

    def check_order(self, order: WaveOrder) -> None:
        """Raises InvalidSpec if the order can't be put into a request. It calls nothing."""

    async def create_job(self, order: WaveOrder) -> BatchJob:
        """Returns the job that has the order's id, which may be an earlier one with other tasks.

        Raises as `check_order` does, or CloudRejected if Google refuses it.
        """

    async def cancel_job(self, job_id: str) -> None:
        """Does nothing if the job has ended or gone."""

    async def get_job(self, job_id: str) -> BatchJob | None: ...

    async def list_jobs(self, label: Label, since: float) -> dict[str, BatchJob]:
        """Those with the label that were created at `since` or later, by id."""

    async def list_waves(self, job_uid: str) -> list[SentWave]:
        """All that Google remembers of one ArrayJob."""

    async def list_tasks(self, job_id: str, state: BatchTaskState, known: AbstractBitMap, token: str) -> TaskPage:
        """One page, which is the first if `token` is empty. `known` are positions whose history isn't wanted."""

    async def get_task(self, job_id: str, position: int) -> TaskHistory | None: ...

    async def list_log_entries(self, query: LogQuery, token: str) -> LogPage:
        """One page. Raises InvalidCredentials without the role, and QuotaExceeded if the minute's calls are used up."""

    async def read_quotas(self) -> dict[str, QuotaReading]:
        """By metric. What is missing is unknown, and without the permissions all of it is."""

    async def read_machine(self, machine_type: str) -> Resources:
        """The whole VM with its built-in GPUs."""

    async def close(self) -> None: ...


# Takes the pool's Secret, or None for the operator's own identity.
ConnectGoogle = Callable[[Pool, dict[str, str] | None, Context], Awaitable[GoogleClient]]
