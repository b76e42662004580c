"""The chart's TES server in a real pod, with tasks in pods that run as another user."""

import aiohttp
import pytest

from tests.support.cluster import eventually
from tests.support.storage import claim_for
from tests.support.tes import TOKEN, TesClient, shell_task

pytestmark = pytest.mark.timeout(600)


async def test_the_server_runs_tasks_with_few_rights_and_keeps_them_in_its_volume(kube, release, pytestconfig):
    if not pytestconfig.option.own_node:
        pytest.skip("it shares folders with the node, so that must be our own")
    await release.install(kubernetesPools={"enabled": True})
    storage, state = await claim_for(kube), await claim_for(kube, "state")
    for claim in (storage, state):
        claim.folder.chmod(0o777)
    await kube.secret("tes-token", {"token": TOKEN}, for_tasks=False)
    await kube.pool(
        "kubernetes",
        storage=storage.spec,
        node={"cpu": 1, "memory": "1Gi"},
        kubernetes={"securityContext": {"runAsUser": 1234}},
    )
    tes = {"enabled": True, "namespace": kube.name, "pools": ["pool"], "tokenSecret": "tes-token"}
    tes |= {"storageClaim": "work", "persistence": {"existingClaim": "state"}}
    await release.install(kubernetesPools={"enabled": True}, tes=tes)

    def is_server(pod):
        return pod["metadata"]["labels"].get("app.kubernetes.io/name") == "poolkeeper-tes" and "podIP" in pod["status"]

    async def connect():
        (pod,) = await kube.pods(1, is_server)
        client = TesClient(f"http://{pod['status']['podIP']}:8000")

        async def answers():
            try:
                return await client.info()
            except aiohttp.ClientConnectionError:
                return None

        await eventually(answers)
        return pod, client

    pod, client = await connect()
    async with client.session:
        outputs = [{"path": "/work/id", "url": "/mnt/storage/out/id"}]
        task_id = await client.create(shell_task("id -u >/work/id", outputs=outputs))
        await client.until(task_id, "COMPLETE")
        assert storage.read("out") == {"id": "1234\n"}
        await eventually(lambda: not storage.read(".poolkeeper/tes"))
        tags = {"poolkeeper.dev/run": "capped", "poolkeeper.dev/budget": "1"}
        assert "may not create the BatchQuota" in await client.failure(shell_task("true", tags=tags))
    account = f"--as=system:serviceaccount:{kube.name}:{pod['spec']['serviceAccountName']}"
    for action in (["get", "secrets"], ["create", "pods"], ["patch", "elasticpools"]):
        assert (await kube.run("kubectl", "auth", "can-i", "-n", kube.name, account, *action))[1].endswith("no\n")

    await kube.delete("pods", pod["metadata"]["name"])
    _, client = await connect()
    async with client.session:
        await client.until(task_id, "COMPLETE")
    await release.install(kubernetesPools={"enabled": True})
