"""A rig for jobs that have deadlines and caps."""

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.bills import BILLING, PRICES
from tests.support.random_lab import on_spot
from tests.support.rig import Rig

MINUTE = 60
NO_SPOT = Trace(300, (0,))
PLENTY = Trace(300, (99,))


class PricedRig(Rig):
    """Its pools buy nodes for deadlines, and a task fills a node unless it asks for fewer cores."""

    def __init__(self, backend, trace):
        super().__init__(backend, BILLING.get(backend), trace=trace)
        self._minutes = {}
        self.tasks.fate = lambda run: TryOutcome(self._minutes[run.job_uid] * MINUTE)

    def add_pools(self, names, nodes, fallback="ForDeadlines", prices=PRICES):
        spot = on_spot(self.backend, {"fallback": fallback, "maxDedicatedNodes": nodes})
        return [self.pool(name, maxNodes=nodes, prices=prices, **spot) for name in names]

    def submit(self, name, pools, count, minutes, gives_guess=True, cpu=4, **fields):
        if gives_guess:
            fields["expectedTaskDuration"] = f"{minutes}m"
        job = self.job(name, pools=list(pools), count=count, resources={"cpu": cpu}, **fields)
        self._minutes[job.uid] = minutes
        return job

    def is_at_risk(self, job):
        return self.condition(job, "DeadlineAtRisk").get("status") == "True"
