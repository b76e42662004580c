"""What `make dist` builds works without the checkout."""

import asyncio
import json
import signal
import subprocess
import sys
import sysconfig
import tarfile
import time
import venv

import aiohttp
import pytest
import yaml

from poolkeeper.sandbox.azure.authentication import BATCH_AUDIENCE
from tests.support.cluster import eventually
from tests.support.home import cloud_endpoints, new_user
from tests.support.shared_data import REPOSITORY
from tools.version import VERSION

pytestmark = pytest.mark.long

DIST = REPOSITORY / "dist"
POOL = "{apiVersion: poolkeeper.dev/v1alpha1, kind: ElasticPool, metadata: {name: here}, spec: {local: {}}}"
RUN_A_JOB = f"""
. ./sandbox/env
echo '{POOL}' | kubectl apply -f -
"$0" submit greet --pool here --count 2 --outputs out --wait -- sh -c 'echo hello >"$TASK_OUTPUT/$TASK_INDEX"'
"$0" cp here:out results
"$0" --version
"""


@pytest.fixture
def installed(tmp_path):
    """The programs of a new environment with the wheel. It borrows our dependencies, but not our editable install."""
    environment = tmp_path / "environment"
    venv.create(environment)
    wheel = DIST / f"poolkeeper-{VERSION}-py3-none-any.whl"
    assert wheel.exists(), "run: make dist"
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment / "bin"


async def run(folder, *command):
    process = await asyncio.create_subprocess_exec(
        *command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()
    return output.decode()


async def test_the_installed_wheel_runs_a_job(installed, tmp_path):
    script = "import poolkeeper.formula as f; f.check('$TargetDedicatedNodes = 1;'); print(f.__file__)"
    assert (await run(tmp_path, installed / "python", "-c", script)).startswith(str(tmp_path))
    sandbox = await asyncio.create_subprocess_exec(
        installed / "poolkeeper", "sandbox", "--dir", "sandbox", cwd=tmp_path
    )
    try:
        await eventually((tmp_path / "sandbox/env").exists)
        assert VERSION in await run(tmp_path, "sh", "-ec", RUN_A_JOB, installed / "poolkeeper")
    finally:
        sandbox.send_signal(signal.SIGTERM)
        await sandbox.wait()
    assert {path.name: path.read_text() for path in (tmp_path / "results").iterdir()} == {
        "0": "hello\n",
        "1": "hello\n",
    }


SCRIPT = """\
#!/bin/bash
#SBATCH --job-name=count --array=1-7:2%1 --time=10
#SBATCH --output=logs/%x_%a.out
echo "task $SLURM_ARRAY_TASK_ID"
[ -z "$GATE" ] || until [ "$SLURM_ARRAY_TASK_ID" -lt 5 -o -e "$GATE" ]; do sleep 0.1; done
sed -n "${SLURM_ARRAY_TASK_ID}p" samples.txt >> "result_$SLURM_ARRAY_TASK_ID.txt"
"""
RESULTS = {f"result_{number}.txt": f"sample {number}\n" for number in (1, 3, 5, 7)}
CLOUD_POOLS = {
    "west": "--google my-project --region europe-west4 --storage gs://my-bucket/first-hour",
    "north": "--azure lab.northeurope.batch.azure.com --storage-key-file storage.key "
    "--storage https://mystore.blob.core.windows.net/work/first-hour",
}


def results_in(folder):
    assert (folder / "logs/count_7.out").read_text() == "task 7\n"
    return {path.name: path.read_text() for path in folder.glob("result_*")}


async def sign_in_to_the_clouds(user, sandbox):
    """A stand-in for the Azure CLI prints a token from the emulator. Google's usual variable names a key."""
    azure = sandbox.azure
    form = {"grant_type": "client_credentials", "client_id": azure.client_id, "client_secret": azure.client_secret}
    url = f"{azure.endpoint}/{azure.tenant_id}/oauth2/v2.0/token"
    trust = sandbox.certificate.client_context()
    async with aiohttp.ClientSession() as session:
        answer = await session.post(url, data=form | {"scope": f"{BATCH_AUDIENCE}/.default"}, ssl=trust)
        token = {"accessToken": (await answer.json())["access_token"], "expires_on": int(time.time()) + 3600}
    (user.folder / "bin").mkdir()
    (user.folder / "bin/az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'\n")
    (user.folder / "bin/az").chmod(0o755)
    (user.folder / "key.json").write_text(sandbox.google.key_json)
    (user.folder / "storage.key").write_text(sandbox.blob_storage.account_key + "\n")
    user.env["PATH"] = f"{user.folder}/bin:{user.env['PATH']}"
    user.env["GOOGLE_APPLICATION_CREDENTIALS"] = str(user.folder / "key.json")


@pytest.mark.timeout(600)
async def test_the_first_hour_from_the_wheel_in_an_empty_home(installed, sandbox, tmp_path):
    async with new_user(tmp_path / "home", cloud_endpoints(sandbox), installed) as user:
        await sign_in_to_the_clouds(user, sandbox)
        for folder in ("project", "inputs"):
            (user.folder / folder).mkdir()
            (user.folder / folder / "samples.txt").write_text("".join(f"sample {number}\n" for number in range(1, 8)))
        (user.folder / "run.sbatch").write_text(SCRIPT)

        await user.shell("poolkeeper up; cd project; GATE=~/gate poolkeeper submit --script ../run.sbatch")
        assert str(installed) in user.processes["operator"].cmdline()[0]
        await eventually((user.folder / "project/logs/count_5.out").exists)
        assert "Unfinished, to go on after the next `up`: count" in await user.shell("poolkeeper down")
        assert not user.processes and not (user.folder / "project/result_5.txt").exists()
        await user.shell("touch gate; poolkeeper up; poolkeeper status count --watch")
        assert results_in(user.folder / "project") == RESULTS

        for pool, flags in CLOUD_POOLS.items():
            checked = await user.shell(f"poolkeeper pool create {pool} {flags}; poolkeeper pool check {pool}")
            assert "0.06 an hour on spot, and 0.2 dedicated" in checked and f"Pool {pool} works" in checked
            await user.shell(f"poolkeeper cp inputs {pool}:work")
            ended = await user.shell(f"poolkeeper submit {pool} --script run.sbatch --chdir {pool}:work --wait")
            assert "Cost: " in ended
            await user.shell(f"poolkeeper cp {pool}:work {pool}")
            assert results_in(user.folder / pool) == RESULTS

        await user.shell("poolkeeper submit long --pool west -- sleep 600")
        await user.until_job("long", lambda job: job["running"])
        assert "Pool west has 1 node on Google, at 0.06 an hour" in await user.shell("poolkeeper down")
        await user.shell("poolkeeper up; poolkeeper delete long; poolkeeper pool delete west")
        await user.shell("poolkeeper pool delete north")


def test_the_packaged_chart_has_the_packages_version_and_the_crds():
    with tarfile.open(DIST / f"poolkeeper-{VERSION}.tgz") as archive:
        chart = yaml.safe_load(archive.extractfile("poolkeeper/Chart.yaml"))
        assert "poolkeeper/files/crds/arrayjobs.yaml" in archive.getnames()
    # The image's tag defaults to appVersion.
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
