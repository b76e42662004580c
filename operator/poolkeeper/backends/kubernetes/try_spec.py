"""What a try was given when it was admitted. It is kept on its pod, so that a restart finds it there."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobRef

Capacity = Literal["Spot", "Dedicated"]


class TrySpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    pool: str
    job: JobRef
    task: int
    attempt: int
    request: Resources
    # Where it is booked in the pool's budget.
    slice: int
    capacity: Capacity
    timeout: float | None
    expected_seconds: float | None
    # A digest of the settings that its pod was made from.
    terms: str

    @property
    def pod_name(self) -> str:
        return pod_name(self.job, self.task)


def pod_name(job: JobRef, task: int) -> str:
    """The same for every try of a task, so the API server itself refuses a second pod while the first is there."""
    digest = hashlib.sha256(job.uid.encode()).hexdigest()[:10]
    return f"{job.name[:40].replace('.', '-').rstrip('-')}-{task}-{digest}"
