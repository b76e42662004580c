"""A task's script, run by real shells on folders that stand for the container and the storage."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from poolkeeper.tes.locations import StorageNames
from poolkeeper.tes.request import TaskRefused, TesTask
from poolkeeper.tes.results import read_result
from poolkeeper.tes.script import scratch_folders, task_script
from tests.support.storage import SandboxStorage

URL = "gs://bucket/lab"
NAMES = StorageNames.of(URL, None, ["/mnt/bucket"])
AWKWARD = ["two words", "it's", '"$(touch pwned)" `touch pwned` $PATH', "a\\b", ";|&)", "é✓", "-x", " edge "]


class Container:
    def __init__(self, folder, shell):
        self.storage = SandboxStorage({}, folder / "storage")
        self.root = folder / "container"
        self.root.mkdir()
        self.job = self.storage.folder / ".poolkeeper/tes/job"
        self.job.mkdir(parents=True)
        self._shell = shell

    def start(self, script="true", executors=None, **fields):
        executors = executors or [{"command": ["sh", "-c", script]}]
        common = {"image": "any", "workdir": str(self.root)}
        task = TesTask.model_validate({"executors": [common | executor for executor in executors]} | fields)
        (self.job / "0.sh").write_text(task_script(task, NAMES))
        env = os.environ | {"TASK_STORAGE": str(self.storage.folder), "TMPDIR": str(self.root.parent)}
        return subprocess.Popen([self._shell, self.job / "0.sh"], env=env, cwd=self.root, start_new_session=True)

    def run(self, *arguments, **fields):
        self.exit_code = self.start(*arguments, **fields).wait()
        assert not list(self.root.parent.rglob("pwned"))
        return read_result((self.job / "0.result").read_bytes())

    def output(self, name, url=None, **fields):
        return {"path": f"{self.root}/{name}", "url": f"{URL}/{url or f'out/{name}'}"} | fields

    def pattern(self, text):
        return self.output(text, "out", path_prefix=str(self.root))


@pytest.fixture(params=list(filter(shutil.which, ["dash", "bash"])) or ["sh"])
def container(request, tmp_path):
    return Container(tmp_path, request.param)


def test_names_arguments_variables_and_contents_stay_text(container):
    for name in AWKWARD:
        container.storage.write(f"in/{name}", name)
    inputs = [{"path": f"{container.root}/a/{name}", "url": f"{URL}/in/{name}"} for name in AWKWARD]
    inputs += [{"path": f"{container.root}/b/{name}", "content": f"{name}\n%s\n\n"} for name in AWKWARD]
    command = ["sh", "-c", 'printf "%s|" "$V" "$@"', "sh", *AWKWARD]
    executor = {"command": command, "env": {"V": AWKWARD[2]}, "stdout": f"{container.root}/it's $x"}
    outputs = [container.output("a"), container.output("it's $x"), *(container.output(f"b/{name}") for name in AWKWARD)]
    result = container.run(executors=[executor], inputs=inputs, outputs=outputs, name=AWKWARD[2])
    assert (result.state, container.exit_code) == ("COMPLETE", 0)
    expected = {f"a/{name}": name for name in AWKWARD} | {f"b/{name}": f"{name}\n%s\n\n" for name in AWKWARD}
    expected["it's $x"] = "".join(f"{word}|" for word in [AWKWARD[2], *AWKWARD])
    assert container.storage.read("out") == expected
    sizes = {file["url"]: int(file["size_bytes"]) for file in result.outputs}
    assert sizes == {f"{URL}/out/{name}": len(text.encode()) for name, text in expected.items()}


def test_an_input_may_be_large_or_empty(container):
    inputs = [
        {"path": f"{container.root}/big", "content": "x" * 300_000},
        {"path": f"{container.root}/no", "content": ""},
    ]
    assert container.run("cat big no | wc -c", inputs=inputs).executor_logs[0]["stdout"] == "300000"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", "a.txt b.txt"),
        ("?.{txt,bam}", "a.txt b.txt a.bam"),
        ("[!a].t[w-y]t", "b.txt"),
        ("*/*.txt", "d/c.txt link/c.txt"),
        ("d/**/*.txt", "d/c.txt d/e/f.txt"),
        ("d*", "d/c.txt d/e/f.txt d/e/.g"),
        (".h*", ".h.txt"),
        ("**/d/**/*.txt", "d/c.txt d/e/f.txt"),
        ("**/e*.txt", ""),
        ("d**f.txt", "d/e/f.txt"),
        ("d/**", "d/c.txt d/e/f.txt d/e/.g"),
        ("[[:lower:]].bam", "a.bam"),
        ("*/.rc", ""),
        (".i*/*", ".i/j"),
        ("nothing*", ""),
        ("[$(touch pwned)]*.zip", ""),
        ("`touch pwned`*", ""),
    ],
)
def test_a_pattern_publishes_just_its_matches(container, pattern, expected):
    script = "mkdir -p d/e .i; touch a.txt b.txt a.bam .h.txt d/c.txt d/e/f.txt d/e/.g .i/j .i/.rc"
    script += "; ln -s d link; ln -s .. d/e/up"
    assert container.run(script, outputs=[container.pattern(pattern)]).state == "COMPLETE"
    assert sorted(container.storage.read("out")) == sorted(expected.split())


@pytest.mark.parametrize("folder", ["s[1]", "s{a,b}", "s\\x", "s*"])
@pytest.mark.parametrize("slash", ["", "/"])
def test_the_folder_of_a_prefix_is_no_pattern(container, folder, slash):
    output = container.output(f"{folder}/*.txt", "out", path_prefix=f"{container.root}/{folder}{slash}")
    container.run(f"mkdir '{folder}' s1 sa; touch '{folder}/a.txt' s1/b.txt sa/c.txt", outputs=[output])
    assert sorted(container.storage.read("out")) == ["a.txt"]


def test_a_variable_reaches_the_command_even_if_no_shell_could_name_it(container):
    result = container.run(executors=[{"command": ["printenv", "a.b", "c-d"], "env": {"a.b": "1", "c-d": "2"}}])
    assert result.executor_logs[0]["stdout"] == "1\n2"


def test_brackets_without_a_prefix_are_part_of_the_name(container):
    container.run("touch y1 'y[1]'", outputs=[container.output("y[1]")])
    assert sorted(container.storage.read("out")) == ["y[1]"]


def test_a_file_that_two_outputs_match_is_published_once_and_two_files_cannot_share_a_url(container):
    outputs = [container.pattern("a*"), container.pattern("*a"), container.output("b", "out/a")]
    result = container.run("echo 1 >a; echo 2 >b", outputs=outputs)
    assert (result.state, container.exit_code, len(result.outputs)) == ("SYSTEM_ERROR", 1, 1)
    assert len(result.system_logs) == 1 and "have the same URL" in result.system_logs[0]


def test_links_are_published_as_files_and_a_missing_output_is_no_error(container):
    outputs = list(map(container.output, ["link", "absent", "dangling"]))
    assert container.run("echo 1 >file; ln -s file link; ln -s gone dangling", outputs=outputs).state == "COMPLETE"
    assert container.storage.read("out") == {"link": "1\n"}
    assert not (container.storage.folder / "out/link").is_symlink()


def test_executors_stop_at_a_failure_that_is_not_ignored_and_outputs_are_still_published(container):
    scripts = ["echo 1 >>log; exit 3", "echo 2 >>log; echo why >&2; exit 213", "echo 3 >>log"]
    executors = [{"command": ["sh", "-c", script]} for script in scripts]
    executors[0]["ignore_error"] = True
    result = container.run(executors=executors, outputs=[container.output("log")])
    assert (result.state, container.exit_code) == ("EXECUTOR_ERROR", 1)
    assert [(log["exit_code"], log["stderr"]) for log in result.executor_logs] == [(3, ""), (213, "why")]
    assert container.storage.read("out") == {"log": "1\n2\n"}


def test_a_failure_that_the_engine_hides_still_fails_the_try(container):
    fields = {"outputs": [container.output("execution/rc")], "tags": {"root_workflow_id": "w"}}
    assert container.run("mkdir execution; echo 7 >execution/rc", **fields).state == "COMPLETE"
    assert container.exit_code == 7


@pytest.mark.parametrize(
    ("script", "reason"),
    [("touch blocked", "its URL is a folder"), ("mkdir blocked; touch 'blocked/a\nb'", "line break")],
)
def test_an_output_that_cannot_be_published_is_never_complete(container, script, reason):
    container.storage.write("out/blocked/x", "")
    result = container.run(f"{script}; touch log", outputs=[container.output("blocked"), container.output("log")])
    assert (result.state, container.exit_code) == ("SYSTEM_ERROR", 1)
    assert reason in result.system_logs[0] and "log" in container.storage.read("out")


def test_a_missing_input_runs_nothing(container):
    result = container.run("touch ran", inputs=[{"path": f"{container.root}/a", "url": f"{URL}/absent"}])
    assert (result.state, result.system_logs) == ("SYSTEM_ERROR", [f"the input '{URL}/absent' does not exist"])
    assert not (container.root / "ran").exists()


def test_a_task_with_a_result_does_not_run_again(container):
    for _ in range(2):
        container.run("echo once >>runs; exit 4")
        assert container.exit_code == 4
    assert (container.root / "runs").read_text() == "once\n"


def test_a_try_that_is_told_to_stop_publishes_nothing(container):
    process = container.start("touch part; sleep 60", outputs=[container.output("part")])
    while not (container.root / "part").exists():
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait() == 143
    assert not container.storage.read("out") and not (container.job / "0.result").exists()


def test_a_retry_removes_what_a_lost_try_had_published(container, tmp_path, monkeypatch):
    container.storage.write("out/earlier.txt", "")
    with monkeypatch.context() as patch:
        # The node is lost just before the result would appear.
        (tmp_path / "mv").write_text("#!/bin/sh\nkill -s KILL 0\n")
        (tmp_path / "mv").chmod(0o755)
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        container.start("mkdir first.d; touch first.txt first.d/x", outputs=[container.pattern("*")]).wait()
    assert "first.txt" in container.storage.read("out")
    container.run("rm -r first*; touch second.txt", outputs=[container.pattern("*")])
    assert sorted(os.listdir(container.storage.folder / "out")) == ["earlier.txt", "second.txt"]


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("https://acct.blob.core.windows.net/box/lab/a%20b?sig=1", "a b"),
        ("az://acct/box/lab/a%20b", "a%20b"),
        ("az://box/lab//x/./y/", "x/y"),
        ("file:///mnt/my%20box/x", "x"),
        ("/mnt/my box", "."),
    ],
)
def test_each_form_of_the_storages_url_leads_to_it(url, path):
    assert StorageNames.of("https://acct.blob.core.windows.net/box/lab", None, ["/mnt/my box"]).path_of(url) == path


@pytest.mark.parametrize(
    ("url", "path", "reason"),
    [
        ("gs://bucket/lab2/x", "/x", "outside the pool's storage"),
        ("https://user:secret@example.org/x?sig=secret", "/x", "outside the pool's storage"),
        ("az://other/x?sig=secret", "/x", "outside the pool's storage"),
        ("gs://bucket/lab/../x", "/x", "climbs out"),
        ("file:///mnt/bucket/%2e%2e/x", "/x", "climbs out"),
        ("gs://bucket/lab/./.poolkeeper/x", "/x", "keeps for itself"),
        ("gs://bucket/lab/x", "/work/../etc", "climbs out"),
        ("gs://bucket/lab/x", "x", "must start with a slash"),
    ],
)
@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_url_or_path_that_leads_elsewhere_is_refused(side, url, path, reason):
    task = TesTask.model_validate({"executors": [{"image": "i", "command": ["c"]}], side: [{"url": url, "path": path}]})
    with pytest.raises(TaskRefused, match=reason) as refusal:
        task_script(task, NAMES)
    assert "secret" not in str(refusal.value)


def test_only_volumes_and_the_engines_folders_get_scratch_volumes():
    inputs = [{"path": path, "content": "x"} for path in ("/opt/app/config", "/work/a", "/workshop/a")]
    fields = {"executors": [{"image": "i", "command": ["c"]}], "inputs": inputs, "volumes": ["/vol/a/", "/vol"]}
    task = TesTask.model_validate(fields)
    assert scratch_folders(task, NAMES) == ("/vol", "/work")
    with pytest.raises(TaskRefused, match="storage outside /work"):
        scratch_folders(task, StorageNames.of(None, "/work/lab", []))
