"""The operator's login as a pod has it: a token that is rotated, and a uid that the image doesn't know."""

import asyncio
import contextlib
import os
import sys
from urllib.parse import urlsplit

import pytest
import yaml
from kubernetes.aio.config import incluster_config

from poolkeeper.backends.kube_api import ApiError
from poolkeeper.clock import Clock
from poolkeeper.kube.connection import Connection
from poolkeeper.kube.leader import Leadership
from poolkeeper.sandbox.service import Service
from tests.support.cluster import JOB, PATIENCE

AS_A_STRANGER = """\
import os, pwd
for name in ("HOME", "USER", "LOGNAME", "LNAME", "USERNAME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
from poolkeeper.cli.main import main
main(["run"])
"""


@pytest.fixture
def good_token(sandbox):
    return yaml.safe_load(sandbox.control_plane.kubeconfig.read_text())["users"][0]["user"]["token"]


@pytest.fixture(params=["in-cluster", "kubeconfig"])
def give_token(request, sandbox, tmp_path, monkeypatch):
    file = tmp_path / "login"
    if request.param == "kubeconfig":
        monkeypatch.setenv("KUBECONFIG", str(file))
        return lambda token: sandbox.control_plane.write_kubeconfig(file, token)
    server = urlsplit(sandbox.control_plane.url)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", server.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(file))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(sandbox.certificate.cert_file))
    return file.write_text


@pytest.fixture
async def connection(give_token):
    give_token("expired")
    async with contextlib.aclosing(await Connection.open()) as connection:
        yield connection


async def test_a_refused_request_goes_again_with_the_new_token(connection, give_token, good_token):
    with pytest.raises(ApiError, match="401"):
        await connection.request("GET", "/api/v1/namespaces/default")
    give_token(good_token)
    assert (await connection.request("GET", "/api/v1/namespaces/default"))["kind"] == "Namespace"


async def test_the_lease_is_written_with_the_new_token(kube, connection, give_token, good_token):
    give_token(good_token)
    leadership = Leadership(connection, f"{kube.name}/leader", Clock())
    await asyncio.wait_for(leadership.acquire(), PATIENCE / 2)
    try:
        assert await kube.kubectl("get", "lease", "leader", "--output=jsonpath={.spec.holderIdentity}")
    finally:
        await leadership.release()


async def test_a_uid_with_no_name_and_no_home_runs_jobs(kube, operator, tmp_path):
    await operator.stop()
    # The default state folder is in the home, and deleting any job looks there.
    env = os.environ | kube.sandbox.env | {"POOLKEEPER_STATE_DIR": ""}
    stranger = Service([sys.executable, "-P", "-c", AS_A_STRANGER], tmp_path / "log", env)
    try:
        await kube.sandbox.start_operator(stranger)
        await kube.pool("google")
        await kube.job()
        await kube.succeeded()
        await kube.delete(JOB, "job")
    finally:
        await stranger.stop()
        print(stranger.log.read_text())
    assert stranger.process.returncode == 0
    assert "Traceback" not in stranger.log.read_text()
