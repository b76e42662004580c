"""The calls that the backend makes to Google. `sdk/` implements them, and so does the simulation."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from pyroaring import AbstractBitMap

from poolkeeper.api.units import Resources
from poolkeeper.backends.google.names import Label
from poolkeeper.backends.google.order import WaveRequest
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
    """A client for one project and region. Every call is safe to repeat, has a time limit, and raises `Problem`."""

    def check_order(self, order: WaveRequest) -> None:
        """Raise InvalidSpec if the order can't be put into a request. This makes no call to Google."""

    async def create_job(self, order: WaveRequest) -> BatchJob:
        """Return the Batch job that has the order's id, which may be an earlier Batch job with other tasks.

        Raises as `check_order` does, or CloudRejected if Google refuses the order.
        """

    async def cancel_job(self, job_id: str) -> None:
        """Does nothing if the job has ended or gone."""

    async def get_job(self, job_id: str) -> BatchJob | None: ...

    async def list_jobs(self, label: Label, since: float) -> dict[str, BatchJob]:
        """The Batch jobs with the label that were created at `since` or later, by id."""

    async def list_waves(self, job_uid: str) -> list[SentWave]:
        """Every wave of one ArrayJob that Google still remembers."""

    async def list_tasks(self, job_id: str, state: BatchTaskState, known: AbstractBitMap, token: str) -> TaskPage:
        """One page of tasks, the first if `token` is empty. Histories are left out for the positions in `known`."""

    async def get_task(self, job_id: str, position: int) -> TaskHistory | None: ...

    async def list_log_entries(self, query: LogQuery, token: str) -> LogPage:
        """One page of entries from Cloud Logging.

        Raises InvalidCredentials without the role to read logs, and QuotaExceeded if the minute's calls are used up.
        """

    async def read_quotas(self) -> dict[str, QuotaReading]:
        """The quotas by metric. A missing metric is unknown. Without the permissions, every metric is missing."""

    async def read_machine(self, machine_type: str) -> Resources:
        """The size of the whole VM, with its built-in GPUs."""

    async def close(self) -> None: ...


# Takes the pool's Secret, or None for the operator's own identity.
ConnectGoogle = Callable[[Pool, dict[str, str] | None, Context], Awaitable[GoogleClient]]
