"""What the BatchQuotas that match a job allow it just now. `planning/quotas.py` works that out."""

import math
from typing import NamedTuple

from poolkeeper.api.conditions import Cause


class JobLimits(NamedTuple):
    """One job's part of its quotas' cores and budgets."""

    # Tasks start only while the job holds fewer slots than `slots`. Pools give back queued tasks beyond `max_running`.
    slots: float = math.inf
    max_running: float = math.inf
    # Which quota gives the job fewer slots than it could use, if one does.
    slots_cause: Cause | None = None
    # The cost that the job may reach. None while its budgets are ample for all their jobs.
    cap: float | None = None
    # What the job says if it stops at `cap`.
    cap_cause: Cause | None = None


NO_LIMITS = JobLimits()
