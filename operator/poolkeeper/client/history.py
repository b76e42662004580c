"""A job's records, failed tasks and items, as far as the user may read them."""

import base64
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from pyroaring import BitMap

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason, timestamp
from poolkeeper.api.job_status import RecordPages
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.controller.cluster import Ref
from poolkeeper.controller.record_store import archive_name
from poolkeeper.jobs.ledger import Ledger
from poolkeeper.jobs.records import TryRecord, unpack
from poolkeeper.jobs.task_events import Outcome

if TYPE_CHECKING:
    from poolkeeper.jobs.items import Items

_NOT_FAILURES = (Outcome.SUCCEEDED, Outcome.INTERRUPTED, Outcome.STOPPED)


class TaskTry(NamedTuple):
    """The record of one try of a task that has ended. A figure that the backend could not give is None."""

    task: int
    item: str | None
    rerun: int
    attempt: int
    outcome: str
    exit_code: int | None
    started: str | None
    seconds: float | None
    peak_memory: int | None
    booked_memory: int | None
    pool: str | None
    node: str | None
    capacity: str | None
    cost: float | None

    @property
    def failed(self) -> bool:
        return self.outcome not in _NOT_FAILURES


class TryList(NamedTuple):
    """A job's recorded tries, with an explanation if some are missing."""

    # Sorted by task, and then in the order in which the tries ended.
    tries: list[TaskTry]
    # A sentence that says which tries are missing, and why. Empty if none is.
    gap: str


def _as_try(row: TryRecord, items: Sequence[str]) -> TaskTry:
    cost = None
    if row.price_an_hour is not None and row.seconds is not None:
        cost = float(f"{row.price_an_hour * row.seconds / 3600:.4g}")
    return TaskTry(
        task=row.task,
        item=items[row.task] if items else row.item,
        rerun=row.rerun,
        attempt=row.attempt,
        outcome=row.outcome,
        exit_code=row.exit_code,
        started=timestamp(row.started) if row.started else None,
        seconds=row.seconds,
        peak_memory=None if row.peak_mib is None else row.peak_mib << 20,
        booked_memory=row.booked_memory,
        pool=row.pool,
        node=row.node,
        capacity=row.capacity,
        cost=cost,
    )


def recent_tries(job: JobView) -> list[TaskTry]:
    """The tries whose records are in the job's status, in the order in which they ended."""
    return _unpacked(job, job.status.records.pages if job.status.records else ())


def _unpacked(job: JobView, pages: Sequence[str]) -> list[TaskTry]:
    try:
        return [_as_try(row, job.spec.get("items", ())) for page in pages for row in unpack(page)]
    except ValueError as error:
        raise Problem(Reason.LEDGER_UNREADABLE, f"the records of job {job.name} can't be read: {error}") from None


async def all_tries(session: Session, job: JobView) -> TryList:
    records = job.status.records or RecordPages()
    why_missing = "are no longer kept"
    archived: dict[int, str] = {}
    try:
        for number in records.archives:
            data = await session.cluster.read_config_map(session.namespace, archive_name(job.original_uid, number))
            if data:
                archived |= {int(key): base64.b64encode(page).decode() for key, page in data.values.items()}
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        why_missing = "are in ConfigMaps, which you may not read"
    earlier = [page for number, page in sorted(archived.items()) if number < records.first_page]
    tries = sorted(_unpacked(job, [*earlier, *records.pages]), key=attrgetter("task"))
    if missing := records.tries - len(tries):
        return TryList(tries, f"The first {missing} of {records.tries} tries {why_missing}")
    # A task that was cancelled may have had no try.
    if records.tries < job.status.succeeded + job.status.failed - len(job.to_cancel):
        return TryList(tries, "Tries that ended under an earlier release have no records")
    return TryList(tries, "")


async def ledger_of(session: Session, job: JobView) -> Ledger:
    from poolkeeper.controller.ledger_store import LedgerStore

    ref = Ref(names.JOB_KIND, session.namespace, job.name, job.body["metadata"]["uid"])
    return await LedgerStore(session.cluster, ref, job.status.ledger or "").load(job.original_uid, created=0)


async def failed_tasks(session: Session, job: JobView) -> BitMap:
    """The indexes of the failed tasks, from the ledger if the list in the status is truncated.

    A user who may not read the ledger gets the truncated list.
    """
    with contextlib.suppress(Problem):
        if len(job.failed) < job.status.failed:
            return (await ledger_of(session, job)).failed
    return job.failed


async def succeeded_tasks(session: Session, job: JobView) -> BitMap:
    """The indexes of the tasks that succeeded, from the ledger if the list in the status is truncated.

    A user who may not read the ledger gets the truncated list.
    """
    with contextlib.suppress(Problem):
        if len(job.succeeded) < job.status.succeeded:
            return (await ledger_of(session, job)).succeeded
    return job.succeeded


class _ByIndex(Mapping[int, str]):
    def __init__(self, items: Sequence[str]) -> None:
        self._items = items

    def __getitem__(self, index: int) -> str:
        if not 0 <= index < len(self._items):
            raise KeyError(index)
        return self._items[index]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._items)))

    def __len__(self) -> int:
        return len(self._items)


async def pinned_rows(session: Session, job: JobView) -> "Items":
    """The rows of the sheet as the operator pinned it. Only for a job whose sheet has been read."""
    from poolkeeper.api.job import ItemsFrom
    from poolkeeper.controller.pins import pinned_sheet

    source = ItemsFrom.model_validate(job.spec["itemsFrom"], extra="ignore")
    ledger = await ledger_of(session, job)
    sheet = await pinned_sheet(session.cluster, session.namespace, ledger, source)
    return sheet.items


async def items_of(session: Session, job: JobView) -> Mapping[int, str]:
    """The job's items by index. A user who can't read the sheet gets only the items of tasks with recent records."""
    # These take a tenth of a second to import, and `list` and `status` seldom need them.
    from poolkeeper.api.matrix import read_matrix
    from poolkeeper.jobs.items import Combinations

    if "matrix" in job.spec and job.status.total:
        return _ByIndex(Combinations(read_matrix(job.spec["matrix"])).items)
    if "itemsFrom" not in job.spec or not job.status.total:
        return _ByIndex(job.spec.get("items", ()))
    with contextlib.suppress(Problem):
        return _ByIndex((await pinned_rows(session, job)).items)
    return {task_try.task: task_try.item for task_try in recent_tries(job) if task_try.item is not None}
