"""What a job's cap leaves for dedicated nodes."""

from poolkeeper.planning import cap
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.rates import PriceList
from poolkeeper.planning.snapshot import JobInPool, JobMemory, PoolCapacity, QueuedJob, QueueSnapshot
from tests.support.builders import make_job, make_pool, observed

HOUR = 3600


def tasks_affordable_on_dedicated(usable_spot, booting_spot):
    """Four one-hour tasks, each on a node of its own, are nine tenths done."""
    spot = {"fallback": "ForDeadlines", "maxDedicatedNodes": 8}
    pool = make_pool("azure", maxNodes=8, spot=spot, prices={"spot": 0.3, "dedicated": 1})
    seen = observed(pool, dedicated=4, spot=usable_spot)
    seen.nodes.spot.booting = booting_spot
    running = dict.fromkeys(range(4), 0.0)
    snapshot = make_job(100, cpu=4, expectedTaskDuration="1h").whole_snapshot()._replace(running=running)
    job = QueuedJob(snapshot, {pool.name: JobInPool(pool, 4, running)}, JobMemory())
    queue = QueueSnapshot([job], {pool.name: PoolCapacity(pool, seen)}, Pace())
    return cap.review(job, 36, queue, PriceList(queue.pace, queue.pools), 0.9 * HOUR).funds.dedicated_tasks


def test_work_counts_as_done_on_spot_only_where_a_spot_node_could_have_run_it():
    without_spot = tasks_affordable_on_dedicated(usable_spot=0, booting_spot=0)
    assert tasks_affordable_on_dedicated(usable_spot=0, booting_spot=4) == without_spot
    # 3.6 hours of work that were paid at 0.3 and not at 1 leave 2.5 less, and a dedicated task costs 0.7 more.
    assert without_spot - tasks_affordable_on_dedicated(usable_spot=4, booting_spot=0) in (3, 4)
