"""What a pool holds of a job's runs. After a restore from an older backup, that is more than the ledger knows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.jobs.snapshot import JobRef


class RunId(NamedTuple):
    """A restore can use a number again, so it takes both to name a run."""

    number: int
    # In milliseconds. 0 for a first run, and for a run of an earlier release.
    began: int = 0

    @classmethod
    def of(cls, job: JobRef) -> "RunId":
        return cls(job.rerun, job.began)


@dataclass(frozen=True)
class RunHistory:
    # The tasks that each run held. Those of the present run and of earlier ones may be left out.
    runs: Mapping[RunId, AbstractBitMap] = field(default_factory=dict)
    # Something that the ledger doesn't know has been told to end, and may still run.
    is_ending: bool = False


def tasks_by_run(held: Iterable[tuple[RunId, Iterable[int]]]) -> dict[RunId, BitMap]:
    runs: dict[RunId, BitMap] = {}
    for run, tasks in held:
        runs.setdefault(run, BitMap()).update(tasks)
    return runs


def run_meant(job: JobRef, known: Iterable[RunId]) -> RunId:
    """A user names a run by its number alone, and means the latest that had it."""
    if job.began:
        return RunId.of(job)
    return max((run for run in known if run.number == job.rerun), default=RunId.of(job))
