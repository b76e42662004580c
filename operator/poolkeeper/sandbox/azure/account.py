"""The state that all parts of the emulator share."""

import asyncio
import random
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from pathlib import Path

from azure.core.utils import CaseInsensitiveDict

from poolkeeper.sandbox.azure.behaviour import AzureBehaviour
from poolkeeper.sandbox.azure.model import JobRecord, PoolRecord, now
from poolkeeper.sandbox.bucket_mounts import BucketMounts
from poolkeeper.sandbox.containers import Engine


@dataclass
class Account:
    """The emulated Batch account: its pools, jobs and behaviour, and the speed of its clock."""

    name: str
    folder: Path
    speedup: float
    # Without a container engine, commands run on the host and nothing is mounted.
    engine: Engine | None = None
    endpoint: str = ""
    behaviour: AzureBehaviour = field(default_factory=AzureBehaviour)
    pools: MutableMapping[str, PoolRecord] = field(default_factory=CaseInsensitiveDict)
    jobs: MutableMapping[str, JobRecord] = field(default_factory=CaseInsensitiveDict)
    mounts: BucketMounts = field(default_factory=BucketMounts)
    chance: random.Random = field(default_factory=lambda: random.Random(0))
    may_schedule: asyncio.Event = field(default_factory=asyncio.Event)

    def real(self, service_seconds: float) -> float:
        """Convert a duration on the service's fast clock to real seconds."""
        return service_seconds / self.speedup

    def since(self, moment: float) -> float:
        """Return the time since `moment`, in seconds on the service's fast clock."""
        return (now() - moment) * self.speedup

    def settled(self, moment: float) -> bool:
        """Whether a transitional state that began at `moment`, such as deleting, has lasted long enough to end."""
        return self.since(moment) >= self.behaviour.transition_seconds

    def spell(self, value: str) -> str:
        """Return an enum's value in the case in which the service is set to send it."""
        return value if self.behaviour.capitalises_enums else value.lower()
