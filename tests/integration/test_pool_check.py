"""`poolkeeper pool create`, `set` and `check`, on the emulated clouds."""

import base64
import shlex

import pytest

from tests.support.cluster import JOB
from tests.support.storage import storage_for

pytestmark = pytest.mark.long
WRONG_KEY = base64.b64encode(b"wrong" * 12).decode()


@pytest.fixture
def pool_command(kube, tmp_path):
    for name, text in (
        ("wrong", WRONG_KEY),
        ("batch", kube.sandbox.azure.account_key),
        ("storage", kube.sandbox.blob_storage.account_key),
        ("google", kube.sandbox.google.key_json),
    ):
        (tmp_path / name).write_text(text)

    async def run(arguments, status=0):
        words = shlex.split(arguments.replace("@", f"{tmp_path}/"))
        code, output = await kube.run("poolkeeper", "pool", *words, "-n", kube.name)
        assert code == status and "Traceback" not in output, output
        return output

    return run


async def require_nothing_left(kube, storage):
    assert not await kube.list(JOB)
    assert [path for path in storage.read("") if not path.startswith(".poolkeeper/marker-")] == []


async def test_azure_s_faults_are_named_in_turn_until_the_pool_works(kube, azure, pool_command):
    storage = storage_for("azure", kube)
    place = f"--azure sandbox.westeurope.batch.azure.com --storage {storage.spec['url']}"
    await pool_command(f"create lab {place} --key-file @wrong --storage-key-file @wrong")
    assert "exists already" in await pool_command("create lab --local", 1)
    output = await pool_command("check lab", 1)
    assert "Login:    FAILED" in output and "az batch account keys list -n sandbox" in output

    await pool_command("set lab --key-file @batch")
    output = await pool_command("check lab", 1)
    assert "Storage:  FAILED" in output and "az storage account keys list --account-name mystore" in output

    azure.behaviour.spot_core_quota = 0
    await pool_command("set lab --storage-key-file @storage")
    output = await pool_command("check lab", 1)
    assert "Quota:    FAILED" in output and "Spot vCPUs" in output
    await require_nothing_left(kube, storage)

    await pool_command("set lab --dedicated")
    output = await pool_command("check lab")
    assert output.startswith("This check rents one node for about ") and output.endswith("Pool lab works\n")
    await require_nothing_left(kube, storage)
    assert sum(secret["metadata"]["name"].startswith("lab-") for secret in await kube.list("secrets")) == 2


async def test_google_s_missing_roles_and_apis_are_named_with_their_commands(kube, google, pool_command):
    storage = storage_for("google", kube)
    google.behaviour.billing_api_enabled = google.behaviour.logs_readable = False
    await pool_command(f"create lab --google my-project --region us-west1 --storage {storage.spec['url']}")
    assert "poolkeeper pool set lab --key-file" in await pool_command("check lab", 1)

    await pool_command("set lab --key-file @google")
    output = await pool_command("check lab", 1)
    assert "gcloud services enable cloudbilling.googleapis.com --project my-project" in output
    assert "Result:   the task read" in output
    google.behaviour.billing_api_enabled = True
    assert "Prices:   0.06 an hour" in await pool_command("check lab", 1)
    assert "--member serviceAccount:poolkeeper@sandbox.iam.gserviceaccount.com --role roles/logging.viewer" in output
    await require_nothing_left(kube, storage)


async def test_a_local_pool_is_checked_too(kube, pool_command):
    storage = storage_for("local", kube)
    await pool_command(f"create lab --local --storage '{storage.folder}'")
    assert "rents nothing" in await pool_command("check lab")
    await require_nothing_left(kube, storage)
    assert "Deleted pool lab" in await pool_command("delete lab")
