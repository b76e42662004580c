"""What a pool holds of a job's runs. After a restore from an older backup, a pool holds more than the ledger knows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.jobs.snapshot import JobRef


class RunId(NamedTuple):
    """Identifies one run of a job. A restore can reuse a run's number, so the start time is part of the id."""

    number: int
    # When the run began, in milliseconds. 0 for a first run, and for a run of an earlier release.
    began: int = 0

    @classmethod
    def of(cls, job: JobRef) -> "RunId":
        return cls(job.rerun, job.began)


@dataclass(frozen=True)
class RunHistory:
    """What `Backend.check_history` found of a job in one pool."""

    # The tasks that each run held. The present run and earlier runs may be left out.
    runs: Mapping[RunId, AbstractBitMap] = field(default_factory=dict)
    # True if work that the ledger doesn't know has been told to end, and may still be running.
    is_ending: bool = False


def tasks_by_run(held: Iterable[tuple[RunId, Iterable[int]]]) -> dict[RunId, BitMap]:
    runs: dict[RunId, BitMap] = {}
    for run, tasks in held:
        runs.setdefault(run, BitMap()).update(tasks)
    return runs


def run_meant(job: JobRef, known: Iterable[RunId]) -> RunId:
    """The run that a user means. A user gives only a number, and means the latest run with that number."""
    if job.began:
        return RunId.of(job)
    return max((run for run in known if run.number == job.rerun), default=RunId.of(job))
