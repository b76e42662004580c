"""The ids of Batch jobs and tasks. Running jobs are found by them, so they never change."""

import re

from pyroaring import AbstractBitMap

from poolkeeper.jobs.ledger import UID_PATTERN

# A block is this many tasks whose ids share a prefix. A poll lists only the blocks that have tasks in flight.
BLOCK = 100
# How many characters of the pool's uid a Batch job's id holds.
POOL_CHARACTERS = 8


def job_prefix(job_uid: str, pool_uid: str = "") -> str:
    return f"pk-{job_uid}-{pool_uid[:POOL_CHARACTERS]}"


def job_id(job_uid: str, pool_uid: str, rerun: int, generation: int = 0) -> str:
    suffix = f"-{generation}" if generation else ""
    return f"{job_prefix(job_uid, pool_uid)}-{rerun}{suffix}"


def generation(batch_job_id: str, first_id: str) -> int | None:
    """Return the Batch job's generation, or None unless it is `first_id` or a later Batch job of the same run."""
    found = re.fullmatch(rf"{re.escape(first_id)}(-(?P<generation>[0-9]+))?", batch_job_id)
    return int(found["generation"] or 0) if found else None


def run_number(batch_job_id: str) -> int | None:
    found = re.fullmatch(f"pk-{UID_PATTERN}-[^-]+-(?P<run>[0-9]+)(-[0-9]+)?", batch_job_id)
    return int(found["run"]) if found else None


def job_uid(batch_job_id: str) -> str | None:
    found = re.match(f"pk-(?P<uid>{UID_PATTERN})-", batch_job_id)
    return found["uid"] if found else None


def pool_part(batch_job_id: str) -> str:
    found = re.match(f"pk-{UID_PATTERN}-(?P<pool>[^-]+)-", batch_job_id)
    return found["pool"] if found else ""


def task_id(index: int, attempt: int) -> str:
    return f"{index:06}-{attempt}"


def parse_task_id(text: str) -> tuple[int, int] | None:
    """Return the index and the attempt, or None if the id is not one of ours."""
    index, _, attempt = text.partition("-")
    return (int(index), int(attempt)) if index.isdecimal() and attempt.isdecimal() else None


def block_prefix(block: int) -> str:
    return f"{block:04}"


def blocks_of(indexes: AbstractBitMap) -> list[int]:
    blocks = []
    start = 0
    last = indexes.max() if indexes else -1
    while start <= last:
        block = indexes.next_set_bit(start) // BLOCK
        blocks.append(block)
        start = (block + 1) * BLOCK
    return blocks
