"""What `make dist` builds works without the checkout."""

import asyncio
import signal
import subprocess
import sys
import sysconfig
import tarfile
import venv

import pytest
import yaml

from tests.support.cluster import eventually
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


def test_the_packaged_chart_has_the_packages_version_and_the_crds():
    with tarfile.open(DIST / f"poolkeeper-{VERSION}.tgz") as archive:
        chart = yaml.safe_load(archive.extractfile("poolkeeper/Chart.yaml"))
        assert "poolkeeper/files/crds/arrayjobs.yaml" in archive.getnames()
    # The image's tag defaults to appVersion.
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
