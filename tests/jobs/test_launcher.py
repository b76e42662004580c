"""The launcher's script, in each shell that this machine has. `make test-cluster` runs it in busybox's too."""

import signal
import sys
from pathlib import Path

import pytest

from poolkeeper.jobs import launcher
from tests.support.launch import Launch, files_in, shells

AWKWARD = ["two words", "", "it's", '"$(HOME)" `id` $PATH', "a\\b\nc", "*;|&", "é✓", "-x"]


@shells
def launch(request, tmp_path):
    return Launch(request.param, tmp_path)


def test_files_arrive_byte_for_byte_and_executable(launch):
    binary = bytes(range(256)) * 400
    files = {"run.sh": b"#!/bin/sh\ncat lib/-x/'a $b.bin' empty\n", "lib/-x/a $b.bin": binary, "empty": b""}
    assert launch.run("", files=files, outputs=None, command=["./run.sh"]) == 0
    assert launch.stdout == binary
    assert list(launch.scratch.iterdir()) == []


def test_arguments_input_and_variables_are_left_alone(launch):
    script = "import os, sys; print(repr([sys.argv[1:], input(), [n for n in os.environ if 'POOLKEEPER' in n]]))"
    code = launch.run("", *AWKWARD, command=[sys.executable, "-c", script], files={"a": b"a"}, stdin=b"typed\n")
    assert code == launcher.NOTHING_PUBLISHED_EXIT_CODE
    assert launch.stdout.decode().strip() == repr([AWKWARD, "typed", []])


def test_results_are_published_with_awkward_names_and_links(launch):
    script = 'cd "$TASK_OUTPUT"; mkdir -p a/b; echo 1 >"a/b/two words"; echo 2 >.hidden; echo 3 >"-*"; ln -s .hidden ln'
    assert launch.run(script + "; chmod 500 a/b", outputs="./res $x/it's/") == 0
    expected = {"a/b/two words": "1\n", ".hidden": "2\n", "-*": "3\n", "ln": "2\n"}
    assert launch.stored == {f"res $x/it's/{name}": text for name, text in expected.items()}
    assert list((launch.storage / ".poolkeeper/staging").iterdir()) == list(launch.scratch.iterdir()) == []


@pytest.mark.parametrize(("ending", "code"), [("exit 3", 3), ("exit 127", 127), ("kill -9 $$", 137)])
def test_a_failure_keeps_its_code_and_publishes_nothing(launch, ending, code):
    assert launch.run(f'echo half >"$TASK_OUTPUT/a"; echo why >&2; {ending}') == code
    assert (launch.stored, launch.ending.last_lines, launch.kept()) == ({}, "why", {"a": "half\n"})


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGUSR1, 0)], ids=["TERM", "INT", "USR1"]
)
def test_signals_are_passed_on_and_a_stopped_try_publishes_nothing(launch, number, code):
    handles = f"trap 'echo caught; exit 0' {'TERM' if code else 'USR1'}"
    process = launch.start(
        f'echo a >"$TASK_OUTPUT/a"; {handles}; sleep 0.1; echo ready; for _ in $(seq 600); do sleep 0.05; done'
    )
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(number)
    stdout, _ = process.communicate()
    assert (stdout, process.returncode) == (b"caught\n", code)
    assert launch.stored == ({} if code else {"out/a": "a\n"})


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ('echo 1 >"$TASK_OUTPUT/a"; echo 2 >"$TASK_OUTPUT/taken"', "out/taken"),
        ('ln -s nowhere "$TASK_OUTPUT/dangling"', "dangling"),
        ('touch "$TASK_OUTPUT/line\nbreak"', "line break"),
        ('rm -r "$TASK_OUTPUT"', "output"),
        ("exit 212", "exited with 212"),
        ("exit 214", "exited with 214"),
    ],
)
def test_a_failure_to_publish_names_the_path_and_leaves_nothing(launch, script, named):
    (launch.storage / "out/taken").mkdir(parents=True)
    assert launch.run(script) == launcher.STAGING_EXIT_CODE
    assert named in launch.ending.staging_cause
    assert launch.stored == {}


def test_a_storage_that_cannot_be_written_fails_before_the_command(launch):
    (launch.storage / ".poolkeeper").touch()
    assert launch.run("echo ran") == launcher.STAGING_EXIT_CODE
    assert launch.stdout == b""
    assert "can't write to the storage, for out" in launch.ending.staging_cause


def test_the_jobs_own_variables_win(launch):
    env = {"TASK_OUTPUT": str(launch.folder / "mine"), "TASK_STORAGE": "/elsewhere"}
    assert launch.run('echo "$TASK_STORAGE $TASK_OUTPUT" >"$TASK_OUTPUT/a"', env=env) == 0
    assert launch.stored == {"out/a": f"/elsewhere {launch.folder}/mine\n"}


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="the kernel doesn't list children")
def test_the_memory_of_all_processes_is_added_up(launch):
    hold = (
        f"held = b'x' * (60 << 20); import os, time\nwhile not os.path.exists('{launch.folder}/seen'): time.sleep(0.05)"
    )
    await_sample = "until grep -qs '^1[2-9][0-9][0-9][0-9][0-9] ' $TASK_OUTPUT/../peak; do sleep 0.1; done; touch seen"
    assert (
        launch.run(f'"$0" -Sc "$1" & "$0" -Sc "$1" & {await_sample}; wait', sys.executable, hold)
        == launcher.NOTHING_PUBLISHED_EXIT_CODE
    )
    assert 120 << 20 < launch.ending.peak_memory < 200 << 20


def test_a_task_that_starts_afresh_finds_no_checkpoint_and_leaves_no_old_one(launch):
    def count_tries(index):
        script = 'echo >>"$TASK_CHECKPOINT/tries"; wc -l <"$TASK_CHECKPOINT/tries"; exit 1'
        launch.run(script, index=index, outputs=None, checkpointEvery="1m")
        return int(launch.stdout)

    assert [count_tries(index) for index in (3, 3, 4, 12)] == [1, 2, 1, 1]
    launch.begin_rerun("3-12", fresh_checkpoints="500:1-3,12")
    assert [count_tries(index) for index in (3, 3, 4, 12)] == [1, 2, 2, 1]
    launch.begin_rerun("3-12", fresh_checkpoints="500:1-3 600:12")
    assert [count_tries(index) for index in (3, 4, 12)] == [3, 3, 1]
    assert launch.run("true", index=3, outputs=None, checkpointEvery="1m") == 0
    assert len(files_in(launch.storage)) == 2
