"""Replacing, losing and restoring objects on a real API server. tests/loop has the many variants, on virtual time."""

import json

import pytest

from poolkeeper.api import names
from poolkeeper.controller.cluster import Conflict, Gone, Ref, version_of
from poolkeeper.kube.cluster import KubeCluster
from poolkeeper.kube.connection import Connection
from tests.support.cluster import JOB, POOL, SANDBOX_BACKENDS, eventually


async def start_everywhere(kube, script):
    """A pool and a job of two tasks on each backend, named after it."""
    for backend in SANDBOX_BACKENDS:
        await kube.pool(backend, name=backend)
        await kube.job(backend, script.replace("BACKEND", backend), pool=backend, count=2)
    for backend in SANDBOX_BACKENDS:
        await kube.running(2, backend)


def clouds_are_empty(sandbox):
    return (
        not sandbox.azure.pools
        and not sandbox.azure.jobs
        and all(job.has_ended for job in sandbox.google.jobs.values())
    )


async def test_kubectl_replace_leaves_the_finalizers_and_what_vanishes_is_cleaned_up(kube, sandbox, tasks):
    await start_everywhere(kube, tasks.gate())
    bodies = [*await kube.list(JOB), *await kube.list(POOL)]
    manifests = [body | {"metadata": {"name": body["metadata"]["name"]}, "status": None} for body in bodies]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})

    async def is_replaced():
        """kubectl gives up if the operator writes a status between its read and its write."""
        code, output = await kube.run("kubectl", "replace", "-n", kube.name, "-f", "-", stdin=listed)
        assert code == 0 or "Conflict" in output, output
        return code == 0

    await eventually(is_replaced)

    async def all_have_finalizers():
        return all(body["metadata"].get("finalizers") for body in await kube.list(JOB) + await kube.list(POOL))

    await eventually(all_have_finalizers)
    folder = sandbox.folder / "state" / "jobs" / (await kube.get(JOB, "local"))["metadata"]["uid"]
    assert folder.exists()
    for backend in SANDBOX_BACKENDS:
        for plural in (POOL, JOB):
            await kube.force_delete(plural, backend)
    await eventually(lambda: clouds_are_empty(sandbox) and not folder.exists())


@pytest.mark.long
async def test_a_restore_takes_the_work_back_on_every_backend(kube, operator, sandbox, tasks):
    await start_everywhere(kube, f"{tasks.note('BACKEND')}; {tasks.gate()}")
    await kube.config_map("sheet", {"rows": "finished\n"})
    sheet = {"configMapKeyRef": {"name": "sheet", "key": "rows"}}
    await kube.job("finished", f"{tasks.note('$TASK_ITEM')}; false", pool="local", itemsFrom=sheet)
    await kube.ended("finished")
    await eventually(lambda: len(tasks.lines) == 7)
    await operator.kill()
    backup = await kube.take_backup()
    await operator.start()
    await kube.restore(backup)
    # Local tasks end with their operator, and go again.
    await eventually(lambda: len(tasks.lines) == 9)
    tasks.open()
    for backend in SANDBOX_BACKENDS:
        await kube.succeeded(backend)
    assert sorted(tasks.lines) == ["azure"] * 2 + ["finished"] + ["google"] * 2 + ["local"] * 4
    assert "0  finished" in (await kube.run("poolkeeper", "status", "finished", "-n", kube.name))[-1]
    assert await kube.run("poolkeeper", "logs", "local", "0", "-n", kube.name) == (0, "")
    await kube.empty()
    assert clouds_are_empty(sandbox)


async def test_a_write_that_names_an_old_version_or_a_namesake_is_refused(kube, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kube.sandbox.env["KUBECONFIG"])
    connection = await Connection.open()
    cluster, meta = KubeCluster(connection), (await kube.job(pool="none"))["metadata"]
    ref = Ref(names.JOB_KIND, kube.name, "job", meta["uid"])
    await kube.shows(JOB, "job", "Admitted", "PoolNotFound")
    try:
        with pytest.raises(Conflict):
            await cluster.write_status(ref, version_of(meta), {"succeeded": 9})
        await kube.delete(JOB, "job")
        with pytest.raises(Gone):
            await cluster.write_finalizers(ref, version_of(meta), [names.FINALIZER])
        await kube.job(pool="none")
        with pytest.raises(Gone):
            await cluster.write_status(ref, version_of(meta), {"succeeded": 9})
    finally:
        await connection.aclose()
