import signal
import sys
from functools import partial

import pytest
import yaml

from poolkeeper.sandbox.service import Service
from tests.support.cluster import POOL, eventually
from tests.support.storage import storage_for
from tests.support.stores import files_in, lay

CONTAINER = "https://mystore.blob.core.windows.net/work"


@pytest.fixture
def cp(kube, tmp_path):
    def run(source, target, **env):
        env |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return kube.run("poolkeeper", "cp", source, target, "-n", kube.name, env=env)

    return run


@pytest.mark.long
@pytest.mark.parametrize("backend", ["local", "azure", "google"])
async def test_cp_reaches_the_folder_that_tasks_mount(kube, cp, tmp_path, backend):
    storage, files = storage_for(backend, kube), {"a b": b"12", "c/d": b"3"}
    await kube.pool(backend, storage=storage.spec)
    await kube.ready()
    lay(tmp_path / "in", files)
    assert await cp(tmp_path / "in", "pool:inputs") == (0, "Copied 2 files (3 bytes)\n")
    assert files_in(storage.folder / "inputs") == files
    storage.write("inputs/new", "4")
    assert await cp("pool:inputs", tmp_path / "in") == (0, "Copied 1 file (1 byte), skipped 2 already there\n")
    (storage.folder / "inputs/new").unlink()
    code, output = await cp("pool:inputs", tmp_path / "in")
    assert code == 0 and output.endswith(f"no longer on the storage:\n  {tmp_path}/in/new\n")


@pytest.mark.long
async def test_cp_finds_credentials_or_says_what_is_missing(kube, cp, tmp_path, azure):
    lay(tmp_path, {"f": b"1"})
    principal = {"tenantId": azure.tenant_id, "clientId": azure.client_id, "clientSecret": azure.client_secret}
    await kube.secret("principal", principal, for_tasks=False)
    storage = {"url": f"{CONTAINER}/{kube.name}"}
    await kube.pool("azure", "principal", azure={"credentialsSecret": "principal"}, storage=storage)
    await kube.pool("azure", "keyed", storage=storage)
    await kube.pool("google", "bare")
    assert await cp(tmp_path / "f", "principal:") == (0, "Copied 1 file (1 byte)\n")
    grant = f"{kube.name}/azure/myaccount.westeurope"
    code, output = await cp(tmp_path / "f", "keyed:")
    assert code == 1 and "opens only the Batch account" in output and f"POOLKEEPER_IDENTITY_GRANTS={grant}" in output
    # With the grant it turns to the user's login, which the sandbox's endpoint rules out.
    assert "never sent to" in (await cp(tmp_path / "f", "keyed:", POOLKEEPER_IDENTITY_GRANTS=grant))[1]
    assert await cp(tmp_path / "f", "bare:") == (1, "Error: pool bare has no storage; set its spec.storage.url\n")


async def test_a_user_who_may_not_read_the_secret_is_told_so(kube, cp, tmp_path):
    await kube.pool("google", storage=storage_for("google", kube).spec)
    kubectl = partial(kube.run, "kubectl", "-n", kube.name, "create")
    await kubectl("serviceaccount", "user")
    await kubectl("role", "user", "--verb=get", f"--resource={POOL}")
    await kubectl("rolebinding", "user", "--role=user", f"--serviceaccount={kube.name}:user")
    _, token = await kubectl("token", "user")
    login = yaml.safe_load(kube.sandbox.control_plane.kubeconfig.read_text())
    login["users"][0]["user"] = {"token": token.strip()}
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(login))
    code, output = await cp("pool:", tmp_path, KUBECONFIG=str(tmp_path / "kubeconfig"))
    assert code == 1 and "you may not read Secret google-batch" in output


async def test_a_terminal_gets_a_progress_bar(kube, tmp_path):
    await kube.pool("google", storage=storage_for("google", kube).spec)
    lay(tmp_path, {"f": b"1"})
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "TERM": "xterm"}
    _, output = await kube.run(*on_terminal, "poolkeeper", "cp", tmp_path / "f", "pool:", "-n", kube.name, env=env)
    assert "━" in output and output.endswith("Copied 1 file (1 byte)\r\n")


async def test_cp_goes_only_by_a_local_pool_s_status(kube, cp, operator, tmp_path):
    lay(tmp_path, {"f": b"1"})
    await operator.stop()
    await kube.pool(storage={"url": f"file://{tmp_path}"})
    assert "no operator has set up the storage" in (await cp("pool:f", tmp_path / "g"))[1]
    await kube.patch(POOL, "pool/status", {"status": {"localStorage": {"host": "pod-1", "path": str(tmp_path)}}})
    code, output = await cp("pool:f", tmp_path / "g")
    assert code == 1 and output.endswith(f"kubectl cp poolkeeper/pod-1:{tmp_path}/f {tmp_path}/g\n")
    assert not (tmp_path / "g").exists()


async def test_ctrl_c_gives_up_an_upload_cleanly(kube, sandbox, tmp_path):
    storage = storage_for("google", kube)
    await kube.pool("google", storage=storage.spec)
    with (tmp_path / "large").open("wb") as large:
        large.truncate(2**32)
    argv = ["poolkeeper", "cp", tmp_path / "large", "pool:", "-n", kube.name]
    command = Service(argv, tmp_path / "log", kube.env | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
    command.start()
    await eventually(lambda: sandbox.cloud_storage.open_uploads)
    await command.stop(signal.SIGINT)
    assert command.process.returncode == 130
    [line] = command.log.read_text().splitlines()
    assert line.endswith("Interrupted; run it again to go on")
    assert not sandbox.cloud_storage.open_uploads and not files_in(storage.folder)
