"""Runs the commands of the README and the guides, and parses every `poolkeeper` command in the manual."""

import re
import shlex
import shutil
import textwrap
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

import click
import pytest
import yaml

from poolkeeper.cli.main import COMMANDS, main
from tests.support.cluster import JOB, POOL
from tests.support.storage import storage_for

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.M | re.S)

GUIDES = {
    "README",
    "concepts",
    "slurm",
    "commands",
    "jobs",
    "data",
    "failures",
    "pools",
    "deadlines",
    "formulas",
    "troubleshooting",
}
PAGES_NOT_RUN = {
    "tutorial": "test_tutorial.py runs it",
    "architecture": "its one command is like the tutorial's, and needs a kubelet",
    "azure": "it sets up an account; test_docs.py applies its manifests",
    "google": "it sets up a project; test_docs.py applies its manifests",
    "kubernetes": "its tasks need a kubelet",
    "install": "it needs Helm, a registry and the clouds' own commands",
    "nextflow": "it adopts a Batch pool that Nextflow made",
    "security": "it binds roles that the Helm chart installs",
    "sharing": "test_sharing_guide.py runs it",
    "standalone": "test_dist.py takes the same walk",
    "workflows": "its engines need containers; tests/cluster/test_workflow_engines.py runs its examples",
    "testing": "it starts a sandbox of its own",
}
COMMANDS_NOT_RUN = {
    r"^(make|pip) ": "it installs packages, or runs the tests",
    r"^poolkeeper up": "the tests have a cluster already",
    r"poolkeeper simulate .*--runs": "it takes minutes",
}


class Step(NamedTuple):
    command: str
    shown: list[str]


def blocks(page):
    return [(language, textwrap.dedent(text)) for language, text in FENCED.findall(PAGES[page].read_text())]


def steps(page):
    """Each command, with the lines that are shown after it."""
    found = []
    for language, text in blocks(page):
        joined = text.replace("\\\n", "").replace("|\n", "| ")
        if language == "console":
            parts = [part.splitlines() for part in re.split(r"^\$ ", joined, flags=re.M)[1:]]
            found += [Step(command, shown) for command, *shown in parts]
        elif language == "sh":
            found += [Step(line, []) for line in joined.splitlines() if line.strip() and not line.startswith("#")]
    return found


def steps_to_run(page):
    return [step for step in steps(page) if not any(re.search(rule, step.command) for rule in COMMANDS_NOT_RUN)]


def calls(command, programs=("poolkeeper",)):
    """The arguments of each call to one of these programs in a line of shell."""
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    for _, group in groupby(words, lambda word: word in ("|", "||", "&&", ";")):
        program, *arguments = group
        if "=" not in program and Path(program).name in programs:
            yield list(takewhile(lambda word: word not in ("<", ">", ">>"), arguments))


def parse(arguments):
    command, context = main, click.Context(main)
    while isinstance(command, click.Group):
        _, command, arguments = command.resolve_command(context, arguments)
    command.make_context(command.name, arguments, parent=context).close()


@pytest.fixture
def folder(tmp_path):
    """The files that the pages take for granted."""
    folder = shutil.copytree(ROOT / "examples/reads", tmp_path / "reader")
    shutil.copytree(ROOT / "examples", folder / "examples")
    # Fewer tasks, so that the simulations are short.
    for path in folder.glob("examples/deadline/*.yaml"):
        path.write_text(path.read_text().replace("count: 480", "count: 16"))
    shutil.copytree(ROOT / "examples/sbatch", folder, dirs_exist_ok=True)
    (folder / "storage.key").touch()
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / "sheet.csv").write_text((folder / "samples.csv").read_text().replace("lung.fastq", "lnug.fastq"))
    (folder / "ref.fa").write_text(">chr1\nACGT\n")
    (folder / "west.json").write_text(dict(blocks("deadlines"))["json"])
    (folder / "times.csv").touch()
    for script in ("align.sh", "blast.sh", ".venv/bin/poolkeeper"):
        (folder / script).write_text("#!/bin/sh\n" + ('exec poolkeeper "$@"\n' if "/" in script else "sleep 1\n"))
        (folder / script).chmod(0o755)
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_every_poolkeeper_command_parses(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    found = [arguments for step in steps(page) for arguments in calls(step.command)]
    for arguments in found:
        try:
            parse(arguments)
        except click.ClickException as error:
            pytest.fail(f"poolkeeper {shlex.join(arguments)}: {error.format_message()}")
    code = re.sub(r"(^|\s)#.*", "", "".join(text for _, text in blocks(page)))
    mentions = re.findall(rf"\bpoolkeeper +(?:{'|'.join(COMMANDS)})\b", code)
    assert len(mentions) == len(found), "a command stands where this test doesn't read it"


@pytest.mark.parametrize("line", ["stats qc", "status qc --wach", "formula evl -", "submit a --pool b --memory 4 -- c"])
def test_a_wrong_command_flag_or_value_does_not_parse(line):
    with pytest.raises(click.UsageError):
        parse(line.split())


def test_every_command_is_run_or_has_a_reason_not_to_be():
    with_commands = {
        page for page in PAGES for step in steps(page) if [*calls(step.command, ("poolkeeper", "kubectl"))]
    }
    assert with_commands == GUIDES | PAGES_NOT_RUN.keys()
    for rule in COMMANDS_NOT_RUN:
        assert any(re.search(rule, step.command) for page in GUIDES for step in steps(page)), rule
    for page in GUIDES:
        assert any(name.startswith(f"test_{page.lower()}_") for name in globals()), page


class Reader:
    """Follows one page from top to bottom."""

    def __init__(self, kube, folder, page):
        self.kube, self.folder, self.page = kube, folder, page
        self.left = steps_to_run(page)
        config = yaml.safe_load(Path(kube.env["KUBECONFIG"]).read_text())
        config["contexts"][0]["context"]["namespace"] = kube.name
        (folder.parent / "config").write_text(yaml.safe_dump(config))
        self.env = {"KUBECONFIG": str(folder.parent / "config"), "XDG_CACHE_HOME": str(folder.parent), "LC_ALL": "C"}

    @property
    def manifest(self):
        return next(text for language, text in blocks(self.page) if language == "yaml")

    async def shell(self, command, status=0):
        code, output = await self.kube.run("sh", "-c", f'cd "$0"\n{command}', self.folder, env=self.env)
        assert code == status and "Traceback" not in output and "Warning" not in output, f"{command}\n{output}"
        return output

    async def follow(self, until=None, failing=None, instead=None):
        """Runs the commands before the one that contains `until`, and returns their output.

        A command that contains `failing` must exit with 1. `instead` fills in the page's made-up names.
        """
        printed = ""
        while self.left and not (until and until in self.left[0].command):
            command, shown = self.left.pop(0)
            for made_up, real in (instead or {}).items():
                command = command.replace(made_up, real)
            output = await self.shell(command, 1 if failing and failing in command else 0)
            for line in shown:
                # The wording of errors is left to the tests of each command.
                pattern = re.escape(re.sub(r"^Error: .*", "Error: …", line)).replace("…", ".*")
                assert re.search(f"^{pattern}$", output, re.M), f"{command}\n{output}"
            if command.startswith("cd "):
                self.folder /= command.split()[1]
            printed += output
        assert bool(self.left) == bool(until)
        return printed

    async def local_lab(self):
        """The pool `lab`, with the reads on its storage."""
        storage = storage_for("local", self.kube)
        shutil.copytree(self.folder / "data", storage.folder / "reads")
        await self.kube.pool(name="lab", storage=storage.spec)
        await self.kube.ready("lab")

    def files(self, under):
        return {path.name: path.read_text() for path in (self.folder / under).iterdir()}


@pytest.fixture
def read(kube, folder):
    readers = []
    yield lambda page: readers.append(Reader(kube, folder, page)) or readers[-1]
    assert not [step.command for reader in readers for step in reader.left]


@pytest.mark.long
async def test_readme_runs_a_first_job_mends_a_sheet_and_takes_a_script_to_a_cloud(kube, read, tmp_path):
    reader = read("README")
    await kube.pool(name="local")
    await reader.follow(until="submit trim")
    assert reader.files("results") == {f"{index}.txt": "hello\n" for index in range(4)}
    await reader.local_lab()
    await reader.follow(until="cd examples/sbatch", failing="status trim --watch")
    await kube.succeeded("trim")
    await kube.delete(POOL, "lab")
    (tmp_path / "key.json").write_text(kube.sandbox.google.key_json)
    await reader.follow(instead={"gs://my-bucket/work": f"gs://my-bucket/{kube.name} --key-file {tmp_path}/key.json"})
    assert (reader.folder / "results/liver.count").read_text() == "5\n"


@pytest.mark.long
async def test_slurm_runs_its_script(kube, read):
    await kube.pool()
    await kube.ready()
    await read("slurm").follow()


@pytest.mark.long
async def test_concepts_runs_ten_tasks(kube, read):
    reader = read("concepts")
    (reader.folder / "hello.yaml").write_text(reader.manifest)
    await reader.follow()
    assert (await kube.status(JOB, "hello"))["succeeded"] == 10


@pytest.mark.long
async def test_commands_prints_a_log_and_selects_the_failed_job(kube, read):
    reader = read("commands")
    await reader.local_lab()
    await kube.job("broken", "false", pool="lab")
    assert "hello from task 3" in await reader.follow(until="--field-selector")
    await kube.ended("broken")
    selected = await reader.follow()
    assert "broken" in selected and "hello" not in selected


@pytest.mark.long
async def test_jobs_edits_its_first_job(kube, read):
    reader = read("jobs")
    await kube.pool(name="genomics", local={"containers": False})
    await kube.kubectl("apply", "-f-", stdin=reader.manifest)
    await reader.follow()
    assert (await kube.get(JOB, "call-variants"))["spec"]["parallelism"] == 50
    await kube.succeeded("call-variants")


@pytest.mark.long
async def test_data_uploads_inputs_and_downloads_results_and_a_failed_try(kube, read):
    reader = read("data")
    pool, job = reader.manifest.split("---\n")
    await kube.config_map("qc-scripts", {"qc.sh": '#!/bin/sh\nwc -l <"$1"\n'})
    await kube.kubectl("apply", "-f-", stdin=pool)
    await kube.ready("lab")
    await reader.follow(until="lab:results/qc")
    await kube.kubectl("apply", "-f-", stdin=job)
    await kube.job(
        "six", 'echo half >"$TASK_OUTPUT/$TASK_INDEX"; [ $TASK_INDEX != 6 ]', pool="lab", count=7, outputs="six"
    )
    await kube.succeeded("qc")
    kept = (await kube.ended("six"))["failedOutputs"]
    line = reader.left[-1].command.partition("#")[0].strip()
    made_up = ".poolkeeper/failed/qc-1a2b3c4d"
    assert line.replace(made_up, kept) in await reader.shell("poolkeeper status six")
    await reader.follow(instead={made_up: kept})
    assert reader.files("qc").keys() == {"liver.tsv", "lung.tsv"}
    assert reader.files("failed-6") == {"6": "half\n"}


@pytest.mark.long
async def test_failures_finds_the_bad_row_and_reruns_it(kube, read):
    reader = read("failures")
    await reader.local_lab()
    await reader.shell("poolkeeper submit qc --pool lab --sheet sheet.csv --files scripts --outputs qc -- ./qc.sh")
    await kube.ended("qc")
    await reader.follow(until="logs qc lung")
    assert "lnug.fastq" in await reader.follow(until="logs qc --failed")
    assert "lnug.fastq" in await reader.follow(until="rerun qc")
    shutil.copy(reader.folder / "samples.csv", reader.folder / "sheet.csv")
    await reader.follow(until="kubectl patch")
    await kube.succeeded("qc")
    await reader.follow()
    assert (await kube.succeeded("qc"))["rerun"] == 2


async def first_task_succeeds(kube, job):
    status = await kube.until(JOB, job, lambda status: status["succeeded"] or status["failed"])
    assert not status["failed"], status


@pytest.mark.long
async def test_pools_starts_a_job_in_three_pools(kube, read):
    for name in ("own-cluster", "west", "north"):
        await kube.pool(name=name, node={"cpu": 1}, maxNodes=1)
    await read("pools").follow()
    await first_task_succeeds(kube, "align")


@pytest.mark.long
async def test_deadlines_starts_a_job_and_simulates_with_earlier_times(kube, read):
    reader = read("deadlines")
    await kube.kubectl("apply", "-f-", stdin=reader.manifest)
    await kube.pool()
    await kube.job("last-week", "sleep 1", count=3)
    await reader.follow(until="tasks last-week")
    await first_task_succeeds(kube, "blast")
    await kube.delete(JOB, "blast", wait=False)
    await kube.succeeded("last-week")
    await reader.follow()
    assert (reader.folder / "runs.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
async def test_formulas_checks_and_evaluates(read):
    await read("formulas").follow(failing="formula check")


@pytest.mark.long
async def test_troubleshooting_asks_why_and_looks_for_orphans(kube, read):
    await kube.pool("google", name="genomics")
    await kube.pool()
    await kube.job("align")
    await kube.ready("genomics")
    printed = await read("troubleshooting").follow(instead={"-n genomics": f"-n {kube.name}"})
    assert re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", printed)
