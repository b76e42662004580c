"""The sandbox and the demo, run as a user runs them."""

import asyncio
import signal
import sys

import psutil
import pytest
from rattler import exceptions

from poolkeeper.sandbox import programs
from tests.support.cluster import eventually
from tests.support.shared_data import REPOSITORY


async def start(*argv):
    return await asyncio.create_subprocess_exec(
        *argv, cwd=REPOSITORY, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )


async def output_of(*argv):
    process = await start(*argv)
    output, _ = await process.communicate()
    return process.returncode, output.decode()


@pytest.mark.long
async def test_the_demo_shows_all_three_backends():
    code, output = await output_of(sys.executable, "-m", "poolkeeper.cli.demo", "examples/")
    assert code == 0, output
    for claim in ("pool has recovered", "IN_ORDER with parallelism 1", "shrunk the pool", "went with its ElasticPool"):
        assert claim in output


@pytest.mark.long
async def test_a_sandbox_serves_a_shell_and_ends_all_that_it_started(tmp_path):
    folder = tmp_path / "my sandbox"
    command = (sys.executable, "-m", "poolkeeper", "sandbox", "--dir", str(folder))
    sandbox = await start(*command)
    try:
        await eventually((folder / "env").exists)
        script = (
            '. "$1/env"; kubectl apply -f examples/ && kubectl wait --for=condition=Complete ajob/migrate --timeout=60s'
        )
        code, output = await output_of("sh", "-c", f"{script} && kubectl explain ajob.spec.retries", "sh", str(folder))
        assert code == 0, output
        assert "Preemptions spend none" in output
        assert await output_of(*command) == (1, f"Error: another sandbox is running in {folder}\n")
        children = psutil.Process(sandbox.pid).children(recursive=True)
    finally:
        sandbox.send_signal(signal.SIGTERM)
        await sandbox.communicate()
    assert sandbox.returncode == 0
    assert len(children) >= 3
    await eventually(lambda: not [child for child in children if is_alive(child)])
    assert not (folder / "env").exists()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_a_platform_without_builds_is_named(tmp_path, monkeypatch):
    async def no_candidates(*_, **__):
        raise exceptions.SolverError("No candidates were found for kubernetes-server")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(programs.rattler, "solve", no_candidates)
    with pytest.raises(programs.SandboxError, match="no build for linux-ppc64le"):
        await programs.install(programs.CONTROL_PLANE, platform="linux-ppc64le")


@pytest.mark.parametrize(
    ("docker", "complaint"),
    [
        (None, "neither podman nor docker is on the PATH"),
        ("echo no daemon >&2; exit 1", "docker doesn't work: no daemon"),
    ],
)
async def test_containers_need_an_engine_that_works(tmp_path, monkeypatch, docker, complaint):
    if docker:
        (tmp_path / "docker").write_text(f"#!/bin/sh\n{docker}\n")
        (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    code, output = await output_of(sys.executable, "-m", "poolkeeper", "sandbox", "--containers", "--dir", tmp_path)
    assert code == 1
    assert output.startswith("Error: containers need podman or docker")
    assert complaint in output
