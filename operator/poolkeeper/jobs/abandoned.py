"""Tries that a pool left running in its cloud when it was abandoned, or vanished."""

from pyroaring import BitMap

from poolkeeper.jobs.indexes import including
from poolkeeper.jobs.ledger import AbandonedWork, Ledger


def record_pool_gone(ledger: Ledger, pool_name: str, pool_uid: str) -> None:
    work = AbandonedWork(pool_name, ledger.run, BitMap(ledger.shares[pool_uid].submitted))
    ledger.abandoned = (ledger.abandoned or {}) | {pool_uid: work}


def pool_uids(ledger: Ledger, pool_name: str) -> list[str]:
    """The uids of the earlier pools of this name whose tries have yet to be ended."""
    return [uid for uid, work in (ledger.abandoned or {}).items() if work.pool == pool_name]


def record_work_ended(ledger: Ledger, pool_uid: str) -> None:
    assert ledger.abandoned
    ledger.abandoned = {uid: work for uid, work in ledger.abandoned.items() if uid != pool_uid} or None


def record_success(ledger: Ledger, index: int) -> None:
    """Marks a task that succeeded while an abandoned try of an earlier run could still replace its results.

    An abandoned try of the present run has the same inputs, so it can do no harm. A task is marked only once, since
    its next redo comes after the user has been told to end the abandoned try.
    """
    for work in (ledger.abandoned or {}).values():
        if work.run != ledger.run and index in work.tasks:
            work.tasks.remove(index)
            ledger.redone_beside_abandoned = including(ledger.redone_beside_abandoned, index)
