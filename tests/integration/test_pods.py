"""Kubernetes pools on a real API server, with a played kubelet. `tests/cluster/pods` has a real one."""

import asyncio
import json

import pytest

from poolkeeper.api import names
from tests.support.cluster import JOB, POOL, Refused
from tests.support.kubelet import PlayedKubelet

IMAGE = "busybox:1.37"


@pytest.fixture
async def kubelet(kube):
    return await PlayedKubelet(kube).open()


def secret_variable(name):
    return [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": name, "key": "value"}}}]


async def outcomes(kube):
    async with kube.client() as client:
        return [each.outcome for each in (await client.tries("job")).tries]


async def test_running_out_of_memory_is_its_own_outcome_and_the_retry_gets_more(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, resources={"memory": "1Gi"}, retries=1, retryMemoryFactor=2)
    pods = [await kubelet.run(137, "OOMKilled"), await kubelet.run()]
    status = await kube.succeeded()
    assert [int(pod["spec"]["containers"][0]["resources"]["limits"]["memory"]) for pod in pods] == [2**30, 2**31]
    assert await outcomes(kube) == ["OOMKilled", "Succeeded"]
    assert "1Gi" in status["recentFailures"][0]["message"]
    await kube.pods(0)


async def test_a_task_on_a_lost_node_goes_again_only_once_the_cluster_says_that_it_has_stopped(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    pod = await kubelet.start()
    await kube.running(1)
    silent = [{"type": "ContainersReady", "status": "True"}, {"type": "Ready", "status": "False"}]
    await kubelet.set_status(pod, conditions=silent)
    assert "out-of-service" in await kube.shows(POOL, "pool", "NodesUnhealthy", "NodeLost")
    await kube.delete("pods", pod["metadata"]["name"], wait=False)
    await asyncio.sleep(1.5)
    assert [each["metadata"]["uid"] for each in await kube.list("pods")] == [pod["metadata"]["uid"]]
    # As the garbage collector of pods does, once the Node has gone.
    collected = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
    await kubelet.set_status(pod, phase="Failed", conditions=[collected])
    await kubelet.run()
    assert (await kube.succeeded())["preemptions"] == 1
    assert await outcomes(kube) == ["Interrupted", "Succeeded"]


async def test_a_node_that_shuts_down_spends_no_retry(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    notice = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
    await kubelet.end(await kubelet.start(), 137, "Error", conditions=[notice])
    await kubelet.run()
    assert (await kube.succeeded())["preemptions"] == 1


async def test_a_limit_range_is_named_and_the_job_goes_on_within_it(kube, kubelet):
    limits = {"limits": [{"type": "Container", "max": {"memory": "1Gi"}}]}
    await kube.request("POST", "limitranges", body={"metadata": {"name": "small"}, "spec": limits})
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, resources={"memory": "2Gi"})
    assert "maximum memory usage" in await kube.shows(JOB, "job", "Admitted", "OutsideLimitRange")
    await kube.edit(JOB, "job", resources={"memory": "1Gi"})
    await kubelet.run()
    assert (await kube.succeeded())["preemptions"] == 0


async def test_the_advice_for_pod_security_gets_a_pod_past_the_restricted_level(kube, kubelet):
    await kube.kubectl("label", "namespace", kube.name, "pod-security.kubernetes.io/enforce=restricted")
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    assert "{runAsNonRoot: true, runAsUser: 1000}" in await kube.shows(JOB, "job", "Admitted", "PodSecurityRefused")
    await kube.edit(POOL, "pool", kubernetes={"securityContext": {"runAsNonRoot": True, "runAsUser": 1000}})
    await kubelet.run()
    await kube.succeeded()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"hostNetwork": True}, "unknown field"),
        ({"securityContext": {"privileged": True}}, "unknown field"),
        ({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}, "Unsupported value"),
        ({"priorityClassName": "system-node-critical"}, "system priority class"),
        ({"labels": {names.JOB_UID_LABEL: "x"}}, "no key of labels"),
        ({"annotations": {"container.apparmor.security.beta.kubernetes.io/task": "unconfined"}}, "no key of annot"),
    ],
)
async def test_a_pool_can_ask_for_no_privilege(kube, settings, complaint):
    with pytest.raises(Refused, match=complaint):
        await kube.pool("kubernetes", kubernetes=settings)


async def test_a_pod_has_references_to_secrets_and_no_token(kube, kubelet):
    await kube.secret("token", {"value": "hush-hush"})
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, env=secret_variable("token"), count=2, parallelism=1)
    pod = await kubelet.start()
    assert "hush-hush" not in json.dumps(pod)
    assert secret_variable("token")[0]["valueFrom"]["secretKeyRef"].items() <= next(
        each["valueFrom"]["secretKeyRef"].items() for each in pod["spec"]["containers"][0]["env"] if "valueFrom" in each
    )
    assert pod["spec"]["automountServiceAccountToken"] is False and "volumes" not in pod["spec"]

    await kube.kubectl("label", "secret", "token", f"{names.TASK_ENV_LABEL}-")
    # The operator keeps a Secret for a poll.
    await asyncio.sleep(0.5)
    await kubelet.end(pod)
    await kube.shows(JOB, "job", "Admitted", "SecretNotAllowed")
    await kube.pods(0)


async def test_a_pull_secret_must_be_labelled_for_tasks(kube, kubelet):
    await kube.secret("registry", {"value": "x"}, for_tasks=False)
    await kube.pool("kubernetes", kubernetes={"imagePullSecrets": [{"name": "registry"}]})
    await kube.job(image=IMAGE)
    await kube.shows(POOL, "pool", "Ready", "SecretNotAllowed")
    assert await kube.list("pods") == []


async def test_pods_of_a_job_that_went_unseen_are_removed_and_a_copy_is_left_alone(kube, kubelet, operator):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    pod = await kubelet.new_pod()
    copy = {"metadata": {"name": "debug", "labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}
    await kube.request("POST", "pods", body=copy)
    await operator.kill()
    await kube.force_delete(JOB, "job")
    await kube.force_delete(POOL, "pool")
    await operator.start()
    assert (await kube.pods(1))[0]["metadata"]["name"] == "debug"


async def test_pools_are_off_outside_the_listed_namespaces(kube, operator):
    await operator.start(POOLKEEPER_KUBERNETES_NAMESPACES="elsewhere")
    await kube.pool("kubernetes")
    assert "kubernetesPools.namespaces" in await kube.shows(POOL, "pool", "Ready", "PodsNotAllowed")


@pytest.mark.long
async def test_a_pod_of_a_lost_run_does_not_count_for_a_new_run_with_its_number(kube, kubelet, operator):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, retries=0)
    await kubelet.run(3, "Error")
    backup = await kube.ended()
    await kube.edit(JOB, "job", rerun=1)
    lost = await kubelet.start()
    await kube.running(1)
    await operator.kill()
    await kubelet.end(lost)
    job = await kube.get(JOB, "job")
    await kube.request("PUT", JOB, "job/status", job | {"status": backup})
    await operator.start()
    new = await kubelet.run(4, "Error")
    status = await kube.until(JOB, "job", lambda status: status.get("rerun") == 1 and "completionTime" in status)
    assert new["metadata"]["uid"] != lost["metadata"]["uid"]
    assert (status["phase"], status["recentFailures"][0]["exitCode"]) == ("Failed", 4)
