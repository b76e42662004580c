"""`submit --script`, on a real API server."""

import asyncio
import contextlib
import json
import os
import shutil

import click
import pytest

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from tests.integration.guide_scripts import EXAMPLES
from tests.support.cluster import JOB, eventually
from tests.support.commands import submit_here
from tests.support.shared_data import shared_data
from tests.support.storage import storage_for

pytestmark = pytest.mark.long
SAMPLES = "liver\nlung\nskin\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("SAMPLE", "it's $(lung)")
    (tmp_path / "samples.txt").write_text(SAMPLES)
    return tmp_path


@pytest.fixture
async def local(kube):
    await kube.pool(node={"cpu": 4, "memory": "8Gi", "gpu": 1}, maxNodes=1)
    await kube.ready()


async def submit(kube, project, text, flags="", name=""):
    (project / "job.sh").write_text(f"#!/bin/bash\n{text}\n")
    await submit_here(kube, f"{name} --script job.sh {flags}")


async def test_scripts_in_the_shapes_of_guides_leave_the_files_that_they_would_under_slurm(kube, local, project):
    for number, (title, example) in enumerate(EXAMPLES.items()):
        (project / title / "sub").mkdir(parents=True)
        (project / title / "samples.txt").write_text(SAMPLES)
        (project / title / "job.sh").write_bytes(example.text.encode())
        with contextlib.chdir(project / title):
            await submit_here(kube, f"job-{number} --script job.sh {example.flags}")
    for number, (title, example) in enumerate(EXAMPLES.items()):
        await kube.succeeded(f"job-{number}")
        for pattern, text in example.files.items():
            assert [file.read_text() for file in (project / title).glob(pattern)] == [text], f"{title}: {pattern}"
        assert not (project / title / "x").exists()


async def test_the_shared_script_runs_unchanged_and_again(kube, local, project, capsys):
    shutil.copy(shared_data("run.sbatch"), project)
    (project / "samples.txt").write_text("".join(f"s{number}\n" for number in range(1, 101)))
    await submit_here(kube, "--script run.sbatch")
    assert capsys.readouterr().err.count("--mail-type") == 1
    await kube.succeeded("count")
    job = await kube.get(JOB, "count")
    job_id = job["metadata"]["labels"][names.SLURM_JOB_ID_LABEL]
    assert (job["spec"]["parallelism"], job["spec"]["taskTimeout"]) == (10, "1m")
    results = {file.name: file.read_text() for file in project.glob("result_*")}
    assert results == {f"result_{number}.txt": f"s{number}\n" for number in range(1, 100, 2)}
    assert (project / f"logs/{job_id}_99.out").read_text() == "task [99] cpus [2] sample [s99]\n"

    await submit_here(kube, f"--script run.sbatch --sbatch=--dependency=aftercorr:{job_id}")
    assert (await kube.get(JOB, "count-2"))["spec"]["after"] == [{"job": "count", "when": "EachTask"}]
    with pytest.raises(Problem, match="give the same --array"):
        await submit_here(kube, "--script run.sbatch --array 0-49 --after-each count")


async def test_a_failure_shows_its_output_but_no_secret_and_a_reload_takes_the_edit(kube, local, project, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter22")
    flags = "--sbatch=--export=ALL,KEY=/hunter22"
    await submit(kube, project, '#SBATCH -e err\necho "no $API_TOKEN $KEY in $PWD" >&2; exit 3', flags)
    (failure,) = (await kube.ended())["recentFailures"]
    assert (failure["exitCode"], failure["output"].splitlines()[-1]) == (3, f"no [hidden] [hidden] in {project}")
    assert "hunter22" not in json.dumps([await kube.list(kind) for kind in (JOB, "configmaps", "events")])

    (project / "job.sh").write_text("#!/bin/bash\n#SBATCH -e other\n")
    code, output = await kube.poolkeeper("rerun", "job", "--reload")
    assert code == 1 and "#SBATCH lines" in output
    (project / "job.sh").write_text('#!/bin/bash\n#SBATCH -e err\nsrun echo "$1 $SLURM_CPUS_PER_TASK" > seen\n')
    code, output = await kube.poolkeeper("rerun", "job", "--reload", "--cpus", "3", "--wait", "--", "mended")
    assert code == 0, output
    assert (project / "seen").read_text() == "mended 3\n"


async def test_a_step_that_never_ran_or_a_stopped_script_is_no_success(kube, local, project):
    await submit(kube, project, "srun --multi-prog tasks.conf\necho done", name="refused")
    await submit(
        kube, project, "#SBATCH -o out\ntrap 'echo saved; exit 0' TERM\nsleep 60 & wait", "--time 1s", name="late"
    )
    assert "--multi-prog is not supported" in (await kube.ended("refused"))["recentFailures"][0]["output"]
    assert (await kube.ended("late"))["phase"] == "Failed"
    assert (project / "out").read_text() == "saved\n"


async def test_a_script_s_name_stands_for_its_newest_job_and_replace_spares_a_namesake(kube, local, project, capsys):
    await asyncio.gather(*(submit(kube, project, "#SBATCH -J Prep_Data", "--parsable") for _ in range(2)))
    assert capsys.readouterr().out == "prep-data\nprep-data-2\n"
    await submit(kube, project, "#SBATCH -d afterok:Prep_Data")
    assert (await kube.get(JOB, "job"))["spec"]["after"] == [{"job": "prep-data-2", "when": "Succeeded"}]

    first = (await kube.get(JOB, "job"))["metadata"]["uid"]
    (project / "other").mkdir()
    with contextlib.chdir(project / "other"):
        for _ in range(2):
            await submit(kube, project / "other", "true", "--replace")
    uids = {job["metadata"]["name"]: job["metadata"]["uid"] for job in await kube.list(JOB)}
    assert uids.keys() == {"prep-data", "prep-data-2", "job", "job-2"} and uids["job"] == first


async def test_files_get_the_submitter_s_umask(kube, local, project):
    usual = os.umask(0o077)
    try:
        await submit(kube, project, "#SBATCH -o log\ntouch private")
    finally:
        os.umask(usual)
    await kube.succeeded()
    assert {(project / name).stat().st_mode & 0o777 for name in ("log", "private")} == {0o600}


async def test_the_submitter_s_own_module_function_is_used(kube, local, project, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", '() { export LOADED="$2"\n}')
    await submit(kube, project, "module load bwa\necho $LOADED > seen")
    await kube.succeeded()
    assert (project / "seen").read_text() == "bwa\n"


async def test_what_would_give_other_results_or_lose_them_is_refused(kube, local, project):
    await kube.pool("google", name="cloud", storage=storage_for("google", kube).spec)
    await kube.ready("cloud")
    for text, flags, cause in (
        ("true", "--pool cloud", "would vanish"),
        ("#SBATCH -D /scratch/me", "--pool cloud --outputs out", "/scratch/me isn't there"),
        ("true", "--pool pool --chdir cloud:work", "in which the job doesn't run"),
        ("true", "--chdir pool:typo", "pool:typo is not a folder"),
        ("true", "--chdir cloud:../other", "may not hold .."),
        ("true", "--chdir cloud: --files samples.txt", "won't see --files"),
        ("#SBATCH -a 1-2", "--pool pool --count 3", "leave out --count"),
        ("module load bwa", "--pool pool", "line 2: the tasks will have no `module`"),
        ("#SBATCH -n 4\ntime srun ./solver", "--pool pool", "line 3: srun would start 4 copies"),
        ("true", "--pool pool --outputs out", "leave out --outputs"),
        ("true", "sample1 --pool pool", "arguments after --"),
        ("sbatch next.sh", "--pool pool", "can't submit jobs"),
        ("#SBATCH -d afterok:123", "--pool pool", "no job has the id 123"),
    ):
        with pytest.raises((Problem, click.UsageError)) as refusal:
            await submit(kube, project, text, flags)
        assert cause in str(refusal.value)
    assert not await kube.list(JOB)


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_on_a_cloud_what_the_script_writes_is_published_but_not_its_inputs(kube, project, backend, capsys):
    storage = storage_for(backend, kube)
    await kube.pool(backend, storage=storage.spec)
    script = "#SBATCH -a 1,3 -o log -p pool\nmkdir deep\n"
    script += 'sed -n ${SLURM_ARRAY_TASK_ID}p samples.txt > deep/$SLURM_ARRAY_TASK_ID\necho "$SAMPLE"'
    await submit(kube, project, script, "--files samples.txt --outputs out")
    assert "tasks get these of your variables: SAMPLE" in capsys.readouterr().err
    await kube.succeeded()
    logs = dict.fromkeys(("log.1", "log.3"), "it's $(lung)\n")
    assert storage.read("out") == {"deep/1": "liver\n", "deep/3": "skin\n"} | logs


async def test_a_command_gets_slurm_s_numbers_from_array(kube, local, project, tasks):
    await submit_here(kube, f"""ids --array 5-9:2 --time 0 -- sh -c '{tasks.note("$SLURM_ARRAY_TASK_ID")}'""")
    await eventually(lambda: tasks.indexes == [5, 7, 9])
    assert "taskTimeout" not in (await kube.get(JOB, "ids"))["spec"]
