"""The dashboard and the alerts on a real Prometheus that scrapes the operator, and the operator's logs."""

import json
import math
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import pytest
import yaml

from poolkeeper.api import names
from poolkeeper.sandbox import programs
from poolkeeper.sandbox.certificates import LOOPBACK
from poolkeeper.sandbox.service import Service, free_ports
from tests.support.cluster import JOB, POOL, Namespace, eventually
from tests.support.kubelet import PlayedKubelet

pytestmark = pytest.mark.long

FILES = Path(__file__).parents[2] / "charts/poolkeeper/files"
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
(GROUP,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"].removeprefix("Poolkeeper"): rule for rule in GROUP["rules"]}
STEP = "250ms"
AWKWARD = "one\ntwo\rthree\u2028four"
PRICES = {"spot": 0.3, "dedicated": 1}
LATE = {"finishWithin": "1s", "expectedTaskDuration": "1h"}


class Prometheus:
    def __init__(self, session):
        self._session = session

    async def get(self, path, **params):
        async with self._session.get(f"/api/v1/{path}", params=params) as response:
            answer = await response.json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    async def query(self, expression):
        return (await self.get("query", query=expression))["result"]

    async def sees(self, expression):
        return await eventually(lambda: self.query(expression), lambda: expression)

    async def values_since(self, start, expression):
        # Finer than the scrapes and past the latest, so that no sample falls between or after the steps.
        data = await self.get("query_range", query=expression, start=start, end=time.time() + 0.1, step="50ms")
        return [(series["metric"], float(value)) for series in data["result"] for _, value in series["values"]]

    async def matches(self, alert, namespace=None):
        """The pools for which the alert is pending or firing, or will be at its next evaluation."""
        found = [series["metric"] for series in await self.query(RULES[alert]["expr"])]
        return [labels.get("pool") for labels in found if labels.get("namespace") == namespace]

    async def fires(self, alert, namespace=None):
        """Returns its summary."""
        wanted = (RULES[alert]["alert"], namespace, "firing")

        async def probe():
            for each in (await self.get("alerts"))["alerts"]:
                if (each["labels"]["alertname"], each["labels"].get("namespace"), each["state"]) == wanted:
                    return each["annotations"]
            return None

        annotations = await eventually(probe, lambda: f"{alert} is not firing")
        assert not re.search(r"<no value>|<error|\{\{", str(annotations))
        return annotations["summary"]


@pytest.fixture(scope="module")
async def server(sandbox, tmp_path_factory):
    binaries = await programs.install(programs.PROMETHEUS)
    folder, address = tmp_path_factory.mktemp("prometheus"), f"{LOOPBACK}:{free_ports(1)[0]}"
    impatient = GROUP | {"rules": [rule | {"for": "500ms"} for rule in GROUP["rules"]]}
    (folder / "alerts.yaml").write_text(yaml.safe_dump({"groups": [impatient]}))
    target = f"{LOOPBACK}:{sandbox.env['POOLKEEPER_METRICS_PORT']}"
    config = {
        "global": {"scrape_interval": STEP, "evaluation_interval": STEP},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{"job_name": "any-name", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    options = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
    service = Service([binaries / "prometheus", *options, f"--web.listen-address={address}"], folder / "prometheus.log")
    service.start()
    try:
        async with aiohttp.ClientSession(f"http://{address}") as session:
            await service.wait_for(session, "/-/ready")
            yield Prometheus(session)
    finally:
        await service.stop()


@pytest.fixture
async def prometheus(server, operator):
    await operator.start()
    await server.sees("poolkeeper_leader == 1")
    return server


@pytest.fixture
async def idle_pool(kube, prometheus):
    """An Azure pool that Prometheus has seen, and has nothing to say about."""
    await kube.pool("azure", prices=PRICES)
    await prometheus.sees(f'poolkeeper_pool_condition{{namespace="{kube.name}", condition="Ready"}} == 1')
    assert [alert for alert in RULES if await prometheus.matches(alert, kube.name)] == []


async def pod_without_an_image(kube, name):
    kubelet = await PlayedKubelet(kube).open()
    await kube.pool("kubernetes", name, prices=PRICES)
    await kube.job(name, pool=name, image="absent")
    await kubelet.set_status(await kubelet.bind(), {"waiting": {"reason": "ErrImagePull"}})


async def end_pods(kube):
    await kube.edit(JOB, "pods", suspend=True)
    for pod in await kube.list("pods"):
        await PlayedKubelet(kube).end(pod)


async def apply_quota(kube, **spec):
    quota = {"apiVersion": names.API_VERSION, "kind": names.QUOTA_KIND, "metadata": {"name": "team"}, "spec": spec}
    await kube.kubectl("apply", "--filename=-", stdin=json.dumps(quota))


def interpolate(query, namespace):
    variables = {"$namespace": namespace, "$pool": ".+", "$__rate_interval": "10s", "$__range": "1h"}
    for variable, value in variables.items():
        query = query.replace(variable, value)
    return query


async def test_every_alert_loads_and_says_what_to_do(prometheus):
    (loaded,) = (await prometheus.get("rules"))["groups"]
    assert [rule["name"] for rule in loaded["rules"]] == [rule["alert"] for rule in RULES.values()]
    for rule in RULES.values():
        # The rules run with a shorter `for`, so this is where Prometheus parses the real one.
        assert await prometheus.query(f"up[{rule['for']}]")
        assert rule["labels"]["severity"] in ("warning", "critical")
        assert rule["annotations"].keys() == {"summary", "description"}


def test_panels_fill_the_grid_without_overlapping():
    boxes = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(box["y"] + y, box["x"] + x) for box in boxes for y in range(box["h"]) for x in range(box["w"])]
    assert sorted(cells) == [(y, x) for y in range(max(cells)[0] + 1) for x in range(24)]


async def test_every_query_of_the_dashboard_shows_what_happened(kube, prometheus, idle_pool, azure, tasks):
    start, ours = time.time(), f'namespace="{kube.name}"'
    azure.behaviour.spot_capacity = 0
    await apply_quota(kube, maxCores=100, budget={"amount": 1000})
    await kube.job("waits", suspend=True)
    await pod_without_an_image(kube, "pods")
    await kube.job(script=f"{tasks.gate()}; exit $TASK_INDEX", count=2, resources={"cpu": 4}, **LATE)
    await prometheus.sees(f'poolkeeper_pool_condition{{{ours}, condition="CapacityShort"}} == 1')
    azure.behaviour.spot_capacity = None
    await prometheus.sees(f'poolkeeper_tasks{{{ours}, state="running"}} == 2')
    await prometheus.sees(f"poolkeeper_quota_cores{{{ours}}} > 0")
    azure.preempt((await kube.status(POOL, "pool"))["azure"]["poolId"], 1)
    await prometheus.sees(f"poolkeeper_preemptions_total{{{ours}}} > 0")
    tasks.open()
    await kube.ended()
    await prometheus.sees(f"poolkeeper_quota_spent{{{ours}}} > 0")
    await prometheus.sees(f'increase(poolkeeper_spend_total{{{ours}, owner="(none)"}}[1h]) > 0')
    azure.behaviour.error_rate = 1
    await prometheus.sees(f'poolkeeper_pool_condition{{{ours}, pool="pool", condition="Ready"}} == 0')

    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            values = await prometheus.values_since(start, interpolate(target["expr"], kube.name))
            assert any(0 < value < math.inf for _, value in values), (panel["title"], target["expr"])
            in_legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
            assert all(in_legend <= labels.keys() for labels, _ in values), panel["title"]

    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            match = {"match[]": interpolate(selector, kube.name)}
            offered[variable["name"]] = await prometheus.get(f"label/{label}/values", **match)
    assert kube.name in offered["namespace"] and offered["pool"] == ["pods", "pool"]
    await end_pods(kube)


async def test_unmet_demand_fires_but_not_for_pools_that_only_observe(kube, prometheus, idle_pool, azure):
    azure.behaviour.spot_capacity = 0
    for backend in ("azure", "google", "local"):
        await kube.pool(backend, name=backend, minNodes=2, scaling={"mode": "Observe"})
    await kube.edit(POOL, "pool", minNodes=2)
    assert f"{kube.name}/pool" in await prometheus.fires("DemandUnmet", kube.name)
    await prometheus.sees(f'count(poolkeeper_pool_demand_cores{{namespace="{kube.name}"}} == 8) == 4')
    assert set(await eventually(lambda: prometheus.matches("DemandUnmet", kube.name))) == {"pool"}


async def test_unmet_demand_is_silent_for_an_observed_pool_that_misses_its_own_target(kube, prometheus, azure):
    azure.behaviour.spot_capacity = 0
    await kube.pool("azure", minNodes=2)
    await kube.shows(POOL, "pool", "CapacityShort", "AllocationFailed")
    await kube.edit(POOL, "pool", scaling={"mode": "Observe"})
    await kube.shows(POOL, "pool", "Ready", "Observing")
    await prometheus.sees(f'timestamp(poolkeeper_pool_supply_cores{{namespace="{kube.name}"}}) > {time.time()}')
    assert not await prometheus.matches("DemandUnmet", kube.name)


async def test_preempted_nodes_that_stay_fire(kube, prometheus, idle_pool, azure):
    await kube.edit(POOL, "pool", scaling={"formula": "$TargetLowPriorityNodes = 2;"})
    status = await kube.until(POOL, "pool", lambda status: status["supply"] == 8)
    # An active pool would have them removed.
    await kube.edit(POOL, "pool", scaling={"mode": "Observe"})
    await kube.shows(POOL, "pool", "Ready", "Observing")
    azure.preempt(status["azure"]["poolId"], 1)
    assert (await prometheus.fires("PreemptedNodesAccumulating", kube.name)).startswith("50% of the nodes")


async def test_a_failing_formula_fires(kube, prometheus, idle_pool):
    await kube.edit(POOL, "pool", scaling={"formula": "x = avg($PendingTasks.GetSample(TimeInterval_Day));"})
    assert f"{kube.name}/pool" in await prometheus.fires("FormulaFailing", kube.name)


async def test_an_exhausted_quota_fires_its_alert(kube, prometheus, idle_pool, azure):
    azure.behaviour.spot_core_quota = 0
    await kube.job()
    assert f"{kube.name}/pool" in await prometheus.fires("QuotaBlocked", kube.name)


async def test_a_nearly_spent_budget_fires_until_it_is_raised(kube, prometheus, idle_pool):
    await apply_quota(kube, budget={"amount": 1000})
    await kube.job(script="sleep 1")
    await kube.succeeded()
    (spent,) = await prometheus.sees(f'poolkeeper_quota_spent{{namespace="{kube.name}"}} > 0')
    assert not await prometheus.matches("BudgetNearlySpent", kube.name)
    await apply_quota(kube, budget={"amount": float(spent["value"][1])})
    assert f"{kube.name}/team" in await prometheus.fires("BudgetNearlySpent", kube.name)
    await apply_quota(kube, budget={"amount": 2000})
    await prometheus.sees(f'poolkeeper_quota_budget{{namespace="{kube.name}"}} == 2000')
    assert not await prometheus.matches("BudgetNearlySpent", kube.name)


async def test_a_pod_that_cannot_start_fires(kube, prometheus, idle_pool):
    await pod_without_an_image(kube, "pods")
    assert f"{kube.name}/pods" in await prometheus.fires("PodsStuck", kube.name)
    await end_pods(kube)


async def test_a_late_job_fires_until_it_ends(kube, prometheus, idle_pool, tasks):
    await kube.job(script=tasks.gate(), **LATE)
    assert f"{kube.name}/pool" in await prometheus.fires("DeadlineAtRisk", kube.name)
    tasks.open()
    await prometheus.sees(f'poolkeeper_jobs{{namespace="{kube.name}", phase="Succeeded"}} == 1')
    await prometheus.sees(f'poolkeeper_jobs_deadline_at_risk{{namespace="{kube.name}"}} == 0')


async def test_a_pool_that_cannot_work_fires_with_its_job_and_its_cleanup(kube, prometheus, idle_pool, azure):
    await kube.job(pool="absent")
    assert f"{kube.name}/absent wait with PoolNotFound" in await prometheus.fires("JobWaiting", kube.name)
    azure.behaviour.error_rate = 1
    assert f"{kube.name}/pool" in await prometheus.fires("PoolNotReady", kube.name)
    await kube.delete(POOL, "pool", wait=False)
    assert "ElasticPool" in await prometheus.fires("CleanupBlocked", kube.name)


async def test_an_orphaned_pool_fires_its_alert(kube, operator, prometheus, idle_pool, other_client):
    await kube.pool("azure", name="lost")
    await kube.ready("lost")
    await operator.stop()
    await kube.force_delete(POOL, "lost")
    await operator.start()
    assert "myaccount.westeurope.batch.azure.com holds 1 " in await prometheus.fires("Orphans", kube.name)


async def log_of_awkward_pool(kube, operator):
    logged = operator.log.stat().st_size
    await kube.pool("google", google={"extraJobFields": {AWKWARD: {"taskCount": 1}}})
    assert AWKWARD in await kube.shows(POOL, "pool", "Ready", "InvalidSpec")
    await kube.empty()
    return operator.log.read_bytes()[logged:].decode().splitlines()


async def test_a_plain_log_line_names_its_object_and_users_text_cannot_break_it(kube, operator):
    lines = await log_of_awkward_pool(kube, operator)
    assert all(re.match(r"[\d-]+ [\d:,]+ [A-Z]+ \S+ ", line) for line in lines), lines
    (line,) = (line for line in lines if repr(AWKWARD)[1:-1] in line)
    assert f" WARNING ElasticPool/{kube.name}/pool InvalidSpec: " in line


async def test_operator_down_fires_without_a_replica_and_without_a_leader(sandbox, prometheus, operator):
    async def silent():
        return not await prometheus.matches("OperatorDown")

    await eventually(silent)
    await operator.stop()
    await prometheus.fires("OperatorDown")

    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    held = {"holderIdentity": "another-replica", "leaseDurationSeconds": 3600, "renewTime": now}
    lease = {"metadata": {"name": "monitoring"}, "spec": held}
    await sandbox.control_plane.create("/apis/coordination.k8s.io/v1/namespaces/default/leases", lease)
    await operator.start(POOLKEEPER_LEASE="default/monitoring")
    await prometheus.sees(f"({RULES['OperatorDown']['expr']}) and on () poolkeeper_leader == 0")


async def test_a_json_log_line_names_its_object_and_keeps_users_text(sandbox, operator):
    await operator.start(POOLKEEPER_LOG_FORMAT="json")
    kube = await Namespace(sandbox, "json-logs").open()
    records = map(json.loads, await log_of_awkward_pool(kube, operator))
    (record,) = (record for record in records if AWKWARD in record["message"])
    assert record.keys() == {"time", "level", "object", "message"}
    assert (record["level"], record["object"]) == ("WARNING", "ElasticPool/json-logs/pool")
