"""What the API server itself accepts and refuses."""

import pytest
from pydantic import ValidationError

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from tests.support.cluster import AZURE, JOB, POOL, Refused, pool_spec

BAND = {"fromSupply": 0, "rules": [{"demand": 1}]}
JOB_SPEC = {"pool": "absent", "count": 1, "command": ["true"]}


def without(spec, field):
    return {name: value for name, value in spec.items() if name != field}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({}, "exactly one of azure, google, kubernetes, local"),
        (pool_spec("local") | {"azure": AZURE}, "exactly one of azure, google, kubernetes, local"),
        (pool_spec("local", minNodes=3), "spec.minNodes"),
        (pool_spec("local", maxNodes=0), "spec.maxNodes"),
        (pool_spec("local", node={"cpu": "lots"}), "spec.node.cpu"),
        (pool_spec("local", node={"cpu": 0}), "spec.node.cpu"),
        (pool_spec("local", node={"cpu": True}), "spec.node.cpu"),
        (pool_spec("local", node={"memory": "4GB"}), "spec.node.memory"),
        (pool_spec("local", node={"memory": "512m"}), "spec.node.memory"),
        (pool_spec("local", capacity="Spot"), "spec.capacity"),
        (pool_spec("local", limitMemory=True), "spec.limitMemory"),
        (pool_spec("local", scaling={"interval": "soon"}), "spec.scaling.interval"),
        (pool_spec("local", scaling={"interval": "0s"}), "spec.scaling.interval"),
        (pool_spec("local", scaling={"formula": "x=1"}), "spec.scaling.formula"),
        (pool_spec("local", scaling={"stepwise": [BAND, BAND]}), "spec.scaling.stepwise"),
        (pool_spec("local", scaling={"surplus": 0}), "spec.scaling.surplus"),
        (pool_spec("local", maxNode=3), "spec.maxNode"),
        (pool_spec("azure", scaling={"formula": "x=1", "stepwise": [BAND]}), "spec.scaling.formula"),
        (pool_spec("azure", spot={"fallback": "WhenShort"}), "spec.spot.maxDedicatedNodes"),
        (pool_spec("azure", spot={"fallback": "WhenShort", "maxDedicatedNodes": 3}), "spec.spot.maxDedicatedNodes"),
        (pool_spec("azure", capacity="Dedicated", spot={"fallback": "WhenShort", "maxDedicatedNodes": 1}), "fallback"),
        (pool_spec("azure", azure={"vmSize": None}), "spec.azure.vmSize"),
        (pool_spec("azure", azure={"endpoint": "https://a.b.batch.azure.com.example.org"}), "spec.azure.endpoint"),
        (without(pool_spec("google"), "maxNodes"), "spec.maxNodes"),
        (pool_spec("google", google={"project": "a/../b"}), "spec.google.project"),
        (pool_spec("google", storage={"url": "file:///etc"}), "storage.url that starts with gs://"),
        (pool_spec("azure", storage={"url": "https://a.blob.core.windows.net.example.org/work"}), "spec.storage.url"),
        (pool_spec("google", storage={"url": "gs://bucket/a/../b"}), "spec.storage.url"),
        (pool_spec("local", storage={"url": "file:///data/../etc"}), "spec.storage.url"),
        (pool_spec("local", storage={"url": "file:////"}), "spec.storage.url"),
    ],
)
async def test_a_bad_pool_is_refused_by_the_server_and_offline(kube, spec, named):
    with pytest.raises(Refused, match=named):
        await kube.create(POOL, "pool", spec)
    with pytest.raises(ValidationError):
        PoolSpec.model_validate(spec)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (without(JOB_SPEC, "count"), "exactly one of count, items, itemsFrom"),
        (JOB_SPEC | {"items": ["a"]}, "exactly one of count, items, itemsFrom"),
        (JOB_SPEC | {"pools": ["a"]}, "exactly one of pool, pools"),
        (without(JOB_SPEC, "pool") | {"pools": ["a", "b", "a"]}, "named twice"),
        (JOB_SPEC | {"maxCost": 0}, "spec.maxCost"),
        (JOB_SPEC | {"count": 0}, "spec.count"),
        (JOB_SPEC | {"count": 1_000_001}, "spec.count.*1000000"),
        (JOB_SPEC | {"command": []}, "spec.command"),
        (JOB_SPEC | {"command": [""]}, "spec.command"),
        (JOB_SPEC | {"command": ["a\0b"]}, "spec.command"),
        (JOB_SPEC | {"schedulingPolicy": "in-order", "parallelism": 2}, "spec.parallelism"),
        (JOB_SPEC | {"schedulingPolicy": "Random"}, "spec.schedulingPolicy"),
        (JOB_SPEC | {"env": [{"name": "TASK_INDEX", "value": "1"}]}, r"spec.env\[0\].name"),
        (JOB_SPEC | {"env": [{"name": "A B", "value": "1"}]}, r"spec.env\[0\].name"),
        (JOB_SPEC | {"resources": {"cpu": -1}}, "spec.resources.cpu"),
        (JOB_SPEC | {"matrix": {"a": [1]}}, "exactly one of count, items, itemsFrom, matrix"),
        (JOB_SPEC | {"resources": {"memory": "4GB"}}, 'resources.memory: Unsupported value: "4GB".* "4Gi"'),
        (JOB_SPEC | {"resources": {"cpu": "2 cores"}}, 'resources.cpu: Unsupported value: "2 cores".* "2"'),
        (JOB_SPEC | {"taskTimeout": "90min"}, "taskTimeout.*write it as 90m$"),
        (JOB_SPEC | {"finishWithin": "02:00:00"}, "finishWithin.*write it like 90s, 10m or 1h30m$"),
        (JOB_SPEC | {"image": "--privileged"}, "spec.image"),
        *((JOB_SPEC | {"outputs": path}, "spec.outputs") for path in ("/a", "..", "a/../../b", "./.poolkeeper/a", "")),
        (JOB_SPEC | {"volumes": [{"mountPath": "/data"}]}, r"spec.volumes\[0\]"),
    ],
)
async def test_a_bad_job_is_refused(kube, spec, named):
    with pytest.raises(Refused, match=named):
        await kube.create(JOB, "job", spec)


@pytest.mark.parametrize(("written", "millicores"), [(2, 2000), (0.5, 500), ("0.5", 500), ("250m", 250), ("1.", 1000)])
async def test_cpu_reads_as_it_does_in_a_pod(kube, written, millicores):
    body = await kube.create(JOB, "job", JOB_SPEC | {"resources": {"cpu": written, "memory": "1.5Gi"}})
    assert JobSpec.model_validate(body["spec"]).resources.request == (millicores, 3 * 2**29, 0)


async def test_the_server_fills_in_the_defaults(kube):
    pool, job = (await kube.pool("azure"))["spec"], (await kube.job(pool="absent"))["spec"]
    assert pool["spot"] == {"fallback": "Never", "fallbackAfter": "10m", "preempted": "Replace"}
    assert (pool["minNodes"], pool["scaling"]) == (0, {"mode": "Active", "interval": "10s"})
    assert (job["resources"]["cpu"], job["schedulingPolicy"], job["retries"]) == ("1", "AsSoonAsPossible", 0)


async def test_edits_that_would_orphan_something_are_refused(kube):
    await kube.pool("azure", name="azure")
    await kube.pool("google", name="google")
    for name, edit in [
        ("azure", {"azure": {"endpoint": "https://other.westeurope.batch.azure.com"}}),
        ("azure", {"azure": {"poolId": "theirs"}}),
        ("azure", {"azure": None, "local": {}}),
        ("google", {"google": {"project": "other"}}),
        ("google", {"google": {"region": "us-east1"}}),
    ]:
        with pytest.raises(Refused, match="immutable"):
            await kube.edit(POOL, name, **edit)


async def test_a_job_takes_only_the_edits_that_can_apply(kube):
    await kube.job(pool="absent", resources={"cpu": 0.5})
    await kube.edit(JOB, "job", parallelism=3, priority=9, suspend=True, schedulingPolicy="AS_SOON_AS_POSSIBLE")
    for edit, message in [
        ({"pool": "other"}, "pool is immutable"),
        ({"count": 2}, "count is immutable"),
        ({"command": ["false"]}, "command can change only with rerun"),
        ({"schedulingPolicy": "InOrder", "parallelism": 1}, "schedulingPolicy is immutable"),
        ({"outputs": "out"}, "outputs can change only with rerun"),
        ({"rerunOptions": {"rerun": 1, "reload": True}}, "rerunOptions can change only with rerun"),
        ({"image": "alpine"}, "image can change only with rerun"),
        ({"rerun": 1}, "only on a failed job"),
    ]:
        with pytest.raises(Refused, match=message):
            await kube.edit(JOB, "job", **edit)


async def test_kubectl_lists_and_waits(kube):
    await kube.pool()
    await kube.job("good")
    await kube.job("bad", "false")
    await kube.kubectl("wait", "--for=condition=Ready", "epool/pool")
    await kube.kubectl("wait", "--for=condition=Complete", "ajob/good")
    await kube.kubectl("wait", "--for=condition=Failed", "ajob/bad")
    rows = [line.split()[:-1] for line in (await kube.kubectl("get", "ajob")).splitlines()]
    assert rows[1:] == [
        ["bad", "pool", "Failed", "1", "0", "1", "0", "TasksFailed"],
        ["good", "pool", "Succeeded", "1", "1", "0", "0", "AllTasksSucceeded"],
    ]


async def test_what_only_the_operator_can_judge_is_a_condition_and_an_event(kube):
    await kube.pool("azure", azure={"vmSize": "Standard_DS13_v2"}, node={"memory": "1Gi"})
    assert "set node.cpu" in await kube.shows(POOL, "pool", "Ready", "InvalidSpec")
    assert "set node.cpu" in (await kube.event("InvalidSpec"))["message"]
    await kube.edit(POOL, "pool", node={"cpu": 4})
    await kube.ready()


async def test_a_matrix_takes_any_scalars_and_is_immutable(kube):
    await kube.create(JOB, "job", without(JOB_SPEC, "count") | {"matrix": {"lr": [0.1, 1], "name": ["a", True]}})
    await kube.edit(JOB, "job", priority=1)
    with pytest.raises(Refused, match="matrix is immutable"):
        await kube.edit(JOB, "job", matrix={"lr": [0.2, 1]})
    await kube.create(JOB, "bad", without(JOB_SPEC, "count") | {"matrix": {"lr": 0.1}})
    assert "lr needs a list" in await kube.shows(JOB, "bad", "Failed", "InvalidSpec")


async def test_jobs_can_be_selected_by_pool_and_phase(kube):
    await kube.pool()
    await kube.job("done")
    await kube.job("lost", pool="absent")
    await kube.succeeded("done")
    for selector, name in {"spec.pool=absent": "lost", "status.phase=Succeeded": "done"}.items():
        found = await kube.kubectl("get", "ajob", "--field-selector", selector, "-o", "name")
        assert found == f"arrayjob.poolkeeper.dev/{name}\n"
