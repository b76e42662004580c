"""Each workflow runs under Snakemake's local executor and under ours, and must leave the same files."""

import asyncio
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.snakemake.support import on_pool, snakemake
from tests.support.cluster import JOB
from tests.support.storage import storage_for

pytestmark = pytest.mark.long

WORKFLOWS = Path(__file__).parent / "workflows"
NODE_CORES = 4


@dataclass
class Case:
    # Some of what the local executor must write, so that two empty results don't count as equal.
    files: dict[str, str]
    flags: list[str] = field(default_factory=list)
    exit_code: int = 0


CASES = {
    "environ": Case({"build.txt": "new\n"}),
    "variables": Case({"script": "[' -v', 'exported', 'set by onstart', None]"}),
    "inherited": Case({"run": "a tool\nexported\n/home/submitter\n"}),
    "tmpdir": Case({"where.txt": "True\n"}),
    "workdir": Case({"other/made.txt": "1\n"}, ["--directory", "other"]),
    "comma": Case({"fit/a,b.txt": "a,b", "fit/5'.txt": "5'"}),
    "colon": Case({"tally.txt": "1\n"}),
    "threads": Case({"plain": "4 -t 4 40 4\n", "spawned": "4 2\n", "derived": "4\n"}, ["--resources", "licences=2"]),
    "groups": Case({"total": "a,b 4\nc 4\n"}),
    "pipe": Case({"sum": "1000\n"}),
    "checkpoint": Case({"gathered": "X\n4\nY\n4\nZ\n4\n"}),
    "flags": Case({"last": "tsrif\n", "logs/last.log": "logged\n"}),
    "retries": Case({"flaky": "2 1 scratch/space\n", "plain": "2 1\n", "measured": "2 1\n", "run": "2 1\n"}),
    "retries_by_flag": Case({"first": "2\n", "second": "1\n", "shadowed": "2 2\n"}, ["--retries", "1"]),
    "own_tmpdir": Case({"plain": "not mine\n", "measured": "not mine\n", "run": "mine\n"}),
    "failure": Case({"good": "good\n", "bad.log": "why\n"}, ["--keep-going"], exit_code=1),
    "config": Case(
        {"results/config.txt": "{'reference': {'build': 'new'}}\n"},
        ["--replace-workflow-config", "--configfile", "override.yaml"],
    ),
}


def files_in(folder):
    """The mode and content of each, by path. A benchmark's figures differ from run to run."""
    found = {}
    for path in folder.rglob("*"):
        if not {".snakemake", "__pycache__"} & set(path.parts):
            has_content = path.is_file() and path.suffix != ".tsv"
            content = path.read_text(errors="backslashreplace") if has_content else None
            found[str(path.relative_to(folder))] = (oct(path.lstat().st_mode), content)
    return found


@pytest.fixture
def submitters_shell(kube, tmp_path):
    """Variables that the operator doesn't have."""
    tool = tmp_path / "bin/submitters-tool"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\necho a tool\n")
    tool.chmod(0o755)
    return {
        "PATH": os.pathsep.join([str(tool.parent), kube.env["PATH"]]),
        "HOME": "/home/submitter",
        "FROM_SHELL": "exported",
        "REMOVED": "still here",
        "NOT_TEXT": os.fsdecode(b"caf\xe9"),
        "BASH_FUNC_greet%%": "() {  echo hello\n}",
    }


@pytest.mark.parametrize("name", CASES)
async def test_both_executors_leave_the_same_files(name, kube, tmp_path, submitters_shell):
    case = CASES[name]
    await kube.pool(node={"cpu": NODE_CORES, "memory": "8Gi"})

    async def run(folder, *flags):
        shutil.copytree(WORKFLOWS, folder)
        words = snakemake(folder, "--snakefile", f"{name}.smk", *flags, *case.flags)
        code, output = await kube.run("bash", "-c", 'umask 027; exec "$@"', "bash", *words, env=submitters_shell)
        assert code == case.exit_code, output
        return files_in(folder)

    local, ours = await asyncio.gather(
        run(tmp_path / "local", "--cores", NODE_CORES), run(tmp_path / "ours", *on_pool(kube))
    )
    assert {path: local[path][1] for path in case.files} == case.files
    assert ours == local
    assert await kube.list(JOB)


@pytest.mark.parametrize("name", ["retries", "own_tmpdir"])
async def test_a_cloud_pool_leaves_the_same_files_too(name, kube, google, tmp_path):
    storage = storage_for("google", kube)
    await kube.pool("google", storage=storage.spec)
    on_cloud = [*on_pool(kube), "--poolkeeper-mount", storage.folder, "--poolkeeper-gather", "0"]
    on_cloud += ["--precommand", f"PATH={Path(sys.executable).parent}:$PATH"]

    async def run(folder, *flags):
        shutil.copytree(WORKFLOWS, folder)
        code, output = await kube.run(*snakemake(folder, "--snakefile", f"{name}.smk", *flags))
        assert code == 0, output
        return {path: content for path, (_, content) in files_in(folder).items()}

    local, ours = await asyncio.gather(
        run(tmp_path / "local", "--cores", NODE_CORES), run(storage.folder / "project", *on_cloud)
    )
    assert ours == local
