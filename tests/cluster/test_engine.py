"""`Engine`, with the real clients."""

import asyncio
import shutil
import tempfile
from pathlib import Path

import pytest

from poolkeeper.backends.local.engine import ContainerError
from poolkeeper.jobs import launcher
from poolkeeper.sandbox.containers import Container, Engine
from poolkeeper.sandbox.service import Service
from tests.support.cluster import eventually


@pytest.fixture(scope="module")
async def docker_socket(pytestconfig, tmp_path_factory):
    """No dockerd runs unprivileged here, so docker's client talks to podman's copy of its API."""
    if not pytestconfig.option.own_node:
        yield None
        return
    with tempfile.TemporaryDirectory() as private:
        socket, log = Path(private, "docker"), tmp_path_factory.mktemp("docker") / "service.log"
        service = Service(["podman", "system", "service", "--time=0", f"unix://{socket}"], log)
        service.start()
        try:
            await eventually(socket.exists)
            yield f"unix://{socket}"
        finally:
            await service.stop()


@pytest.fixture(params=["podman", "docker"])
def client(request, engine, docker_socket, monkeypatch):
    if docker_socket:
        monkeypatch.setenv("DOCKER_HOST", docker_socket)
    elif request.param != Path(engine.program).name:
        pytest.skip(f"this machine's engine is {engine.program}")
    return Engine(shutil.which(request.param))


@pytest.fixture
def run(client, task_images, tmp_path):
    def run(script, *options, env=None, image=task_images["busybox"]):
        container = Container(image, options, ["sh", "-c", script])
        return client.run(container, env or {}, tmp_path / "task", tmp_path / "vm")

    return run


def printed(tmp_path, stream="stdout"):
    return (tmp_path / f"task/{stream}.txt").read_bytes().decode()


@pytest.mark.parametrize("code", [0, 3, 125, 127])
async def test_output_and_exit_code_are_the_task_s_alone(run, tmp_path, code):
    assert await run(f"echo out; echo err >&2; exit {code}", "--rm", "--memory", "64m", "--cpus=1") == code
    assert (printed(tmp_path), printed(tmp_path, "stderr")) == ("out\n", "err\n")


async def test_variables_arrive_unchanged_and_leave_the_client_alone(run, tmp_path):
    env = {"LINES": "a\nb\r\n", "LONG": "x" * 100_000, "EDGES": ' "#a" = ', "EMPTY": ""}
    env |= {"PATH": "/bin:/nowhere", "HOME": "/nowhere", "DOCKER_HOST": "nonsense", "CONTAINERS_CONF": "/nowhere"}
    assert await run("printf '%s|' " + " ".join(f'"${{{name}?}}"' for name in env), env=env) == 0
    assert printed(tmp_path).split("|")[:-1] == list(env.values())


async def test_values_stay_off_command_lines(run, client, monkeypatch):
    calls, call = [], client.call

    def noted(*arguments, **options):
        calls.extend(arguments)
        return call(*arguments, **options)

    monkeypatch.setattr(client, "call", noted)
    assert await run('[ "${#A}${#B}" = 78 ]', env={"A": "hunter2", "B": "hunter2\n"}) == 0
    assert "create" in calls
    assert "hunter2" not in " ".join(calls)


@pytest.mark.parametrize("spelling", ["-v {}", "-v={}", "-v{}", "--volume {}", "--volume={}"])
async def test_a_volume_comes_from_the_vm_s_root(run, tmp_path, spelling):
    assert await run("echo made > /in/file", *spelling.format("/../a/b:/in").split()) == 0
    assert (tmp_path / "vm/a/b/file").read_text() == "made\n"


async def test_a_link_in_the_vm_s_root_is_followed(run, tmp_path):
    for folder in ("vm", "bucket"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bucket/file").write_text("stored")
    (tmp_path / "vm/mount").symlink_to(tmp_path / "bucket")
    assert await run("cat /in/file && ! touch /in/file", "-v", "/mount:/in:ro") == 0
    assert printed(tmp_path) == "stored"


async def test_no_container_starts_while_the_storage_s_marker_is_missing(run, client, docker_socket, tmp_path):
    if docker_socket and client.program.endswith("docker"):
        pytest.skip("podman's copy of docker's API makes a missing source, which dockerd doesn't")
    options = ["--volume", "/storage:/storage", *launcher.marker_mount_option("/storage/marker").split()]
    with pytest.raises(ContainerError, match="storage/marker"):
        await run("touch /storage/ran", *options)
    assert not list((tmp_path / "vm/storage").iterdir())

    (tmp_path / "vm/storage/marker").touch()
    assert await run("touch /storage/ran", *options) == 0
    assert (tmp_path / "vm/storage/ran").exists()


@pytest.mark.parametrize("option", ["--no-such-option", "--memory=x"])
async def test_a_bad_option_is_named(run, option):
    with pytest.raises(ContainerError, match=option[2:8]):
        await run("true", option)


async def test_a_missing_program_is_no_exit_code(run, client):
    # podman's copy of docker's API keeps the reason to itself.
    with pytest.raises(ContainerError, match="/missing" if client.program.endswith("podman") else None):
        await run("true", "--entrypoint", "/missing", "--memory=64m")


async def test_a_limit_that_stops_the_start_is_dropped(run, client, tmp_path, monkeypatch):
    """An engine with no cgroups for the limit can't be had to order, so a missing program stands in for that."""
    call = client.call

    def refusing_limits(*arguments, **options):
        return call(*("--entrypoint=/missing" if each == "--cpus=1" else each for each in arguments), **options)

    monkeypatch.setattr(client, "call", refusing_limits)
    assert await run("pwd", "--memory", "64m", "--cpus=1", "-w", "/bin") == 0
    assert (printed(tmp_path), printed(tmp_path, "stderr")) == ("/bin\n", "")


async def test_an_image_that_cannot_be_had_says_why(run):
    with pytest.raises(ContainerError, match=r"reference format|lowercase"):
        await run("true", image="localhost/Not-An-Image")


@pytest.mark.parametrize("step", ["create", "running"])
async def test_cancelling_removes_the_container_before_it_returns(run, client, engine, tmp_path, monkeypatch, step):
    reached, call, before = asyncio.Event(), client.call, await engine.containers()

    def noted(*arguments, **options):
        if arguments[0] == "create":
            reached.set()
        return call(*arguments, **options)

    monkeypatch.setattr(client, "call", noted)
    task = asyncio.create_task(run("touch /vm/started; sleep 3600", "-v", "/:/vm"))
    await (reached.wait() if step == "create" else eventually((tmp_path / "vm/started").exists))
    while task.cancel():
        await asyncio.sleep(0.01)
    assert task.cancelled()
    assert await engine.containers() == before
