"""A local pool under `poolkeeper up`, as a user without root, with rootless podman."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from poolkeeper.backends.local.container_try import JOB_LABEL
from tests.support.cluster import eventually
from tests.support.home import new_user

WITH_IMAGE = """\
rule all:
    input: "inside", "outside"

rule inside:
    output: "inside"
    container: "docker://{image}"
    shell: "test -d /opt/app && echo yes > {{output}}"

rule outside:
    output: "outside"
    shell: "test ! -d /opt/app && echo yes > {{output}}"
"""


@pytest.fixture(scope="module")
async def user(tmp_path_factory, task_images, session_engine):
    folder = tmp_path_factory.mktemp("user")
    # The test node has no way out, and so no network to offer.
    (folder / "no-network.conf").write_text('[containers]\nnetns = "none"\n')
    (folder / "bin").mkdir()
    path = f"{folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    async with new_user(folder, {"CONTAINERS_CONF_OVERRIDE": str(folder / "no-network.conf"), "PATH": path}) as user:
        await user.shell("poolkeeper up")
        yield user


@pytest.fixture
def containers(session_engine):
    async def count():
        return len((await session_engine.call("ps", "--all", "--quiet", f"--filter=label={JOB_LABEL}")).split())

    return count


async def test_a_job_waits_without_an_engine_and_starts_once_there_is_one(user, task_images):
    for program in ("podman", "docker"):
        (user.folder / "bin" / program).write_text("#!/bin/sh\necho 'the daemon is down' >&2; exit 1\n")
        (user.folder / "bin" / program).chmod(0o755)
    await user.shell(f"poolkeeper submit waits --image {task_images['busybox']} -- test -d /opt/app")
    await user.until_job("waits", lambda job: "the daemon is down" in str(job) and "containers: false" in str(job))
    await user.shell("poolkeeper submit host --wait -- true")
    shutil.rmtree(user.folder / "bin")
    await user.shell("poolkeeper status waits --watch")


@pytest.mark.parametrize("image", ["root", "non-root-busybox"])
async def test_a_task_has_its_image_files_variables_and_storage(user, task_images, containers, image):
    (user.folder / "in.txt").write_text("stored\n")
    script = 'ls -d /opt/app; cat "$TASK_STORAGE/in.txt" in.txt; echo "$TASK_INDEX $TEXT ${XDG_CACHE_HOME-none}"'
    flags = f"--image {task_images[image]} --files in.txt --outputs {image} -e 'TEXT=a\n$b' --wait"
    await user.shell(f"""
        poolkeeper cp in.txt local:in.txt
        poolkeeper submit {image} {flags} -- sh -c '({script}) > "$TASK_OUTPUT/out"; echo printed'
        poolkeeper cp local:{image} {image}
    """)
    assert (user.folder / image / "out").read_text() == "/opt/app\nstored\nstored\n0 a\n$b none\n"
    assert (user.home.state_dir / "storage/default" / image / "out").stat().st_uid == os.getuid()
    assert await user.shell(f"poolkeeper logs {image} 0 2>/dev/null") == "printed\n"
    assert await containers() == 0


async def test_failures_say_whose_they_are(user, task_images, containers):
    image = task_images["busybox"]
    for name, arguments, cause in (
        ("code", f"--image {image} -- sh -c 'exit 125'", "exited with code 125"),
        ("program", f"--image {image} -- /missing", f"can't run the image {image}"),
        ("image", "--image localhost/Not-An-Image -- true", "can't run the image localhost/Not-An-Image"),
        ("bucket", f"--image {image} --volume gs://data:/data -- true", "use hostPath"),
        ("read-only", f"--image {image} --volume .:/data:ro -- touch /data/x", "Read-only"),
    ):
        assert cause in await user.shell(f"poolkeeper submit {name} --wait {arguments}", 1)
    assert await containers() == 0


async def test_a_script_gets_sigterm_in_its_own_folder_at_the_time_limit(user, task_images, containers):
    (user.folder / "save.sh").write_text("#!/bin/sh\ntrap 'ls -d /opt/app > saved; exit' TERM\nsleep 600 & wait\n")
    image = task_images["busybox"]
    assert "ran past" in await user.shell(f"poolkeeper submit --script save.sh --image {image} --time 8s --wait", 1)
    assert (user.folder / "saved").read_text() == "/opt/app\n"
    assert await containers() == 0


async def test_no_container_outlives_a_killed_operator_or_a_cancel(user, task_images, containers):
    starts = user.home.state_dir / "storage/default/starts"
    script = 'uname -n >> "$TASK_STORAGE/starts"; sleep 600'
    await user.shell(f"poolkeeper submit orphan --image {task_images['busybox']} -- sh -c '{script}'")
    await eventually(starts.exists)
    user.processes["operator"].kill()
    await eventually(lambda: len(starts.read_text().split()) == 2)
    assert await containers() == 1
    await user.shell("poolkeeper cancel orphan")
    await user.shell("poolkeeper status orphan --watch", 1)
    assert await containers() == 0


async def test_only_the_snakemake_rule_that_names_an_image_runs_in_one(user, task_images):
    (user.folder / "workflow").mkdir()
    (user.folder / "workflow/Snakefile").write_text(WITH_IMAGE.format(image=task_images["root"]))
    await user.shell("cd workflow; snakemake --scheduler greedy --executor poolkeeper --poolkeeper-pool local -j 2")
    assert [(user.folder / "workflow" / name).read_text() for name in ("inside", "outside")] == ["yes\n"] * 2
