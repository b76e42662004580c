"""The contract for storage, logs and records, in pods."""

import shutil

import pytest

from tests.integration.test_data_contract import *  # noqa: F403
from tests.integration.test_data_contract import IMAGE, change_storage_in_mid_run
from tests.support.storage import claim_for, storage_for


@pytest.fixture
def backend():
    return "kubernetes"


async def test_outputs_need_storage(kube):
    await kube.pool("kubernetes")
    await kube.job(outputs="out")
    assert "has no spec.storage" in await kube.shows("arrayjobs", "job", "Failed", "UnsupportedByBackend")


async def test_a_job_with_results_waits_while_its_pool_has_other_storage(kube, storage, tasks):
    other = await claim_for(kube, "other")
    await change_storage_in_mid_run(kube, storage, tasks, other.spec)
    assert not other.read("out")


async def test_a_volume_that_has_lost_the_jobs_results_runs_no_more_of_its_tasks(kube, storage):
    await kube.job(script='[ $TASK_INDEX = 0 ] && touch "$TASK_OUTPUT/0"', count=2, outputs="out", image=IMAGE)
    await kube.ended()
    storage.folder.rename(f"{storage.folder}-away")
    storage.folder.mkdir()
    await kube.edit("arrayjobs", "job", rerun=1)
    await kube.shows("arrayjobs", "job", "Failed", "StorageMissing")
    assert not list(storage.folder.iterdir())


async def test_a_claim_that_shows_another_folder_than_the_bucket_runs_nothing(kube, tmp_path):
    claim = await claim_for(kube)
    bucket = storage_for("azure", kube)
    await kube.pool("kubernetes", storage=claim.spec | bucket.spec)
    await kube.job(script=f'touch {tmp_path}/ran "$TASK_OUTPUT/result"', outputs="out", retries=0)
    await kube.shows("arrayjobs", "job", "Failed", "StorageMissing")
    assert not (tmp_path / "ran").exists()

    shutil.copytree(bucket.folder, claim.folder, dirs_exist_ok=True)
    code, output = await kube.poolkeeper("rerun", "job", "--wait")
    assert code == 0, output
    assert claim.read("out") == {"result": ""}
