"""Whose fault the end of a pod is. Statuses are written as a kubelet writes them, on a real API server."""

import asyncio
import time

import pytest

from poolkeeper.api import names
from tests.support.cluster import JOB, POOL, eventually
from tests.support.kubelet import PlayedKubelet
from tests.support.webhook import pod_webhook

IMAGE = "busybox:1.37"


@pytest.fixture
async def kubelet(kube):
    return await PlayedKubelet(kube).open()


async def test_a_pod_that_fills_its_disk_fails_its_try(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, retries=0)
    said = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. "
    await kubelet.end(await kubelet.start(), 137, "Error", message=said, pod_reason="Evicted")
    status = await kube.ended()
    assert (status["phase"], status["preemptions"]) == ("Failed", 0)
    message = status["recentFailures"][0]["message"]
    assert "1Gi" in message and "resources.disk" in message


@pytest.mark.parametrize("while_away", [False, pytest.param(True, marks=pytest.mark.long)])
async def test_a_pod_that_loses_our_label_gets_it_back_and_its_success_counts(kube, kubelet, operator, while_away):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    pod = await kubelet.start()
    name = pod["metadata"]["name"]
    await kube.running(1)
    if while_away:
        await operator.kill()
    await kube.patch("pods", name, {"metadata": {"labels": {names.JOB_UID_LABEL: None}}})
    if while_away:
        await operator.start()

    async def has_label():
        return names.JOB_UID_LABEL in (await kube.get("pods", name))["metadata"]["labels"]

    await eventually(has_label)
    await kubelet.end(pod)
    assert (await kube.succeeded())["preemptions"] == 0


async def test_a_job_whose_first_pod_is_starting_says_so(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE)
    await kubelet.new_pod()

    async def says_so():
        return "is starting the job's pods" in await kube.shows(JOB, "job", "Admitted", "PoolBooting")

    await eventually(says_so)


async def test_a_failed_init_container_spends_a_retry_after_a_pause(kube, kubelet):
    def inject(pod):
        pod["spec"]["initContainers"] = [{"name": "vault-agent-init", "image": "vault"}]

    async with pod_webhook(kube, inject):
        await kube.pool("kubernetes")
        await kube.job(image=IMAGE, retries=1)
        await kubelet.new_pod()
        began = time.monotonic()
        await kubelet.fail_init_container("vault-agent-init")
        await kubelet.fail_init_container("vault-agent-init")
        assert time.monotonic() - began >= 1
        status = await kube.ended()
    assert (status["phase"], status["preemptions"]) == ("Failed", 0)
    assert [each["reason"] for each in status["recentFailures"]] == ["StartFailed"] * 2
    assert "vault-agent-init" in status["recentFailures"][0]["message"]


@pytest.mark.long
async def test_pods_that_a_node_rejects_are_free_and_come_ever_more_slowly(kube, kubelet):
    await kube.pool("kubernetes")
    await kube.job(image=IMAGE, retries=0)
    await kubelet.new_pod()
    began = time.monotonic()
    for _ in range(2):
        await kubelet.reject("UnexpectedAdmissionError", "no healthy devices present")
    message = await kube.shows(JOB, "job", "Admitted", "PodNotStarting")
    assert "node played" in message and "no healthy devices" in message
    await kubelet.run()
    assert time.monotonic() - began >= 1 + 2
    assert (await kube.succeeded())["preemptions"] == 0
    await kube.shows(POOL, "pool", "UnrunnableTasks", "Resolved")


@pytest.mark.long
@pytest.mark.parametrize("is_recent", [True, False], ids=["kubelet-1.34", "older-kubelet"])
async def test_a_drain_runs_again_only_the_task_that_it_cut_short(kube, kubelet, operator, is_recent):
    kubelet.reports_generation = is_recent
    await kube.pool("kubernetes")
    await kube.job("finished", image=IMAGE)
    finished = await kubelet.start()
    await kube.job("cut", image=IMAGE)
    cut = await kubelet.start()
    # As the scheduler leaves it on a pod that had to wait for a node.
    await kube.patch("pods", f"{cut['metadata']['name']}/status", {"status": {"observedGeneration": 1}})
    await kube.running(1, "cut")
    await operator.kill()
    await kubelet.end(finished)
    # The API server's times are in whole seconds.
    await asyncio.sleep(1)
    for pod in (finished, cut):
        await kube.evict(pod["metadata"]["name"])
    await kubelet.end(cut)
    for pod in await kube.list("pods"):
        assert "DisruptionTarget" in [each["type"] for each in pod["status"]["conditions"]]
    await operator.start()
    assert (await kube.succeeded("finished"))["preemptions"] == 0
    await kubelet.run()
    assert (await kube.succeeded("cut"))["preemptions"] == 1
