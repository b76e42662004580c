"""The variables that a real shell has after it has run what we send."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from snakemake_interface_common.exceptions import WorkflowError

from poolkeeper.jobs.log_tails import read_log_tail
from snakemake_executor_plugin_poolkeeper import internals
from snakemake_executor_plugin_poolkeeper.environment import Environment
from tests.snakemake.support import site

THIS_HOST = {"localStorage": {"host": os.uname().nodename}}
AWKWARD = 'it\'s "$(touch ran)" `touch ran` \\n é \n\nEND\n'


@pytest.fixture
def variables(monkeypatch):
    def make(where, initial, changed=None, snakefile="", declared=(), only_declared=False):
        settings = SimpleNamespace(only_declared_env=only_declared)
        workflow = SimpleNamespace(envvars=set(declared), executor_settings=settings)
        with monkeypatch.context() as patch:
            patch.setattr(internals, "source_texts", lambda _: [snakefile])
            patch.setattr(os, "environ", initial | (changed or {}))
            return Environment(workflow, where, initial).for_tasks()

    return make


def in_task(variables, shell="/bin/sh", **own):
    script = f"{variables.script}_pk_exec /usr/bin/env -0"
    printed = subprocess.check_output([shell, "-c", script], env=own | variables.secret_env, timeout=60)
    found = dict(os.fsdecode(entry).split("=", 1) for entry in printed.split(b"\0")[:-1])
    return {name: value for name, value in found.items() if name not in ("_", "PWD", "SHLVL")}


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_on_this_machine_a_task_has_every_variable_unchanged(variables, shell):
    initial = {f"MANY_{number}": f"value {number}" for number in range(200)}
    initial |= {
        "PATH": "/own:/usr/bin:/bin",
        "AWKWARD": AWKWARD,
        "EMPTY": "",
        "GLOB": "/*",
        "BLANK": " \t",
        "UID": "7",
        "odd.name": AWKWARD,
    }
    initial |= {"NOT_TEXT": os.fsdecode(b"\xff\\n%s"), "TASK_INDEX": "9", "CUDA_VISIBLE_DEVICES": "0,1"}
    sent = variables(site("local", status=THIS_HOST), initial, {"SET": AWKWARD})
    own = {"TASK_INDEX": "2", "CUDA_VISIBLE_DEVICES": "1"}
    assert in_task(sent, shell, TZ="the operator's", **own) == initial | {"SET": AWKWARD} | own
    assert "value 1" not in sent.script and "touch" not in sent.script
    assert (
        read_log_tail([b"failed with value 150"], tuple(sent.secret_env.values())).last_lines == "failed with [hidden]"
    )


def test_elsewhere_a_task_has_what_the_workflow_declares_sets_or_uses(variables, tmp_path):
    cloud = site("google", str(tmp_path), storage={"url": "gs://bucket"})
    initial = {name: name.lower() for name in ("DECLARED", "IN_SHELL", "IN_PYTHON", "IN_COMMENT", "UNUSED")}
    initial |= {"PATH": "/mine", "HOME": "/home/me", "JAVA_HOME": "/my/java"}
    changed = {"PATH": f"{tmp_path}/bin:/mine:/last", "REFERENCE": f"--in={tmp_path}/ref {tmp_path}2", "SET": "new"}
    snakefile = "# $IN_COMMENT\nos.environ.get('IN_PYTHON')\nshell: 'echo ${{IN_SHELL:-old}} $HOME $JAVA_HOME'"
    sent = variables(cloud, initial, changed, snakefile, declared=["DECLARED"])
    own = {"PATH": "/image", "JAVA_HOME": "/image/java", "TASK_STORAGE": "/storage"}
    assert in_task(sent, **own) == own | {
        "DECLARED": "declared",
        "IN_SHELL": "in_shell",
        "IN_PYTHON": "in_python",
        "SET": "new",
        "PATH": "/storage/bin:/image:/last",
        "REFERENCE": f"--in=/storage/ref {tmp_path}2",
    }


@pytest.mark.parametrize(
    "command", ["echo ${#WANTED}", "echo $((WANTED + 1))", "printenv WANTED", 'ENVIRON["WANTED"]', "bash step.sh"]
)
def test_a_variable_is_sent_however_a_command_reads_it(variables, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step.sh").write_text("echo ${WANTED:-none}")
    cloud = site("google", str(tmp_path), storage={"url": "gs://bucket"})
    assert variables(cloud, {"WANTED": "5", "WANT": "6"}, snakefile=command).secret_env == {"WANTED": "5"}


def test_only_the_variables_that_the_workflows_own_code_reads_are_noted(tmp_path):
    (tmp_path / "module.py").write_text("import os\nos.getenv('IN_MODULE')")
    (tmp_path / "workflow.py").write_text(
        "import os, tempfile\n"
        "from snakemake_executor_plugin_poolkeeper import ExecutorSettings, variable_reads\n"
        "ExecutorSettings()\n"
        "import module\n"
        "os.environ.get('computed'.upper()), os.path.expandvars('$EXPANDED/x'), 'TESTED' in os.environ\n"
        "dict(os.environ), {**os.environ}, os.environ.copy(), list(os.environ.items()), tempfile.gettempdir()\n"
        "print(*sorted(variable_reads.names()))"
    )
    read = ["COMPUTED", "EXPANDED", "IN_MODULE", "TESTED"]
    env = dict.fromkeys([*read, "TOKEN", "TMPDIR"], "x")
    printed = subprocess.check_output([sys.executable, tmp_path / "workflow.py"], env=env, text=True, timeout=120)
    assert printed.split() == read


@pytest.mark.parametrize(("host", "only_declared"), [({"localStorage": {"host": "another"}}, False), (THIS_HOST, True)])
def test_nothing_is_inherited_on_another_host_or_when_that_is_turned_off(variables, host, only_declared):
    sent = variables(site("local", status=host), {"TOKEN": "hidden", "PATH": "/mine"}, only_declared=only_declared)
    assert sent.secret_env == {}


def test_variables_that_are_too_large_are_named(variables):
    with pytest.raises(WorkflowError, match="The largest are HUGE, SMALL"):
        variables(site("local", status=THIS_HOST), {"HUGE": "x" * 70_000, "SMALL": "x"})
