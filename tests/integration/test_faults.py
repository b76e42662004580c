import base64
import contextlib
import json
import random
import signal
import subprocess

import psutil
import pytest
import yaml

from poolkeeper.api import names
from poolkeeper.jobs import migrations
from poolkeeper.kube.leader import LOST_EXIT_STATUS
from poolkeeper.sandbox.service import free_ports
from tests.support.builders import make_job
from tests.support.cluster import JOB, POOL, eventually
from tests.support.proxy import Proxy


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.fixture
async def proxy(kube, operator, tmp_path):
    async with Proxy(kube.sandbox.control_plane, tmp_path / "kubeconfig") as proxy:
        yield proxy
        proxy.silence_new = False


async def test_local_results_that_never_reached_the_cluster_survive_a_kill(kube, operator, proxy, tasks):
    await operator.start(KUBECONFIG=str(proxy.kubeconfig))
    await kube.pool()
    hold = f"if [ $TASK_INDEX -lt 3 ]; then {tasks.gate('first')}; else {tasks.gate()}; fi"
    await kube.job(script=f"{tasks.note()}; {hold}", count=4, parallelism=1)
    await kube.running(1)
    proxy.silence_new = True
    tasks.open("first")
    await eventually(lambda: len(tasks.lines) == 4)
    await operator.kill()
    assert (await kube.status(JOB, "job"))["succeeded"] == 0
    await operator.start()
    await kube.until(JOB, "job", lambda status: status["succeeded"] == 3 and len(tasks.lines) == 5)
    assert tasks.indexes == [0, 1, 2, 3, 3]


async def test_tasks_of_a_dead_operator_are_ended_before_they_run_again(kube, operator, tasks):
    await kube.pool()
    await kube.job(command=["env", "-i", "PATH=/usr/bin:/bin", "sh", "-c", f"{tasks.note('$$')}; {tasks.gate()}"])
    (orphan,) = await eventually(lambda: tasks.indexes)
    await kube.running(1)
    await operator.kill()
    assert is_alive(orphan)
    await operator.start()
    await eventually(lambda: len(tasks.lines) == 2)
    assert not is_alive(orphan)


async def test_sigterm_ends_local_tasks_and_spends_no_retry(kube, operator, tasks):
    await kube.pool()
    await kube.job(script=f"{tasks.note('$$')}; {tasks.gate()}")
    (pid,) = await eventually(lambda: tasks.indexes)
    await operator.stop()
    assert not is_alive(pid)
    tasks.open()
    await operator.start()
    await kube.succeeded()


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


async def test_a_full_disk_is_a_condition_and_costs_no_result(kube, operator, tasks, small_disk):
    await operator.start(POOLKEEPER_STATE_DIR=str(small_disk))
    await kube.pool()
    script = f"{tasks.note()}; {tasks.gate()}; [ $TASK_INDEX = 0 ] || echo output"
    await kube.job(script=script, count=3, parallelism=2)
    await kube.running(2)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2**21))
    tasks.open()
    assert "No space left" in await kube.shows(POOL, "pool", "Ready", "StateDirUnwritable")
    await kube.until(JOB, "job", lambda status: (status["succeeded"], status["running"]) == (1, 0))
    (small_disk / "filler").unlink()
    await kube.succeeded()
    assert tasks.indexes.count(0) == 1


@pytest.mark.long
async def test_an_account_that_hangs_holds_up_no_other_pool(kube, azure):
    azure.behaviour.hang_rate = 1
    await kube.pool("azure", name="hung")
    await eventually(lambda: azure.calls["list_pools"])
    for backend in ("local", "google"):
        await kube.pool(backend, name=backend)
        await kube.job(backend, pool=backend)
        await kube.succeeded(backend)
    await kube.shows(POOL, "hung", "Ready", "CloudUnavailable")


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_without_its_secret_an_object_is_blocked_until_that_returns(kube, operator, tasks, backend):
    await kube.pool(backend)
    await kube.job(script=tasks.gate())
    await kube.running(1)
    for name in ("azure-batch", "azure-principal", "azure-storage", "google-batch"):
        await kube.request("DELETE", "secrets", name)
    await kube.shows(POOL, "pool", "Ready", "SecretNotFound")
    # A running operator would still have the credentials.
    await operator.kill()
    await operator.start()
    for plural, name in ((JOB, "job"), (POOL, "pool")):
        await kube.delete(plural, name, wait=False)
        assert names.ABANDON_ANNOTATION in await kube.shows(plural, name, "CleanupBlocked", "SecretNotFound")
    await kube.sandbox.create_secrets(kube.name)
    await kube.gone(POOL, "pool")
    assert not kube.sandbox.azure.pools and all(job.has_ended for job in kube.sandbox.google.jobs.values())


async def test_the_annotation_lets_a_blocked_object_go(kube, operator, tasks, google):
    await kube.pool("google")
    await kube.job(script=tasks.gate())
    await kube.running(1)
    await kube.request("DELETE", "secrets", "google-batch")
    await kube.shows(POOL, "pool", "Ready", "SecretNotFound")
    # A running operator would still have the credentials.
    await operator.kill()
    await operator.start()
    await kube.delete(JOB, "job", wait=False)
    await kube.shows(JOB, "job", "CleanupBlocked", "SecretNotFound")
    await kube.kubectl("annotate", "ajob", "job", f"{names.ABANDON_ANNOTATION}=true")
    await kube.gone(JOB, "job")
    tasks.open()
    await eventually(lambda: all(job.has_ended for job in google.jobs.values()))


@pytest.mark.long
async def test_a_running_operator_outlives_a_restart_of_the_api_server(kube, tasks):
    await kube.pool()
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=12)
    await kube.running(8)
    await kube.sandbox.control_plane.kill_server()
    tasks.open()
    await kube.sandbox.control_plane.start_server()
    await kube.job("later")
    await kube.succeeded("later")
    await kube.succeeded()
    assert tasks.indexes == list(range(12))


@pytest.mark.long
async def test_what_a_silent_watch_misses_is_found(kube, operator, proxy):
    await operator.start(KUBECONFIG=str(proxy.kubeconfig))
    await kube.pool(scaling={"mode": "Observe"})
    await kube.job("ghost", count=8)
    await kube.until(POOL, "pool", lambda status: status["queuedCores"] == 8)
    await kube.job("blocked", pool="none")
    await kube.shows(JOB, "blocked", "Admitted", "PoolNotFound")
    await kube.patch(JOB, "blocked", {"metadata": {"finalizers": [names.FINALIZER]}})
    await operator.kill()
    await kube.patch(JOB, "blocked/status", {"status": {"ledger": "configmap:lost"}})
    await kube.delete(JOB, "blocked", wait=False)
    await operator.start(KUBECONFIG=str(proxy.kubeconfig))
    await kube.shows(JOB, "blocked", "CleanupBlocked", "LedgerUnreadable")
    proxy.silence()
    await kube.kubectl("annotate", "ajob", "blocked", f"{names.ABANDON_ANNOTATION}=true")
    await kube.delete(JOB, "ghost")
    await kube.job("unseen", count=3)
    await kube.until(POOL, "pool", lambda status: status["queuedCores"] == 3, patience=150)
    await kube.gone(JOB, "blocked")


@pytest.mark.long
async def test_a_rotated_token_is_picked_up(kube, operator, tmp_path):
    plane, kubeconfig = kube.sandbox.control_plane, tmp_path / "kubeconfig"

    async def sign_in(account):
        await kube.kubectl("create", "serviceaccount", account)
        member = f"--serviceaccount={kube.name}:{account}"
        await kube.kubectl(
            "create", "clusterrolebinding", f"{kube.name}-{account}", "--clusterrole=cluster-admin", member
        )
        plane.write_kubeconfig(kubeconfig, (await kube.kubectl("create", "token", account)).strip())

    await sign_in("old")
    await operator.start(KUBECONFIG=str(kubeconfig))
    await kube.pool()
    await kube.ready()
    await sign_in("new")
    await kube.kubectl("delete", "serviceaccount", "old")
    # A restart forgets the old token, and makes the watches sign in again.
    await plane.kill_server()
    await plane.start_server()
    await kube.job()
    await kube.succeeded()


class Replicas:
    def __init__(self, kube):
        self._kube, self.all = kube, []

    async def start(self, **env):
        (port,) = free_ports(1)
        settings = {"POOLKEEPER_LEASE": f"{self._kube.name}/leader", "POOLKEEPER_METRICS_PORT": str(port)}
        replica = self._kube.sandbox.operator(settings | env, log=f"{self._kube.name}-{len(self.all)}.log")
        self.all.append(replica)
        await self._kube.sandbox.start_operator(replica, port)
        return replica


def leads(replica):
    return "INFO operator leading" in replica.log.read_text()


@pytest.fixture
async def replicas(kube, operator):
    await operator.stop()
    replicas = Replicas(kube)
    yield replicas
    for replica in replicas.all:
        await replica.stop()


@pytest.mark.long
async def test_a_replica_takes_over_after_sigterm_and_after_the_leader_is_cut_off(kube, replicas, proxy, tasks):
    first = await replicas.start()
    await kube.pool("google")
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=2)
    await kube.running(2)
    second = await replicas.start(KUBECONFIG=str(proxy.kubeconfig))
    assert not leads(second)

    # Paused, the second can't take the lease before we have seen that it was given up.
    second.process.send_signal(signal.SIGSTOP)
    await first.stop()
    lease = yaml.safe_load(await kube.kubectl("get", "lease", "leader", "-o", "yaml"))
    second.process.send_signal(signal.SIGCONT)
    assert first.process.returncode == 0 and "holderIdentity" not in lease["spec"]
    await eventually(lambda: leads(second))

    third = await replicas.start()
    proxy.silence_new = True
    await eventually(lambda: leads(third))
    assert second.process.poll() == LOST_EXIT_STATUS
    tasks.open()
    await kube.succeeded()
    assert tasks.indexes == [0, 1]


async def test_a_large_ledger_lives_beside_the_status_and_survives_a_restart(kube, operator, tasks):
    job, chance = make_job(1_000_000), random.Random(1)
    job.ledger.succeeded.update(index for index in range(1, 1_000_000) if chance.random() < 0.5)
    await operator.stop()
    created = await kube.job(
        script=f"{tasks.note()}; [ $TASK_INDEX = 0 ] || {{ {tasks.gate()}; }}", count=1_000_000, parallelism=1
    )
    job.ledger.uid = created["metadata"]["uid"]
    stored = base64.b64encode(migrations.encode(job.ledger)).decode()
    await kube.patch(JOB, "job/status", {"status": {"ledger": stored}})
    await kube.pool()
    for starts in (2, 3):
        await operator.start()
        await eventually(lambda starts=starts: len(tasks.lines) == starts)
        status = await kube.until(JOB, "job", lambda status: status["succeeded"] == len(job.ledger.succeeded) + 1)
        await operator.kill()
    assert status["ledger"].startswith("configmap:") and len(json.dumps(status)) < 256 * 1024
    assert not set(tasks.indexes) & set(job.ledger.succeeded)


async def test_a_ledger_that_cannot_be_read_is_left_alone(kube, operator):
    await operator.stop()
    await kube.pool()
    await kube.job()
    await kube.patch(JOB, "job/status", {"status": {"ledger": "configmap:lost", "succeeded": 7}})
    await operator.start()
    await kube.shows(JOB, "job", "Admitted", "LedgerUnreadable")
    assert {"ledger": "configmap:lost", "succeeded": 7}.items() <= (await kube.status(JOB, "job")).items()
