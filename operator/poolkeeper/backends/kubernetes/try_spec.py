"""Records what a try was given when it was admitted, and names the try's pod."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobRef

Capacity = Literal["Spot", "Dedicated"]


class TrySpec(BaseModel):
    """Holds what a try was given when it was admitted. It is stored in a pod annotation, to survive a restart."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    pool: str
    job: JobRef
    task: int
    attempt: int
    request: Resources
    # The number of the slice of the pool's budget in which the try is booked.
    slice: int
    capacity: Capacity
    timeout: float | None
    expected_seconds: float | None
    # The settings digest: a hash of the settings that the pod was made from. See `settings_digest_of`.
    terms: str

    @property
    def pod_name(self) -> str:
        return pod_name(self.job, self.task)


def pod_name(job: JobRef, task: int) -> str:
    """Every try of a task has this name, so the API server itself refuses a second pod while the first is there."""
    digest = hashlib.sha256(job.uid.encode()).hexdigest()[:10]
    prefix = job.name[:40].replace(".", "-").rstrip("-")
    return f"{prefix}-{task}-{digest}"
