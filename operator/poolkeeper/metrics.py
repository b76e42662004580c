"""Every Prometheus metric."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_POOL = ["namespace", "pool"]
# A namespace's first 50 owners have series of their own. Later ones share the owner "(others)".
_OWNER = ["namespace", "owner"]
_QUOTA = ["namespace", "quota"]
_CALL_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 30)

SUPPLY = Gauge("poolkeeper_pool_supply_cores", "Cores that can run a task now.", _POOL)
DEMAND = Gauge("poolkeeper_pool_demand_cores", "Cores that the scaling policy wants.", _POOL)
APPLIED_DEMAND = Gauge("poolkeeper_pool_applied_demand_cores", "Cores that the backend has been asked for.", _POOL)
QUEUED = Gauge("poolkeeper_pool_queued_cores", "Cores of the tasks that would start if there were room.", _POOL)
ALLOCATION = Gauge("poolkeeper_pool_allocation_ratio", "Share of supply handed out, by its fullest resource.", _POOL)
UTILISATION = Gauge("poolkeeper_pool_utilisation_ratio", "Share of supply booked, by its emptiest resource.", _POOL)
NODES = Gauge("poolkeeper_pool_nodes", "Nodes by capacity and state.", [*_POOL, "capacity", "state"])
PODS = Gauge("poolkeeper_pool_pods", "A kubernetes pool's pods by state.", [*_POOL, "state"])
CONDITION = Gauge("poolkeeper_pool_condition", "1 while a condition of the pool is True.", [*_POOL, "condition"])
NOT_READY = Gauge("poolkeeper_pool_not_ready", "1 while the pool is not Ready, by reason.", [*_POOL, "reason"])
CLEANUP_BLOCKED = Gauge(
    "poolkeeper_cleanup_blocked", "Deleted pools and jobs that can't be cleaned up.", [*_POOL, "kind"]
)
SPEND = Gauge("poolkeeper_pool_spend", "Node time so far at the pool's prices, in their currency.", _POOL)
SAVING = Gauge("poolkeeper_pool_saving", "How much more that node time would have cost as dedicated nodes.", _POOL)
TASKS = Gauge("poolkeeper_tasks", "Tasks of the pool's jobs: queued, running, succeeded, failed.", [*_POOL, "state"])
JOBS = Gauge("poolkeeper_jobs", "Jobs by phase.", [*_POOL, "phase"])
JOBS_WAITING = Gauge(
    "poolkeeper_jobs_waiting", "Unfinished jobs that are not Admitted, by reason and first pool.", [*_POOL, "reason"]
)
JOBS_AT_RISK = Gauge("poolkeeper_jobs_deadline_at_risk", "Unfinished jobs that are or will be late.", _POOL)
PREEMPTIONS = Counter("poolkeeper_preemptions_total", "Task tries lost to preemption or a VM fault.", _POOL)
TASKS_ENDED = Counter("poolkeeper_tasks_ended_total", "Tasks that ended for good, by result.", [*_POOL, "result"])
NODE_SECONDS = Counter("poolkeeper_node_seconds_total", "Time of nodes that are paid for.", [*_POOL, "capacity"])
QUEUE_WAIT = Histogram(
    "poolkeeper_queue_wait_seconds",
    "From a job's creation until its first task starts.",
    _POOL,
    buckets=(1, 5, 30, 120, 300, 900, 3600, 14400),
)
RECONCILE = Histogram("poolkeeper_reconcile_seconds", "One pass of a pool's loop.", _POOL, buckets=_CALL_BUCKETS)
RECONCILE_ERRORS = Counter("poolkeeper_reconcile_errors_total", "Passes that met a problem.", _POOL)
CLOUD_CALLS = Histogram(
    "poolkeeper_cloud_call_seconds",
    "Calls to a cloud, by the pool that made them.",
    [*_POOL, "backend", "call"],
    buckets=_CALL_BUCKETS,
)
CLOUD_ERRORS = Counter("poolkeeper_cloud_errors_total", "Calls to a cloud that failed.", [*_POOL, "backend"])
OWNER_SPEND = Counter("poolkeeper_spend_total", "What an owner's jobs have cost, at their pools' prices.", _OWNER)
OWNER_CORES = Gauge("poolkeeper_owner_running_cores", "Cores of an owner's running tasks.", _OWNER)
OWNER_WAITING = Gauge(
    "poolkeeper_owner_jobs_waiting", "An owner's unfinished jobs that are not Admitted.", [*_OWNER, "reason"]
)
QUOTA_CORES = Gauge("poolkeeper_quota_cores", "Cores of the running tasks of a BatchQuota's jobs.", _QUOTA)
QUOTA_MAX_CORES = Gauge("poolkeeper_quota_max_cores", "A BatchQuota's maxCores.", _QUOTA)
QUOTA_SPENT = Gauge("poolkeeper_quota_spent", "What a BatchQuota's jobs have spent in its period.", _QUOTA)
QUOTA_BUDGET = Gauge("poolkeeper_quota_budget", "A BatchQuota's budget.", _QUOTA)
ORPHANS = Gauge(
    "poolkeeper_orphans", "Cloud objects whose pool or job no longer exists.", ["namespace", "backend", "account"]
)
LEADER = Gauge("poolkeeper_leader", "1 on the replica that reconciles.")

ALL = [metric for metric in list(globals().values()) if isinstance(metric, Gauge | Counter | Histogram)]


def forget_pool(namespace: str, pool: str) -> None:
    """Removes all of a pool's series."""
    for metric in ALL:
        if "pool" in metric._labelnames:
            metric.remove_by_labels({"namespace": namespace, "pool": pool})
