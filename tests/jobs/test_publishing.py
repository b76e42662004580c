"""No result is lost, cut short or left over, on a disk or on a mount that behaves as a bucket's does."""

import contextlib
import os
import shutil
import signal

import pytest

from poolkeeper.jobs import launcher
from poolkeeper.jobs.launcher import CONFLICT_EXIT_CODE, NOTHING_PUBLISHED_EXIT_CODE, STAGING_EXIT_CODE
from tests.support.launch import Launch, shells

# A bucket has no hard links, and moves a file by copying it and then removing it.
COPY_AND_REMOVE = """
[ "$1" != -f ] || shift
for last; do :; done
while [ $# -gt 1 ]; do
  to=$last; [ ! -d "$last" ] || to=$last/${1##*/}
  cp "$1" "$TMPDIR/upload.$$" && MV "$TMPDIR/upload.$$" "$to" && rm "$1" || exit
  shift
done
exit
""".replace("MV", shutil.which("mv"))


@shells
def launch(request, tmp_path):
    return Launch(request.param, tmp_path)


@pytest.fixture(params=["disk", "bucket"])
def mount(request, tmp_path):
    launch = Launch(["sh"], tmp_path)
    launch.tool_scripts = (
        {"cp": '[ "$1" != -lP ] || exit 1', "mv": COPY_AND_REMOVE} if request.param == "bucket" else {}
    )
    for name, script in launch.tool_scripts.items():
        launch.replace_tool(name, script)
    return launch


def writes(**files):
    """A script that writes these, with two underscores in a name for a slash."""
    paths = {name.replace("__", "/"): text for name, text in files.items()}
    lines = (f'mkdir -p "$(dirname {path})"; printf %s "{text}" >{path}' for path, text in paths.items())
    return "; ".join(['cd "$TASK_OUTPUT"', *lines])


def test_a_redone_task_replaces_all_that_it_published_and_nothing_else(launch):
    assert launch.run(writes(part1="old", part2="old", deep__er__x="old", was_file="old", was_folder__a="old")) == 0
    assert launch.run(writes(other="kept"), index=8) == 0
    launch.begin_rerun("7")
    assert launch.run(writes(part1="new", was_file__a="new", was_folder="new")) == 0
    expected = {"out/part1": "new", "out/was_file/a": "new", "out/was_folder": "new", "out/other": "kept"}
    assert launch.stored == expected
    assert not (launch.storage / "out/deep").exists()
    launch.begin_rerun("7")
    assert launch.run("true") == NOTHING_PUBLISHED_EXIT_CODE
    assert launch.stored == {"out/other": "kept"}


def test_a_try_that_outlasts_a_later_one_publishes_nothing(launch):
    earlier = launch.start(f"echo begun; read -r _; {writes(result='old', only_old='old')}")
    assert earlier.stdout.readline() == b"begun\n"
    assert launch.run(writes(result="new")) == 0
    _, said = earlier.communicate(b"go on\n")
    assert (earlier.returncode, launch.stored) == (STAGING_EXIT_CODE, {"out/result": "new"})
    assert b"a later try of this task has begun" in said


@pytest.mark.parametrize("later_try_has_ended", [False, True])
def test_an_abandoned_try_that_starts_late_leaves_the_later_try_alone(launch, later_try_has_ended):
    launch.read_at = 1
    later = launch.start(f"echo begun; read -r _; {writes(result='new')}")
    assert later.stdout.readline() == b"begun\n"
    if later_try_has_ended:
        later.communicate(b"go on\n")
    launch.read_at = 0
    assert launch.run(writes(result="old")) == STAGING_EXIT_CODE
    if not later_try_has_ended:
        later.communicate(b"go on\n")
    assert (later.returncode, launch.stored) == (0, {"out/result": "new"})


@pytest.mark.parametrize("successor", ["rerun", "namesake"])
def test_a_try_publishes_nothing_once_any_task_of_a_later_run_or_job_of_its_name_has_begun(launch, successor):
    orphan = launch.start(f"echo begun; read -r _; {writes(result='old', removed_row='old')}")
    assert orphan.stdout.readline() == b"begun\n"
    if successor == "rerun":
        launch.begin_rerun("0")
    else:
        launch.uid = launch.uid.replace("1", "2")
        launch.read_at += 1
    assert launch.run(writes(result="new"), index=0) == 0
    _, said = orphan.communicate(b"go on\n")
    assert (orphan.returncode, launch.stored) == (STAGING_EXIT_CODE, {"out/result": "new"})
    assert b"a later run or job of this name has begun" in said


def test_a_job_that_is_restored_from_a_backup_replaces_the_work_that_was_lost(launch):
    backup = launch.terms
    launch.begin_rerun("7")
    assert launch.run(writes(result="lost")) == 0
    launch.terms = backup
    launch.read_at += 1
    assert launch.run(writes(result="restored")) == 0
    assert launch.stored == {"out/result": "restored"}


@pytest.mark.parametrize(
    "other", [{}, {"job_name": "other"}, {"namespace": "other"}], ids=["restart", "name", "namespace"]
)
def test_a_later_try_of_another_task_or_job_stops_no_publish(launch, other):
    first = launch.terms
    launch.terms = first._replace(began=5, **other) if other else first
    launch.read_at = 1
    assert launch.run(writes(theirs="B"), index=8) == 0
    launch.terms = first
    launch.read_at = 0
    assert launch.run(writes(ours="A")) == 0


def test_a_redone_task_leaves_a_file_that_another_job_has_replaced(launch):
    first = launch.uid
    assert [launch.run(writes(summary="A", shared="A"), index=index) for index in (1, 2)] == [0, 0]
    launch.uid = first.replace("1", "2")
    assert launch.run(writes(summary="B")) == 0
    launch.uid = first
    launch.begin_rerun("1-2")
    assert [launch.run(writes(renamed="A"), index=index) for index in (1, 2)] == [0, 0]
    assert launch.stored == {"out/summary": "B", "out/renamed": "A"}


def test_a_publish_that_was_taken_back_is_no_reason_to_leave_old_files(launch):
    assert launch.run(writes(old="1")) == 0
    (launch.storage / "out/taken").mkdir()
    assert launch.run(writes(taken="1")) == STAGING_EXIT_CODE
    assert launch.stored == {"out/old": "1"}
    assert launch.run(writes(new="1")) == 0
    assert launch.stored == {"out/new": "1"}


def test_many_files_in_many_folders_all_arrive(launch):
    script = 'cd "$TASK_OUTPUT"; mkdir a b; for n in $(seq $0); do echo $n >$n; echo $n >a/$n; done; echo >b/x'
    assert launch.run(script, "450") == 0
    assert len(launch.stored) == 901
    assert launch.run(script, "10") == 0
    assert len(launch.stored) == 21


def test_each_task_can_have_a_folder_of_its_own(launch):
    for index in (1, 2):
        assert launch.run(writes(model="$TASK_INDEX"), index=index, outputs="res/{item}/n{index}") == 0
    assert launch.stored == {"res/it {index} 1/n1/model": "1", "res/it {index} 2/n2/model": "2"}


def test_task_0_clears_up_after_rows_that_were_removed(launch):
    for index in range(4):
        assert launch.run(writes(**{f"r{index}": "old"}), index=index) == 0
    launch.count = 2
    launch.begin_rerun("0", clears_up_to=3)
    assert launch.run(writes(r3="new"), index=0) == 0
    assert launch.stored == {"out/r1": "old", "out/r3": "new"}


def test_other_bytes_under_one_path_are_a_conflict_and_are_kept(launch):
    assert launch.run(writes(model="first", own1="1"), index=1) == 0
    assert launch.run(writes(model="second", own2="2"), index=2) == CONFLICT_EXIT_CODE
    assert launch.ending.staging_cause == "tasks 1 and 2 both write out/model, with different bytes"
    assert launch.stored == {"out/model": "first", "out/own1": "1"}
    assert launch.kept(2) == {"model": "second", "own2": "2"}


def test_the_same_bytes_are_no_conflict_and_stay_while_any_task_has_them(launch):
    assert [launch.run(writes(ref="v1"), index=index) for index in range(4)] == [0] * 4
    launch.begin_rerun("0-1")
    assert launch.run(writes(ref="v2"), index=0) == CONFLICT_EXIT_CODE
    assert [launch.run(writes(**{f"r{index}": ""}), index=index) for index in (0, 1)] == [0, 0]
    assert launch.stored["out/ref"] == "v1"
    launch.begin_rerun("2-3")
    assert [launch.run(writes(ref="v2"), index=index) for index in (3, 2)] == [0, 0]
    assert launch.stored["out/ref"] == "v2"
    launch.begin_rerun("2-3")
    assert [launch.run("true", index=index) for index in (2, 3)] == [NOTHING_PUBLISHED_EXIT_CODE] * 2
    assert "out/ref" not in launch.stored


def test_tasks_can_swap_their_paths(launch):
    assert [launch.run(writes(**{name: "old"}), index=index) for index, name in enumerate("ab")] == [0, 0]
    launch.begin_rerun("0-1")
    assert [launch.run(writes(**{name: "new"}), index=index) for index, name in enumerate("ba")] == [0, 0]
    assert launch.stored == {"out/a": "new", "out/b": "new"}


@pytest.mark.parametrize("text", ["$TASK_INDEX", "same"])
def test_tasks_that_publish_at_the_same_moment(mount, text):
    processes = [mount.start(f"echo ready; read _; {writes(model=text)}", index=index) for index in range(6)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    for process in processes:
        process.communicate()
    codes = [process.returncode for process in processes]
    if text == "same":
        assert (codes, mount.stored) == ([0] * 6, {"out/model": "same"})
    else:
        assert codes.count(CONFLICT_EXIT_CODE) >= 5
        versions = [
            mount.kept(index) if code else {"model": mount.stored["out/model"]} for index, code in enumerate(codes)
        ]
        assert versions == [{"model": str(index)} for index in range(6)]


@pytest.mark.long
@pytest.mark.parametrize("blow", ["exit 1", "kill -TERM 0", "kill -KILL 0"])
def test_a_publish_that_is_cut_off_at_any_step_changes_all_or_nothing(mount, blow):
    """The files are an earlier job's and an earlier run's. After a kill, it is the next try that puts them back."""
    mount.uid = mount.uid.replace("1", "2")
    assert mount.run(writes(theirs="old")) == 0
    mount.uid = mount.uid.replace("2", "1")
    assert mount.run(writes(a="old", gone__b="old")) == 0
    mount.begin_rerun("7")
    before, after = mount.stored, {f"out/{name}": "new" for name in ("a", "added/c", "theirs")}
    saved, calls = shutil.copytree(mount.storage, mount.folder / "saved"), mount.folder / "calls"
    counts = f'[ -f {calls} ] && echo >>{calls} && [ "$(wc -l <{calls})" = "$STEP" ] && {{ {blow}; }}'
    for name in ("mv", "cp", "rm", "rmdir", "mkdir"):
        mount.replace_tool(name, f"{counts}\n{mount.tool_scripts.get(name, '')}")
    outcomes, step = set(), 0
    while not calls.exists() or len(calls.read_text()) >= step:
        step += 1
        calls.unlink(missing_ok=True)
        shutil.rmtree(mount.storage)
        shutil.copytree(saved, mount.storage)
        code = mount.run(f"{writes(a='new', added__c='new', theirs='new')}; : >{calls}", env={"STEP": str(step)})
        if code == -signal.SIGKILL:
            calls.rename(mount.folder / "aside")
            assert mount.run("exit 1") == 1
            (mount.folder / "aside").rename(calls)
        assert mount.stored in ([after] if code == 0 else [before, after] if "KILL" in blow else [before]), step
        outcomes.add(mount.stored == after)
    assert outcomes == {False, True} and step > 8


@pytest.mark.parametrize(
    "script",
    [
        '(echo 1; sleep 1; echo 2) >"$TASK_OUTPUT/a" &',
        'cd "$TASK_OUTPUT"; (echo 1 >a; sleep 1; echo 2 >>a) &',
        'ln -s "$PWD/x" "$TASK_OUTPUT/a"; setsid env -i sh -c "echo 1; /bin/sleep 3.5; echo 2" >x 2>/dev/null &',
        """bash -c 'seq 2 > >(sleep 0.5; cat >"$TASK_OUTPUT/a")'""",
    ],
)
def test_a_file_that_is_still_being_written_is_waited_for(tmp_path, script):
    launch = Launch(["sh"], tmp_path)
    assert launch.run(script) == 0
    assert launch.stored == {"out/a": "1\n2\n"}


def test_a_wait_says_what_it_is_for_and_ends_with_the_time_limit(launch):
    process = launch.start('echo 1 >"$TASK_OUTPUT/a b"; sleep 600 >>"$TASK_OUTPUT/a b" 2>&1 &', taskTimeout="1h")
    try:
        process.stderr.readline()
        assert b"is still writing a b; waiting" in process.stderr.readline()
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate()
    assert (process.returncode, launch.stored, launch.kept()) == (143, {}, {"a b": "1\n"})


def test_a_helper_that_writes_no_result_is_not_waited_for(tmp_path):
    launch = Launch(["sh"], tmp_path)
    process = launch.start('cd "$TASK_OUTPUT"; echo 1 >a; sleep 600 <a >../log 2>&1 &')
    try:
        process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode, launch.stored) == (0, {"out/a": "1\n"})


def test_the_last_failed_try_is_kept_within_a_limit_until_the_task_succeeds(launch):
    assert launch.run(writes(first="1") + "; exit 1") == 1
    assert launch.run(writes(logs__tool="why") + "; truncate -s 65M big; ln -s /etc link; exit 3") == 3
    assert launch.kept() == {"logs/tool": "why", "poolkeeper-left-out.txt": f"{65 << 20} ./big\n"}
    assert launch.run(writes(a="1") + "; ln -s nowhere dangling") == STAGING_EXIT_CODE
    assert (launch.kept(), launch.stored) == ({"a": "1"}, {})
    assert launch.run(writes(a="1")) == 0
    assert launch.kept() == {}


def test_without_a_time_limit_an_endless_writer_fails_the_try_and_is_named(tmp_path, monkeypatch):
    ten_minutes, one_second = "-gt 60000 ]", "-gt 100 ]"
    monkeypatch.setattr(launcher, "SCRIPT", launcher.SCRIPT.replace(ten_minutes, one_second))
    launch = Launch(["sh"], tmp_path)
    script = 'sleep 600 >"$TASK_OUTPUT/log" 2>&1 & echo $! >pid'
    try:
        assert launch.run(script) == STAGING_EXIT_CODE
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert "sleep is still writing log after 10 minutes" in launch.ending.staging_cause
    assert launch.stored == {}
