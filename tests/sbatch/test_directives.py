"""The forms of sbatch's options, as its manual gives them."""

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.sbatch import environment, values
from poolkeeper.sbatch.directives import Directives
from poolkeeper.sbatch.environment import Export
from poolkeeper.sbatch.log_files import LogFile
from poolkeeper.sbatch.script import SbatchScript

GIB = 2**30


def directives(*lines):
    text = "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in lines)
    return Directives(SbatchScript.of("run.sh", text.encode()).options)


@pytest.mark.parametrize(
    ("line", "ids", "limit"),
    [
        ("--array=0-3", [0, 1, 2, 3], None),
        ("--array 0,6,16-18", [0, 6, 16, 17, 18], None),
        ("-a 0-15:4", [0, 4, 8, 12], None),
        ("-a1-3%2  # two at once", [1, 2, 3], 2),
        ("--array=[5,1-2,2]%1", [1, 2, 5], 1),
        ('--arr="007"', [7], None),
    ],
)
def test_arrays(line, ids, limit):
    assert directives(line).array == (ids, limit)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("90", "90m"),
        ("10:30", "11m"),
        ("02:00:00", "120m"),
        ("00:00:05", "1m"),
        ("1-12", "2160m"),
        ("1-0:30", "1470m"),
        ("0-00:05:00", "5m"),
        ("0", "0s"),
        ("00:00:00", "0s"),
        ("UNLIMITED", "0s"),
    ],
)
def test_time_limits_are_whole_minutes_and_zero_is_none(text, limit):
    assert directives(f"-t {text}").time_limit == limit


@pytest.mark.parametrize(
    ("lines", "cores", "memory", "gpus"),
    [
        (["--mem=4000"], 1, 4000 * 2**20, 0),
        (["--mem=4gb", "-c 4"], 4, 4 * GIB, 0),
        (["--mem=1T", "--mem-per-cpu=2G", "-n 2 -c3"], 6, 12 * GIB, 0),
        (["-N 1-2", "--ntasks-per-node=8", "--mem=0"], 8, 0, 0),
        (["--gres=gpu"], 1, None, 1),
        (["--gres=gpu:a100"], 1, None, 1),
        (["--gres=gpu:kepler:2,gpu:1"], 1, None, 3),
        (["--gres=gpu:2", "--gres=none"], 1, None, 0),
        (["-G v100:2", "--cpus-per-gpu=3", "--mem-per-gpu=8G"], 6, 16 * GIB, 2),
        (["--ntasks=2", "--gpus-per-task=2"], 2, None, 4),
    ],
)
def test_sizes(lines, cores, memory, gpus):
    found = directives(*lines)
    assert (found.cores(found.gpus), found.memory(cores, gpus), found.gpus) == (cores, memory, gpus)


def test_dependencies():
    expected = [("1", "Succeeded"), ("trim", "Succeeded"), ("3", "EachTask"), ("4", "Ended")]
    assert values.dependencies("afterok:1:trim,aftercorr:3,4") == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--nodes=2", "one node"),
        ("-N 2-4", "one node"),
        ("hetjob", "several parts"),
        ("--array=1-$N", "variable is not filled in"),
        ("--array=5-1", "must rise"),
        ("--array=0-999999999", "at most 100,000"),
        ("--time=2h", "like 90"),
        ("--mem=lots", "like 4000"),
        ("--mem= 4G", "needs a value"),
        ("--mem=4 G", "'G' is not an option"),
        ("\N{EN DASH}mem=4G", "two plain hyphens"),
        ("--gres=lscratch:10", "no lscratch"),
        ("-d afterok:1?afterok:2", "any one"),
        ("-d afternotok:1", "only afterok"),
        ("-d singleton", "only afterok"),
        ("-d afterok:12_3", "whole jobs"),
        ("--begin=now+1hour", "--hold"),
        ("--signal=B:USR1@60", "no signal"),
        ("--no-requeue", "always starts again"),
        ("--cpus=4", "not an option that poolkeeper knows"),
        ('-J "open', "quote is not closed"),
    ],
)
def test_what_could_change_the_result_is_refused_with_its_line(line, cause):
    with pytest.raises(Problem, match=r"^run\.sh, line 3: ") as refusal:
        directives("--mail-type=END", line)
    assert cause in str(refusal.value)


def test_what_can_t_change_the_result_is_named_once():
    found = directives("--mail-type=END", "--mail-type FAIL -A lab --exclusive", "--gres=gpu:a100:1")
    assert found.skipped == ["--mail-type", "--account", "--exclusive", "the GPU type a100"]


def test_a_script_saved_on_windows_reads_like_a_clean_one():
    clean = b"#!/bin/bash\n#SBATCH -c 2\n\n##SBATCH -c 3\n #SBATCH -c 4\necho\n#SBATCH -c 5\n"
    script = SbatchScript.of("run.sh", b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    assert script == SbatchScript.of("run.sh", clean)
    assert [option.value for option in script.options] == ["2"] and script.unread_lines == [5, 7]


@pytest.mark.parametrize("content", [b"", b"echo\n", "#!/bin/sh\n".encode("utf-16"), b"#!/bin/sh\n#PBS -l mem=4gb\n"])
def test_other_files_are_refused(content):
    with pytest.raises(Problem):
        SbatchScript.of("run.sh", content)


def test_only_lines_that_run_count_as_calls():
    lines = ["#!/bin/sh", "cat <<'EOF' >next.sh", "ml bwa", "EOF", "module --force purge", "x=$((1<<n))", "a && ml gcc"]
    assert SbatchScript.of("run.sh", "\n".join(lines).encode()).module_loads == ["run.sh, line 7"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("logs/%x-%A_%3a.out", ("logs/50%%-7_%03d.out", ["a"])),
        ("%N.%j.%%j.%z", ("%s.%01d.%%j.%%z", ["N", "j"])),
        ("%4A-%99J", ("0007-%010d", ["J"])),
        ("\\%j", ("%%j", [])),
    ],
)
def test_file_name_patterns(pattern, expected):
    assert LogFile.of(pattern, {"A": 7, "x": "50%"}) == expected


SUBMITTERS = {"HOME": "/home/me", "PATH": "/conda/bin", "SAMPLE": "lung", "API_TOKEN": "hunter22", "TASK_INDEX": "9"}
SUBMITTERS["TASK_NAME"] = "mrpc"


@pytest.mark.parametrize(
    ("export", "on_this_host", "plain", "private"),
    [
        ("ALL", True, {"HOME"}, {"PATH", "SAMPLE", "API_TOKEN", "TASK_NAME"}),
        ("ALL,N=1", False, set(), {"N", "SAMPLE"}),
        ("NONE", True, {"HOME"}, set()),
        ("API_TOKEN", False, set(), {"API_TOKEN"}),
    ],
)
def test_which_variables_are_passed(export, on_this_host, plain, private):
    passed = environment.passed(Export.of(export), SUBMITTERS, {"HOME", "PATH", "SAMPLE"}, (), on_this_host)
    assert (passed.plain.keys(), passed.private.keys()) == (plain, private)
