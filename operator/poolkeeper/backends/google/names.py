"""The ids and labels of our Batch jobs. Running Batch jobs carry them, so their forms must never change."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.backends.google.states import TaskLog
from poolkeeper.backends.history import RunId
from poolkeeper.jobs.indexes import runs
from poolkeeper.jobs.snapshot import JobRef

_LONGEST_LABEL = 63


class Label(NamedTuple):
    """One label of a Google Cloud resource, by which Batch jobs can be listed."""

    key: str
    value: str


MANAGED_BY = Label("managed-by", "poolkeeper")
NAMESPACE_KEY = "poolkeeper-namespace"
JOB_UID_KEY = "poolkeeper-job-uid"
POOL_KEY = "poolkeeper-pool"
# Two pools' names can give one value of `POOL_KEY`.
POOL_DIGEST_KEY = "poolkeeper-pool-digest"
DIGEST_KEY = "poolkeeper-wave"


def job_id(name: str, uid: str, wave_number: int) -> str:
    short_name = re.sub(r"[^a-z0-9]", "-", name)[:16]
    return f"pk-{short_name}-{uid.replace('-', '')}-{wave_number}"


def wave_digest(run: RunId, attempt: int, indexes: AbstractBitMap) -> str:
    """A digest of the tries that a Batch job holds. The id can't tell, since a restore can reuse a wave's number."""
    held = json.dumps([*run, attempt, *runs(indexes)])
    return hashlib.sha256(held.encode()).hexdigest()[:32]


def logs_query(job_uid: str, name: str) -> str:
    """A Cloud Logging filter for the output of all the job's waves."""
    id_prefix = job_id(name, job_uid, 0).removesuffix("0")
    return f'log_id("batch_task_logs") AND labels.task_group_name:"/jobs/{id_prefix}"'


def tasks_query(logs: Sequence[TaskLog]) -> str:
    """A Cloud Logging filter for these tasks. A task's id has been seen with and without text after its position."""
    positions: dict[str, list[str]] = {}
    for log in logs:
        positions.setdefault(log.wave.batch_uid, []).append(str(log.position))
    return " OR ".join(
        f'(labels.job_uid={json.dumps(uid)} AND labels.task_id=~"-group0-({"|".join(numbers)})($|/)")'
        for uid, numbers in positions.items()
    )


def label_value(text: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "-", text.lower())[:_LONGEST_LABEL]


def label_key(text: str) -> str:
    key = label_value(text)
    if re.match(r"(?!batch-|goog-|google-)[a-z]", key):
        return key
    return f"x-{key}"[:_LONGEST_LABEL]


def owner_labels(job: JobRef, pool_name: str) -> dict[str, str]:
    names = {NAMESPACE_KEY: job.namespace, POOL_KEY: pool_name, "poolkeeper-job": job.name}
    return {key: label_value(value) for key, value in names.items()} | dict([MANAGED_BY, (JOB_UID_KEY, job.uid)])


def pool_digest(pool_name: str) -> str:
    return hashlib.sha256(pool_name.encode()).hexdigest()[:16]


def pool_marks(pool_name: str) -> tuple[str, str]:
    """The values by which a wave can name its pool: the digest, or the name if the wave has no digest label."""
    return pool_digest(pool_name), label_value(pool_name)


def installation_label(installation: str) -> Label:
    """A mark that is no valid label value is hashed, since cutting it could give two installations one label."""
    is_valid = label_value(installation) == installation
    value = installation if is_valid else hashlib.sha256(installation.encode()).hexdigest()[:_LONGEST_LABEL]
    return Label("poolkeeper-installation", value)
