"""The real Snakemake, against the sandbox."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from snakemake.common import tests as snakemake_tests

from poolkeeper.client import Problem
from snakemake_executor_plugin_poolkeeper import ExecutorSettings
from tests.snakemake.support import arrays, command
from tests.support.cluster import JOB, POOL, condition, eventually
from tests.support.storage import storage_for

pytestmark = pytest.mark.long

AWKWARD = "it's $(touch ran) `touch ran` \\n é"


class TestSnakemakesOwnWorkflows(snakemake_tests.TestWorkflowsLocalStorageBase):
    """Two workflows of `touch`, `cp` and `cat`, which name no host."""

    __test__ = True

    @pytest.fixture(autouse=True)
    async def pool(self, kube):
        await kube.pool()
        self.settings = ExecutorSettings(pool="pool", namespace=kube.name, kubeconfig=kube.sandbox.env["KUBECONFIG"])
        yield
        assert await kube.list(JOB)

    def get_executor(self):
        return "poolkeeper"

    def get_executor_settings(self):
        return self.settings


async def test_a_fan_out_is_one_array_whose_jobs_are_reported_as_they_end(kube, tmp_path):
    snakefile = """
        rule all:
            input: "after/1", expand("out/{n}", n=range(120))
        rule fan:
            output: "out/{n}"
            resources: mem_mb=100, runtime=2
            shell: "[ {wildcards.n} != 0 ] || until [ -e after/1 ]; do sleep 0.1; done; echo {wildcards.n} >{output}"
        rule after:
            input: "out/{n}"
            output: "after/{n}"
            shell: "cp {input} {output}"
    """
    await kube.pool()
    # No Python can start in these tasks, and so no Snakemake.
    flags = ["--max-jobs-per-timespan", "100/1s", "--precommand", "export PYTHONHOME=/nowhere"]
    code, output = await kube.run(*command(kube, tmp_path, snakefile, *flags))
    assert code == 0, output
    assert all((tmp_path / f"out/{n}").read_text() == f"{n}\n" for n in range(120))
    (fan,) = (await arrays(kube))["fan"]
    assert sorted(fan["spec"]["items"]) == sorted(f"n={n}" for n in range(120))
    assert fan["spec"]["resources"] == {"cpu": 1, "gpu": 0, "memory": "100M"}
    assert [fan["spec"][name] for name in ("taskTimeout", "retries", "ttlSecondsAfterFinished")] == ["2m", 0, 3600]
    assert "cancel" not in fan["spec"]
    async with kube.client() as client:
        assert fan["metadata"]["annotations"]["poolkeeper.dev/owner"] == await client.user_name()
    assert not list(tmp_path.glob(".snakemake/poolkeeper/*"))


async def test_results_equal_the_local_executors_and_text_stays_text(kube, tmp_path):
    snakefile = f"""
        import os
        envvars: "TOKEN"
        shell.prefix("set -eu; export PREFIXED=yes; ")
        module other:
            snakefile: "other.smk"
            config: {{"word": "the module's"}}
        rule all:
            input:
                expand("out/{{kind}}/{{name}}", kind=["plain", "spawned"], name=[{AWKWARD!r}]), "out/long", "out/module"
        use rule * from other
        rule plain:
            output: "out/plain/{{name}}", directory("out/folder/{{name}}"), touch("out/flag/{{name}}")
            log: "out/log/{{name}}"
            params: token=os.environ["TOKEN"]
            threads: 2
            shell:
                "mkdir {{output[1]:q}}; echo logged >>{{log:q}}; "
                "echo {{wildcards.name:q}} {{params.token}} $TOKEN $PREFIXED $OMP_NUM_THREADS $TMP >>{{output[0]:q}}"
        rule spawned:
            output: "out/spawned/{{name}}"
            run: open(output[0], "w").write(wildcards.name + config["word"] + os.environ["TOKEN"])
        rule long:
            output: "out/long"
            params: text="x" * 600_000
            shell: "echo {{params.text}} >{{output}}"
    """
    await kube.pool()
    results = {}

    async def run(executor):
        folder = tmp_path / executor / "it's here"
        flags = ["--executor", executor, "--cores", "2", "--jobs", "9", "--config", f"word={AWKWARD}"]
        words = command(kube, folder, snakefile, *flags, *(["--force-use-threads"] * (executor == "local")))
        (folder / "other.smk").write_text('rule m:\n  output: "out/module"\n  shell: "echo {config[word]:q} >{output}"')
        for stale in ("plain/{}", "log/{}", "folder/{}/file"):
            (path := folder / "out" / stale.format(AWKWARD)).parent.mkdir(parents=True)
            path.write_text("from a try that was preempted")
        code, output = await kube.run(*words, "--forceall", env={"TOKEN": "hidden-token"})
        assert code == 0, output[-3000:]
        assert not (folder / "ran").exists()
        results[executor] = {
            str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.glob("out/**/*")
        }

    await asyncio.gather(run("local"), run("poolkeeper"))
    assert results["poolkeeper"] == results["local"]
    assert results["local"][f"out/plain/{AWKWARD}"].startswith(f"{AWKWARD} hidden-token hidden-token yes 2 /")
    jobs = await kube.list(JOB)
    assert "hidden" not in json.dumps(jobs)
    owners = [owner for secret in await kube.list("secrets") for owner in secret["metadata"].get("ownerReferences", [])]
    assert sorted(owner["uid"] for owner in owners) == sorted(job["metadata"]["uid"] for job in jobs)


async def test_failures_are_explained_and_spend_snakemakes_retries(kube, tmp_path):
    snakefile = """
        rule all:
            input: "broken", "huge", "second"
        rule broken:
            output: "broken"
            shell: "touch {output}; echo no such $((6 * 7)) >&2; false | true"
        rule huge:
            output: "huge"
            resources: mem="1TB"
            shell: "touch {output}"
        rule second:
            output: "second"
            retries: 1
            resources: mem_mb=lambda wildcards, attempt: 100 * attempt
            shell: "[ {resources.mem_mb} = 200 ]; echo $TASK_MEMORY >{output}"
    """
    await kube.pool()
    code, output = await kube.run(*command(kube, tmp_path, snakefile, "--keep-going"))
    assert code == 1
    assert "no such 42" in output and "ExceedsNodeSize" in output, output
    assert not (tmp_path / "broken").exists()
    assert (tmp_path / "second").read_text() == "200000000\n"


async def test_a_job_that_is_refused_leaves_no_secret(kube):
    await kube.job("taken")
    before = await kube.list("secrets")
    async with kube.client() as client:
        with pytest.raises(Problem, match="exists already"):
            await client.submit("taken", {"pool": "pool", "count": 1, "command": ["true"]}, secret_env={"A": "b"})
    assert await kube.list("secrets") == before


async def test_a_missing_pool_is_named(kube, tmp_path):
    await kube.pool(name="other")
    code, output = await kube.run(*command(kube, tmp_path, "rule a:\n  output: 'a'\n  shell: 'touch a'"))
    assert code == 1
    assert f"there is no pool pool in namespace {kube.name}; it has other" in output


async def test_a_wait_is_explained_and_ctrl_c_cancels(kube, tmp_path):
    snakefile = """
        rule all:
            input: "a", "b"
        rule a:
            output: "a"
            shell: "echo $$ >pid.new; mv pid.new pid; exec sleep 600"
        rule b:
            output: "b"
            shell: "echo $$ >pid.newer; mv pid.newer pid; exec sleep 600"
    """
    await kube.pool(node={"cpu": 1, "memory": "8Gi"}, maxNodes=1)
    with (log := tmp_path / "log").open("w") as file:
        words = command(kube, tmp_path, snakefile)
        # A test run in the background inherits an ignored SIGINT.
        words.insert(1, "--default-signal=INT")
        process = await asyncio.create_subprocess_exec(*words, env=kube.env, stdout=file, stderr=file)
    await eventually(lambda: (tmp_path / "pid").exists() and "PoolFull" in log.read_text(), log.read_text)
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 1
    assert [condition(job["status"], "Failed")["reason"] for job in await kube.list(JOB)] == ["Cancelled"] * 2
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


async def test_a_storage_plugin_needs_no_shared_folder_and_its_credentials_stay_secret(kube, tmp_path):
    snakefile = """
        rule copy:
            input: "in"
            output: "out"
            shell: "(cat {input}; pwd; echo {config[password]}) >{output}"
    """
    await kube.pool()
    (store := tmp_path / "store").mkdir()
    (store / "in").write_text("stored\n")
    flags = ["--shared-fs-usage", "none", "--default-storage-provider", "locked", "--default-storage-prefix", store]
    flags += ["--storage-locked-key", "hidden-key", "--storage-locked-password", "hidden-it's-$HOME"]
    flags += ["--config", "password=hidden-word"]
    env = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent / "plugins")])}
    words = command(kube, tmp_path / "work", snakefile, *flags, "--envvars", "PYTHONPATH", "XDG_CACHE_HOME")
    code, output = await kube.run(*words, env=env)
    assert code == 0, output
    content, folder, password = (store / "out").read_text().splitlines()
    assert (content, password) == ("stored", "hidden-word") and not folder.startswith(str(tmp_path))
    assert "hidden" not in json.dumps([await kube.list(JOB), await kube.list("configmaps")])


async def test_on_a_cloud_the_storage_is_shared_and_a_preemption_spends_no_retry(kube, google, tmp_path):
    snakefile = """
        rule spawned:
            input: "plain"
            output: "spawned"
            run: shell("cp {input} {output}")
        rule plain:
            output: "plain"
            container: "docker://ubuntu:24.04"
            threads: 2
            resources: disk_mb=2000
            shell: "echo try >>{output}; [ -e began ] || {{ touch began; sleep 600; }}"
    """
    storage = storage_for("google", kube)
    await kube.pool("google", storage=storage.spec)
    folder = storage.folder / "project"
    flags = ["--poolkeeper-mount", storage.folder, "--poolkeeper-gather", "0", "--container-image", "mine:1"]
    flags += ["--precommand", f"PATH={Path(sys.executable).parent}:$PATH"]
    run = asyncio.create_task(kube.run(*command(kube, folder, snakefile, *flags)))
    await eventually(lambda: run.done() or (folder / "began").exists())
    google.preempt(1)
    code, output = await run
    assert code == 0, output
    assert (folder / "spawned").read_text() == "try\n"
    found = await arrays(kube)
    (plain,), (spawned,) = found["plain"], found["spawned"]
    assert plain["status"]["preemptions"] == 1
    assert plain["spec"]["resources"] == {"cpu": 2, "gpu": 0, "disk": "2000M"}
    assert (plain["spec"]["image"], spawned["spec"]["image"]) == ("ubuntu:24.04", "mine:1")
    assert str(storage.folder) not in json.dumps([plain["spec"], spawned["spec"]])


async def test_on_a_cloud_variables_and_tmpdir_are_the_tasks(kube, google, tmp_path):
    snakefile = """
        os.environ["REFERENCE"] = os.path.abspath("Snakefile")
        os.environ["BUILD"] = "hidden-build"
        genome = os.environ.get("computed".upper(), "default")
        rule all:
            input: "plain", "where"
        rule plain:
            output: "plain"
            threads: 64
            resources: mem_mb=100
            params: memory=lambda wildcards, resources: resources.mem_mb
            shell: "[ -f $REFERENCE ]; echo $BUILD $EXPORTED {threads} {params.memory} $(env | grep n-unused) >{output}"
        rule where:
            output: "where"
            params: exists=lambda wildcards, resources: os.path.isdir(resources.tmpdir)
            shell: "echo {params.exists} {genome} >{output}"
    """
    storage = storage_for("google", kube)
    await kube.pool("google", storage=storage.spec)
    folder = storage.folder / "project"
    flags = ["--poolkeeper-mount", storage.folder, "--poolkeeper-gather", "0"]
    flags += ["--precommand", f"PATH={Path(sys.executable).parent}:$PATH"]
    env = {"EXPORTED": "hidden-export", "UNUSED": "hidden-unused", "COMPUTED": "hidden-genome"}
    code, output = await kube.run(*command(kube, folder, snakefile, *flags), env=env)
    assert code == 0, output
    assert (folder / "plain").read_text() == "hidden-build hidden-export 4 100\n"
    assert (folder / "where").read_text() == "True hidden-genome\n"
    assert "hidden" not in json.dumps(await kube.list(JOB))


async def test_no_value_of_a_variable_shows_even_if_a_task_prints_it(kube, operator, tmp_path):
    snakefile = """
        os.environ["SET"] = "hidden-by-" + "snakefile"
        rule leak:
            output: "leak"
            shell: "echo seen $SET $INHERITED; false"
    """
    await kube.pool()
    code, output = await kube.run(*command(kube, tmp_path, snakefile), env={"INHERITED": "hidden-in-shell"})
    assert code == 1
    (job,) = await kube.list(JOB)
    assert job["status"]["recentFailures"][0]["output"] == "seen [hidden] [hidden]"
    assert "seen [hidden] [hidden]" in output
    shown = [job, await kube.list("events"), await kube.list("configmaps"), operator.log.read_text(), output]
    assert "hidden-" not in json.dumps(shown)


async def test_a_slurm_profile_is_mapped_and_a_second_run_has_nothing_to_do(kube, tmp_path):
    snakefile = """
        rule align:
            output: "aligned"
            threads: 64
            params: flag=lambda wildcards, threads: f"-t {threads}"
            shell: "echo $TASK_CPU $TASK_MEMORY $CUDA_VISIBLE_DEVICES >{output}"
    """
    profile = {
        "default-resources": {"slurm_partition": "short", "slurm_account": "lab", "mem_mb_per_cpu": 150},
        "set-resources": {"align": {"cpus_per_task": 2, "gres": "'gpu:1'"}},
    }
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/config.yaml").write_text(json.dumps(profile))
    await kube.pool(node={"cpu": 4, "memory": "8Gi", "gpu": 1})
    words = command(kube, tmp_path, snakefile, "--profile", "slurm")
    code, output = await kube.run(*words)
    assert code == 0, output
    assert (tmp_path / "aligned").read_text() == "2 300000000 0\n"
    assert output.count("no effect in pool pool: slurm_account, slurm_partition (first in align)") == 1
    code, output = await kube.run(*words)
    assert code == 0 and "Nothing to be done" in output, output


async def test_a_later_job_that_fits_no_node_is_refused_before_any_runs(kube, tmp_path):
    snakefile = """
        rule train:
            input: "data"
            output: "model"
            resources: gres="gpu:2", mem_mb=lambda wildcards, input: len(open(input[0]).read())
            shell: "touch {output}"
        rule fetch:
            output: "data"
            localrule: True
            shell: "touch {output}"
    """
    await kube.pool()
    code, output = await kube.run(*command(kube, tmp_path, snakefile))
    assert code == 1
    assert "train needs 2 GPUs, and a node of pool pool has 0. Choose a pool with larger nodes" in output
    assert not (tmp_path / "data").exists()


async def test_a_user_who_may_not_create_secrets_is_told_the_way_out(kube, tmp_path):
    await kube.pool()
    await kube.kubectl("create", "serviceaccount", "user")
    for role, resource, verbs in (("jobs", JOB, "create,get,patch"), ("pools", POOL, "list")):
        await kube.kubectl("create", "role", role, f"--resource={resource}", f"--verb={verbs}")
        await kube.kubectl("create", "rolebinding", role, f"--role={role}", f"--serviceaccount={kube.name}:user")
    token = await kube.kubectl("create", "token", "user")
    kube.sandbox.control_plane.write_kubeconfig(tmp_path / "kubeconfig", token.strip())
    words = command(kube, tmp_path, "rule a:\n  output: 'a'\n  shell: 'touch a'", "--poolkeeper-kubeconfig=kubeconfig")
    code, output = await kube.run(*words)
    assert code == 1 and "pass --poolkeeper-only-declared-env" in output, output
    code, output = await kube.run(*words, "--poolkeeper-only-declared-env")
    assert code == 0, output
