"""A task never runs on a folder that only stands where its storage should be."""

import shutil

import pytest

from tests.support.cluster import JOB, POOL, condition, eventually
from tests.support.kubelet import PlayedKubelet
from tests.support.storage import storage_for

JOBS = {
    "outputs": {"outputs": "out", "script": 'touch "$TASK_OUTPUT/result" "$RAN"'},
    "direct": {"command": ["env", "A=1", "sh", "-c", 'touch "$TASK_STORAGE/result" "$RAN"']},
}


@pytest.mark.parametrize("options_see_unattached_folders", [False, True])
async def test_on_azure_results_reach_the_storage_whatever_the_run_options_see(
    kube, azure, options_see_unattached_folders
):
    azure.behaviour.options_see_unattached_folders = options_see_unattached_folders
    storage = storage_for("azure", kube)
    await kube.pool("azure", storage=storage.spec)
    await kube.job(script='echo kept >"$TASK_OUTPUT/result"', outputs="out")
    await kube.succeeded()
    assert storage.read("out") == {"result": "kept\n"}


@pytest.mark.long
@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_a_node_with_an_empty_folder_runs_nothing_and_the_job_says_why(kube, sandbox, tmp_path, backend, kind):
    emulator = getattr(sandbox, backend)
    emulator.behaviour.mounts_are_empty = True
    storage = storage_for(backend, kube)
    await kube.pool(backend, storage=storage.spec)
    await kube.job(env=[{"name": "RAN", "value": str(tmp_path / "ran")}], retries=0, **JOBS[kind])
    status = await kube.ended()
    assert condition(status, "Failed")["reason"] == "StorageMissing"
    assert {each["reason"] for each in status["recentFailures"]} == {"StorageMissing"}
    assert not (tmp_path / "ran").exists()

    emulator.behaviour.mounts_are_empty = False
    code, output = await kube.poolkeeper("rerun", "job", "--wait")
    assert code == 0, output
    assert list(storage.folder.rglob("result"))


@pytest.mark.long
@pytest.mark.parametrize("in_container", [True, False], ids=["container", "host"])
@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_a_command_with_no_shell_does_not_run_on_an_empty_folder_either(
    kube, sandbox, tmp_path, backend, in_container
):
    emulator = getattr(sandbox, backend)
    emulator.behaviour.mounts_are_empty = True
    settings = {"azure": {"containers": {"enabled": in_container}}} if backend == "azure" else {}
    await kube.pool(backend, storage=storage_for(backend, kube).spec, **settings)
    image = {"image": "busybox:1.37"} if in_container else {}
    await kube.job(command=["touch", str(tmp_path / "ran")], retries=0, **image)
    (failure, *_) = (await kube.ended())["recentFailures"]
    assert not (tmp_path / "ran").exists()
    if backend == "google" and in_container:
        # Google reports only Docker's exit code.
        assert "bind source path does not exist" in (await kube.poolkeeper("logs", "job", "0"))[1]
    else:
        assert failure["reason"] == "StorageMissing"

    emulator.behaviour.mounts_are_empty = False
    code, output = await kube.poolkeeper("rerun", "job", "--wait")
    assert code == 0, output
    assert (tmp_path / "ran").exists()


async def test_a_pod_must_find_the_marker_of_the_bucket_that_its_claim_shows(kube):
    bucket = storage_for("azure", kube)
    kubelet = await PlayedKubelet(kube).open()
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    await kube.request("POST", "persistentvolumeclaims", body={"metadata": {"name": "work"}, "spec": claim})
    await kube.pool("kubernetes", storage=bucket.spec | {"persistentVolumeClaim": "work"})
    await kube.job(image="busybox:1.37", outputs="out")
    (container,) = (await kubelet.new_pod())["spec"]["containers"]
    (proof,) = (each["value"] for each in container["env"] if each["name"] == "POOLKEEPER_PROOF")
    assert (bucket.folder / proof).is_file()


async def test_a_local_folder_that_is_no_longer_mounted_stops_the_pool_until_it_is_back(kube):
    storage = storage_for("local", kube)
    await kube.pool(storage=storage.spec)
    await kube.ready()
    unmounted = storage.folder.rename(f"{storage.folder}-away")
    storage.folder.mkdir()
    await kube.job(script='touch "$TASK_OUTPUT/result"', outputs="out", retries=0)
    assert "marker" in await kube.shows(POOL, "pool", "Ready", "StorageMissing")
    assert not list(storage.folder.iterdir())
    unmounted.rename(storage.folder)
    await kube.succeeded()
    assert storage.read("out") == {"result": ""}


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_a_bucket_that_was_emptied_is_marked_again(kube, backend):
    storage = storage_for(backend, kube)
    await kube.pool(backend, storage=storage.spec)
    for name in ("first", "second"):
        await kube.job(name, 'touch "$TASK_OUTPUT/result"', outputs=name, retries=0)
        await kube.succeeded(name)
        assert storage.read(name) == {"result": ""}
        shutil.rmtree(storage.folder / ".poolkeeper")


@pytest.mark.long
@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_a_marker_that_is_deleted_while_tasks_run_is_written_again(kube, tasks, backend):
    storage = storage_for(backend, kube)
    await kube.pool(backend, storage=storage.spec)
    await kube.job(script=tasks.gate())
    await kube.running(1)
    (marker,) = storage.folder.glob(".poolkeeper/marker-*")
    marker.unlink()
    await eventually(marker.exists)
    tasks.open()
    await kube.succeeded()


async def test_a_command_that_writes_to_the_storage_itself_runs_again_if_the_mount_went_meanwhile(kube, tmp_path):
    storage = storage_for("local", kube)
    await kube.pool(storage=storage.spec)
    unmount = f'[ -e {tmp_path}/away ] || {{ mv "$TASK_STORAGE" {tmp_path}/away; mkdir "$TASK_STORAGE"; }}'
    await kube.job(script=f'{unmount}; touch "$TASK_STORAGE/result"', retries=0)
    await kube.shows(POOL, "pool", "Ready", "StorageMissing")
    assert not (await kube.status(JOB, "job")).get("succeeded")
    shutil.rmtree(storage.folder)
    shutil.copytree(tmp_path / "away", storage.folder)
    await kube.succeeded()
    assert (storage.folder / "result").exists()


async def test_on_google_an_option_that_hides_the_folder_is_refused(kube):
    await kube.pool("google", storage=storage_for("google", kube).spec | {"mountOptions": ["--only-dir=other"]})
    assert "whole folder" in await kube.shows(POOL, "pool", "Ready", "InvalidSpec")


async def test_a_finished_job_still_names_its_storage_once_the_pool_has_another(kube):
    storage = storage_for("local", kube)
    await kube.pool(storage=storage.spec)
    await kube.job(script='touch "$TASK_OUTPUT/result"', outputs="out")
    await kube.succeeded()
    await kube.edit(POOL, "pool", storage={"url": storage.spec["url"] + "-new"})
    await kube.ready()
    _, output = await kube.poolkeeper("status", "job")
    assert f"Results are on {storage.spec['url']}\n" in output
