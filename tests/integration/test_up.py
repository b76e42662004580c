"""`poolkeeper up` and `down`, with the real programs."""

import asyncio
import shutil
import socket
import ssl
import stat

import aiohttp
import psutil
import pytest

from poolkeeper.home import Home
from poolkeeper.sandbox import programs
from poolkeeper.standalone import control
from poolkeeper.standalone.report import SupervisorReport
from poolkeeper.standalone.supervisor import MOST_LOG_BYTES
from tests.support.cluster import eventually
from tests.support.home import new_user

PARTS = ("etcd", "kube-apiserver", "kube-controller-manager", "operator")


@pytest.fixture(scope="module")
async def user(tmp_path_factory, guard_report):
    # A socket's path may be only about 100 bytes long.
    async with new_user(tmp_path_factory.mktemp("a home with a long name " + "x" * 80)) as user:
        first, second = await asyncio.gather(user.shell("poolkeeper up"), user.shell("poolkeeper up"))
        assert sorted("already up" in output for output in (first, second)) == [False, True]
        yield user


async def start_gated_job(user, name, tasks):
    """Its first task succeeds, and the others each wait for a file of their own. Every start is noted."""
    script = f'echo $TASK_INDEX >> "$0/{name}.starts"; until [ $TASK_INDEX = 0 -o -e "$0/{name}.$TASK_INDEX" ]; '
    script += 'do sleep 0.1; done; echo done > "$TASK_OUTPUT/$TASK_INDEX"'
    await user.shell(f"poolkeeper submit {name} --count {tasks} --parallelism 1 --outputs {name} -- sh -c '{script}' ~")
    await eventually(lambda: starts(user, name) == ["0", "1"])


def starts(user, name):
    file = user.folder / f"{name}.starts"
    return file.read_text().split() if file.exists() else []


@pytest.mark.long
async def test_only_the_api_server_listens_on_loopback_and_it_lets_no_stranger_in(user):
    assert user.processes.keys() == {"supervisor", *PARTS}
    listening = {
        (name, connection.laddr.ip, connection.laddr.port)
        for name, process in user.processes.items()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    port = SupervisorReport.read(user.home).port
    assert listening == {("kube-apiserver", "127.0.0.1", port)}
    assert stat.S_IMODE(user.home.path.stat().st_mode) == 0o700
    trust = ssl.create_default_context(cafile=user.home.control_plane / "tls/tls.crt")
    async with aiohttp.ClientSession() as session:
        for path in ("/version", "/api/v1/secrets"):
            async with session.get(f"https://127.0.0.1:{port}{path}", ssl=trust) as response:
                assert response.status == 401


@pytest.mark.long
async def test_each_part_comes_back_after_a_kill_and_no_success_runs_again(user):
    await start_gated_job(user, "killed", len(PARTS) + 1)
    for index, part in enumerate(PARTS, 1):
        victim = user.processes[part]
        victim.kill()
        await eventually(
            lambda part=part, victim=victim: (
                user.processes.get(part, victim) != victim and SupervisorReport.read(user.home).is_ready
            )
        )
        (user.folder / f"killed.{index}").touch()
    await user.shell("poolkeeper status killed --watch")
    assert (await user.shell("poolkeeper ls local:killed")).split() == ["0", "1", "2", "3", "4"]
    assert starts(user, "killed").count("0") == 1


@pytest.mark.long
async def test_work_goes_on_after_everything_is_killed_and_the_port_is_taken(user):
    await start_gated_job(user, "reboot", 2)
    port = SupervisorReport.read(user.home).port
    user.processes["supervisor"].kill()
    await eventually(lambda: not user.processes)
    orphans = [process for process in psutil.process_iter(["cmdline"]) if "reboot.starts" in str(process.info)]
    await user.shell("poolkeeper down")
    assert orphans and not any(orphan.is_running() and orphan.status() != psutil.STATUS_ZOMBIE for orphan in orphans)
    assert "poolkeeper is down; start it with: poolkeeper up" in await user.shell("poolkeeper list", 1)
    with socket.create_server(("127.0.0.1", port)):
        refusal = await user.shell(f"poolkeeper up --port {port}", 1)
        assert f"can't listen on 127.0.0.1:{port}: Address already in use" in refusal
        await user.shell("poolkeeper up")
    await eventually(lambda: starts(user, "reboot") == ["0", "1", "1"])
    (user.folder / "reboot.1").touch()
    assert "Succeeded  2/2" in await user.shell("poolkeeper status reboot --watch")


@pytest.mark.long
async def test_up_after_an_upgrade_restarts_with_the_new_crds_and_keeps_jobs(user):
    await user.shell("poolkeeper submit before --wait -- true")
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/local/properties"
    await user.kubectl(
        f"""patch crd elasticpools.poolkeeper.dev --type json -p '[{{"op":"remove","path":"{field}"}}]'"""
    )
    report = SupervisorReport.read(user.home)
    report.code = "that of an earlier release"
    report.write(user.home)
    assert "installed anew" in await user.shell("poolkeeper up")
    assert SupervisorReport.read(user.home).port == report.port
    await user.shell("poolkeeper pool set local --no-containers")
    assert "Succeeded" in await user.shell("poolkeeper tasks before")


@pytest.mark.long
async def test_what_a_deleted_job_owned_is_collected_and_logs_stay_short(user):
    await user.shell("echo a > sheet.txt; poolkeeper submit owner --sheet sheet.txt --wait -- true")
    assert "owner-sheet" in await user.kubectl("get configmaps")
    await user.shell("poolkeeper delete owner")

    async def is_collected():
        return "owner" not in await user.kubectl("get configmaps")

    await eventually(is_collected)
    log = user.home.logs / "etcd.log"
    with log.open("ab") as file:
        file.write(b"x" * MOST_LOG_BYTES + b"last words")
    await eventually(lambda: log.stat().st_size < MOST_LOG_BYTES)
    assert b"last words" in log.with_name("etcd.log.1").read_bytes()


async def never_downloads(*_):
    raise programs.SandboxError("can't download from conda-forge")


async def test_a_failed_download_or_a_full_disk_starts_nothing(tmp_path, monkeypatch):
    home = Home(tmp_path / "home")
    monkeypatch.setattr(programs, "install", never_downloads)
    with pytest.raises(programs.SandboxError, match="can't download"):
        await control.start(home, None, print)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=5 * 2**20))
    with pytest.raises(programs.SandboxError, match="has 5 MiB free, and poolkeeper needs 200"):
        await control.start(home, None, print)
    assert not home.is_up() and not home.kubeconfig.exists()


async def test_a_folder_that_others_use_is_not_taken_over(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(programs.SandboxError, match="holds other files"):
        await control.start(Home(tmp_path), None, print)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
