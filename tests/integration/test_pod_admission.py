"""Pods under quotas, policies, injectors and Kueue. The API server is real, and the webhooks are played."""

import asyncio
import json

import pytest

from poolkeeper.api import names
from tests.support.cluster import JOB, POOL, Refused, condition
from tests.support.kubelet import PlayedKubelet
from tests.support.webhook import pod_webhook

IMAGE = "busybox:1.37"
KUEUE_FINALIZER = "kueue.x-k8s.io/managed"


@pytest.fixture
async def kubelet(kube):
    return await PlayedKubelet(kube).open()


def gate_as_kueue(pod):
    pod["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]


def limits_of(pod):
    return pod["spec"]["containers"][0]["resources"].get("limits", {})


def troubles(status):
    return [each["type"] for each in status["conditions"] if each["status"] == "True" and each["type"] != "Ready"]


@pytest.mark.long
async def test_pods_wait_at_kueues_gate_and_that_is_no_fault(kube, kubelet):
    async with pod_webhook(kube, gate_as_kueue) as created:
        await kube.pool("kubernetes")
        await kube.job(image=IMAGE, count=6)
        pods = await kube.pods(6)
        assert "kueue.x-k8s.io/admission" in await kube.shows(JOB, "job", "Admitted", "SchedulingGated")
        assert troubles(await kube.status(POOL, "pool")) == []
        assert [each for each in await kube.list("pods") if "deletionTimestamp" in each["metadata"]] == []

        async def admit(pod):
            await kube.patch("pods", pod["metadata"]["name"], {"spec": {"schedulingGates": None}})
            await kubelet.bind(pod)
            await kubelet.end(pod)

        # One pod of each node of the budget is left, and the pool shrinks to one node.
        by_slice = {json.loads(pod["metadata"]["annotations"][names.TRY_ANNOTATION])["slice"]: pod for pod in pods}
        left = {pod["metadata"]["uid"] for pod in by_slice.values()}
        assert len(left) == 2
        for pod in pods:
            if pod["metadata"]["uid"] not in left:
                await admit(pod)
        await kube.until(JOB, "job", lambda status: status["succeeded"] == 4)
        await kube.until(POOL, "pool", lambda status: status["targetNodes"] == 1)
        await asyncio.sleep(2)
        assert {pod["metadata"]["uid"] for pod in await kube.pods(2)} == left
        assert len(created) == 6
        await kube.edit(JOB, "job", suspend=True)
        await kube.pods(0)


async def preempt_as_kueue(kube, kubelet, pod):
    notice = {"type": "TerminationTarget", "status": "True", "reason": "WorkloadEvictedDueToPreempted"}
    await kubelet.set_status(pod, conditions=[notice | {"message": "Preempted to accommodate a workload"}])
    await kube.delete("pods", pod["metadata"]["name"], wait=False)
    await kubelet.end(pod, 143, "Error")


@pytest.mark.long
async def test_kueue_may_preempt_a_task_any_number_of_times(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, retries=0)
    for _ in range(26):
        await preempt_as_kueue(kube, kubelet, await kubelet.start())
    await kubelet.run()
    assert (await kube.succeeded())["preemptions"] == 26


async def test_the_next_try_waits_quietly_for_kueue_to_release_the_last_pod(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    pod = await kubelet.start()
    name = pod["metadata"]["name"]
    await kube.patch("pods", name, {"metadata": {"finalizers": [names.FINALIZER, KUEUE_FINALIZER]}})
    await preempt_as_kueue(kube, kubelet, pod)
    await kube.pods(1, lambda pod: pod["metadata"]["finalizers"] == [KUEUE_FINALIZER])
    await asyncio.sleep(1)
    await kube.patch("pods", name, {"metadata": {"finalizers": None}})
    await kubelet.run()
    await kube.succeeded()
    assert condition(await kube.status(POOL, "pool"), "UnrunnableTasks") == {}


@pytest.mark.parametrize("denial", ["job mine has no cost centre", "job mine has exceeded quota of its cost centre"])
async def test_a_policy_that_refuses_one_job_holds_up_no_other(kube, kubelet, denial):
    def review(pod):
        return denial if pod["metadata"].get("labels", {}).get(names.JOB_LABEL) == "mine" else None

    async with pod_webhook(kube, review):
        await kube.pool("kubernetes")
        await kube.job("mine", image=IMAGE)
        assert denial in await kube.shows(JOB, "mine", "Admitted", "PodRefused")
        await kube.job("theirs", image=IMAGE)
        await kubelet.run()
        assert denial not in json.dumps(await kube.succeeded("theirs"))


async def set_quota(kube, hard):
    """With the status that the quota controller would write."""
    await kube.request("POST", "resourcequotas", body={"metadata": {"name": "team"}, "spec": {"hard": hard}})
    await kube.patch("resourcequotas", "team/status", {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}})


async def test_a_quota_on_cpu_limits_gets_pods_with_a_limit(kube, kubelet):
    await set_quota(kube, {"limits.cpu": "10"})
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, resources={"cpu": "1500m"})
    assert limits_of(await kubelet.run()) == {"cpu": "1500m"}
    await kube.succeeded()
    assert condition(await kube.status(POOL, "pool"), "QuotaBlocked") == {}


async def test_a_pool_can_refuse_or_insist_on_a_cpu_limit(kube, kubelet):
    await kube.pool("kubernetes", kubernetes={"limitCpu": True})
    await kube.job("limited", image=IMAGE)
    assert limits_of(await kubelet.run()) == {"cpu": "1"}
    await kube.succeeded("limited")
    await set_quota(kube, {"limits.cpu": "10"})
    await kube.edit(POOL, "pool", kubernetes={"limitCpu": False})
    await kube.ready()
    await kube.job(image=IMAGE)
    assert "limits.cpu" in await kube.shows(JOB, "job", "Admitted", "QuotaExceeded")


async def test_a_pod_gets_the_pools_placement_runtime_and_shared_memory(kube, kubelet):
    runtime = {"metadata": {"name": kube.name}, "handler": "runsc"}
    await kube.sandbox.control_plane.create("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    zones = {"matchExpressions": [{"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["a", "b"]}]}
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [zones]}},
        "podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 5, "podAffinityTerm": apart}]
        },
    }
    settings = {"affinity": affinity, "runtimeClassName": kube.name, "sharedMemory": "2Gi"}
    await kube.pool("kubernetes", kubernetes=settings | {"spot": {"annotations": {"example.com/spot": "yes"}}})
    await kube.job(image=IMAGE)
    pod = await kubelet.run()
    spec = pod["spec"]
    assert (spec["affinity"], spec["runtimeClassName"]) == (affinity, kube.name)
    assert [each["emptyDir"] for each in spec["volumes"]] == [{"medium": "Memory", "sizeLimit": str(2 * 2**30)}]
    assert [each["mountPath"] for each in spec["containers"][0]["volumeMounts"]] == ["/dev/shm"]
    assert set(pod["metadata"]["annotations"]) == {"example.com/spot", names.TRY_ANNOTATION}


async def test_only_dedicated_pods_ask_autoscalers_to_leave_them(kube, kubelet):
    await kube.pool("kubernetes", kubernetes={"spot": {}})
    await kube.job("spot", image=IMAGE)
    assert set((await kubelet.run())["metadata"]["annotations"]) == {names.TRY_ANNOTATION}
    await kube.succeeded("spot")
    await kube.edit(POOL, "pool", capacity="Dedicated")
    await kube.ready()
    await kube.job(image=IMAGE)
    annotations = (await kubelet.run())["metadata"]["annotations"]
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


@pytest.mark.parametrize("key", [names.TRY_ANNOTATION, "container.apparmor.security.beta.kubernetes.io/task"])
async def test_a_node_groups_annotations_have_the_limits_of_the_pools(kube, key):
    with pytest.raises(Refused, match="no key of annotations"):
        await kube.pool("kubernetes", kubernetes={"dedicated": {"annotations": {key: "unconfined"}}})


async def test_a_pod_gets_nothing_of_the_default_service_account(kube, kubelet):
    await kube.patch("serviceaccounts", "default", {"imagePullSecrets": [{"name": "private"}]})
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    spec = (await kubelet.run())["spec"]
    assert "imagePullSecrets" not in spec
    assert spec["serviceAccountName"] == "poolkeeper-task"


async def test_somebody_elses_account_of_our_name_is_not_used(kube, kubelet):
    await kube.request("POST", "serviceaccounts", body={"metadata": {"name": "poolkeeper-task"}})
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    assert "poolkeeper-task" in await kube.shows(POOL, "pool", "Ready", "ServiceAccountNotAllowed")
    assert await kube.list("pods") == []


def inject_secrets(pod):
    """The cluster's own Secret goes into every pod, and another into those that ask for it."""
    asked = pod["metadata"].get("annotations", {}).get("example.com/mount")
    volumes = pod["spec"].setdefault("volumes", [])
    volumes += [{"name": name, "secret": {"secretName": name}} for name in ("mesh-certificates", asked) if name]


async def test_an_injector_brings_a_secret_for_the_pool_only_if_it_is_labelled(kube, kubelet):
    await kube.secret("payroll", {"value": "x"}, for_tasks=False)
    async with pod_webhook(kube, inject_secrets):
        await kube.pool("kubernetes", kubernetes={"annotations": {"example.com/mount": "payroll"}})
        await kube.job(image=IMAGE)
        assert "payroll" in await kube.shows(JOB, "job", "Admitted", "SecretNotAllowed")
        assert await kube.list("pods") == []
        await kube.patch("secrets", "payroll", {"metadata": {"labels": {names.TASK_ENV_LABEL: "true"}}})
        pod = await kubelet.run()
    assert [each["name"] for each in pod["spec"]["volumes"]] == ["mesh-certificates", "payroll"]


async def test_an_injector_brings_no_unlabelled_service_account_for_the_pool(kube, kubelet):
    def switch_account(pod):
        if name := pod["metadata"].get("labels", {}).get("example.com/account"):
            pod["spec"] |= {"serviceAccountName": name, "serviceAccount": name}

    async with pod_webhook(kube, switch_account):
        await kube.pool("kubernetes", kubernetes={"labels": {"example.com/account": "default"}})
        await kube.job(image=IMAGE)
        assert "default" in await kube.shows(JOB, "job", "Admitted", "ServiceAccountNotAllowed")
        assert await kube.list("pods") == []


async def test_an_annotation_that_is_an_identity_must_be_on_the_pools_service_account(kube, kubelet):
    role = {"iam.amazonaws.com/role": "admin"}
    await kube.pool("kubernetes", kubernetes={"annotations": role})
    await kube.job(image=IMAGE)
    assert "iam.amazonaws.com/role" in await kube.shows(POOL, "pool", "Ready", "IdentityNotAllowed")
    assert await kube.list("pods") == []
    account = {"name": "granted", "labels": {names.TASK_ENV_LABEL: "true"}, "annotations": role}
    await kube.request("POST", "serviceaccounts", body={"metadata": account})
    await kube.edit(POOL, "pool", kubernetes={"serviceAccountName": "granted"})
    assert role.items() <= (await kubelet.run())["metadata"]["annotations"].items()
