"""`poolkeeper submit --dry-run`, which needs no cluster."""

import base64
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from poolkeeper.cli.main import COMMANDS, main
from poolkeeper.jobs.files import read_files


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bin/run.sh", "lib/a.py", "lib/deep/é b.txt", "lib/.env", "lib/__pycache__/a.pyc"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("lib/blob").write_bytes(b"\xff\0")
    Path("sheet.csv").write_text("sample,reads\nliver,1\n#lung,2\nskin,3\n")


def submit(flags, *command, name="job"):
    return CliRunner().invoke(
        main, ["submit", name, "--pool", "lab", "--dry-run", *flags.split(), "--", *(command or ["true"])]
    )


def test_slurm_spellings_become_a_manifest():
    flags = "--mem 4GB --cpus 2 --time 02:00:00 --deadline 90min --matrix lr=0.1,1e-3 on=y,no --after a -e A=b=c"
    result = submit(flags, "echo", "--count", "$(HOME)")
    assert yaml.safe_load(result.stdout)["spec"] == {
        "pool": "lab",
        "finishWithin": "90m",
        "matrix": {"lr": ["0.1", "1e-3"], "on": ["y", "no"]},
        "after": [{"job": "a", "when": "Succeeded"}],
        "env": [{"name": "A", "value": "b=c"}],
        "command": ["echo", "--count", "$(HOME)"],
        "taskTimeout": "2h",
        "resources": {"cpu": "2", "memory": "4Gi"},
    }
    assert '"1e-3"' in result.stdout and '"y"' in result.stdout
    assert result.stderr == "Job job would have 4 tasks\n"


def test_a_sheet_is_read_at_once():
    result = submit("--sheet sheet.csv")
    assert "skipped row 3" in result.stderr and "would have 2 tasks" in result.stderr
    assert "row 2: TASK_ITEM=liver TASK_ITEM_SAMPLE=liver TASK_ITEM_READS=1\n" in result.stderr
    assert "would have 3 tasks" in submit("--sheet sheet.csv --keep-all-rows").stderr


@pytest.mark.parametrize(
    ("files", "command", "expected"),
    [
        ("bin/run.sh lib", "./run.sh", {"run.sh", "lib/a.py", "lib/deep/é b.txt", "lib/blob"}),
        ("bin", "./run.sh", {"run.sh"}),
        ("bin/", "bin/run.sh", {"bin/run.sh"}),
        ("bin/run.sh", "./bin/run.sh", {"bin/run.sh"}),
    ],
)
def test_files_are_where_the_command_looks_for_them(files, command, expected):
    assert sent_files(submit(f"--files {files}", command)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--count 2 --sheet sheet.csv", "choose one of"),
        ("--memory 4000", "write it like 4000M"),
        ("--cpu 0", "must be more than 0"),
        ("--deadline 99999999h", "six digits at most"),
        ("--matrix a=1 a=2", "each name once"),
        ("--matrix a-b=1 a_b=2", "a variable of its own"),
        ("--outputs ../up", "inside the pool's storage"),
        ("--sheet lib/blob", "lib/blob: row 1 is not UTF-8"),
        ("--files lib", "./run.sh is not among the files"),
        ("--count 2000000", "spec.count"),
    ],
)
def test_a_mistake_gets_a_message(flags, message):
    result = submit(flags, "./run.sh")
    assert result.exit_code in (1, 2) and message in result.stderr and not result.stdout


@pytest.mark.parametrize("name", ["", "submit", "list", "status", "tasks", "logs", "cp", "cancel", "rerun", "usage"])
def test_help_imports_no_heavy_library(name):
    command = [sys.executable, "-X", "importtime", "-m", "poolkeeper", *name.split(), "--help"]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "click" in imported and not imported & {"pydantic", "kubernetes", "aiohttp", "rich", "asyncio"}


def test_every_command_in_the_help_exists():
    assert [main.get_command(None, name).name for name in COMMANDS] == list(COMMANDS)


def spec_of(*arguments):
    result = CliRunner().invoke(main, ["submit", "--dry-run", *arguments])
    assert result.exit_code == 0, result.output
    *_, job = yaml.safe_load_all(result.stdout)
    return job["metadata"]["name"], job["spec"]


@pytest.mark.parametrize(
    "words",
    [
        "x --pool lab --after trim align -e A=1 B=2",
        "x --pool lab --after=trim align --env A=1 -e B=2",
        "x --after trim,align --pool lab -e A=1 B=2",
        "--pool lab --after trim --after align x -e A=1 -e B=2",
    ],
)
def test_no_word_before_the_dashes_joins_the_command(words):
    name, spec = spec_of(*words.split(), "--", "./sum.sh")
    assert (name, spec["command"], [each["job"] for each in spec["after"]]) == ("x", ["./sum.sh"], ["trim", "align"])
    assert [each["name"] for each in spec["env"]] == ["A", "B"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit x --pool lab --memory 4G 8G -- true", "'8G' belongs to no flag"),
        ("submit x sh --pool lab -- a.sh", "'sh' belongs to no flag"),
        ("submit --pool lab -- sh a.sh", "name first"),
        ("submit --pool a b --after trim x -- sh a.sh", "name first"),
        ("submit x --pool lab --after trim sort ./a", "put -- before the command"),
        ("submit x --pool lab python train.py --count 3", "put -- before the command"),
        ("submit x --pool lab --matrix a=1 b=2 true", "put -- before the command"),
        ("submit x --pool lab --matrix lr=1,2,seed=3,4 -- true", "holds another name"),
        ("submit x --pool lab --matrix lr=[1,2] -- true", "the value [1"),
        ("submit x --pool lab --sheet sheet.csv --sheet sheet.csv -- true", "one sheet"),
        ("rerun x --retries 1 2", "'2' belongs to no flag"),
        ("rerun x y", "'y' belongs to no flag"),
    ],
)
def test_a_stray_word_is_refused(words, message):
    result = CliRunner().invoke(main, words.split())
    assert result.exit_code == 2 and message in result.stderr


def test_a_folder_on_the_jobs_own_pool_needs_no_cluster():
    assert spec_of("x", "--pool", "lab", "--outputs", "lab:/res/{index}", "--", "true")[1]["outputs"] == "res/{index}"


def test_the_way_that_a_sheet_is_read_goes_to_the_operator():
    Path("ids.txt").write_text("S01\ta.fq\n")
    Path("depths.xls").write_text("sample\tdepth, mean\nliver\t3\n")
    assert "--format" in submit("--sheet ids.txt").stderr
    assert "--no-header" in submit("--sheet ids.txt --format tsv").stderr
    for flags, stated in {"ids.txt --no-header": {"header": False}, "depths.xls": {"format": "CSV"}}.items():
        source = spec_of("x", "--pool", "lab", "--sheet", *flags.split(), "--", "true")[1]["itemsFrom"]
        assert source == {"configMapKeyRef": {"name": "x-sheet", "key": "sheet"}, **stated}


@pytest.mark.parametrize("flag", ["--sheet", "--files"])
def test_a_huge_file_is_refused_unread(flag):
    with open("huge.csv", "wb") as file:
        file.truncate(600 * 2**20)
    submit("--sheet sheet.csv")
    tracemalloc.start()
    try:
        result = submit(f"{flag} huge.csv")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "the limit of" in result.stderr and peak < 10 * 2**20


def sent_files(result):
    config_map, _ = yaml.safe_load_all(result.stdout)
    values = {key: text.encode() for key, text in config_map["data"].items()}
    values |= {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
    return read_files(values).keys()


@pytest.mark.parametrize("is_a_repository", [True, False])
def test_hidden_and_ignored_files_and_pipes_are_left_out_unless_named(is_a_repository):
    Path(".gitignore").write_text("*.csv\nbin/\n")
    Path("lib/deep/.gitignore").write_text("*.txt\n")
    os.mkfifo("lib/pipe")
    if is_a_repository:
        subprocess.run(["git", "init", "--quiet"], check=True)
    result = submit("--files .")
    assert sent_files(result) == {"lib/a.py", "lib/blob"}
    assert ": .gitignore, bin, lib/.env, lib/deep/.gitignore, lib/deep/é b.txt, lib/pipe, sheet.csv." in result.stderr
    assert sent_files(submit("--files . lib/.env sheet.csv")) >= {"lib/.env", "sheet.csv"}
    assert sent_files(submit("--files bin")) == {"run.sh"}
    assert sent_files(submit("--files lib lib/.env")) == {".env", "a.py", "blob"}
    Path("lib/circle").symlink_to(".")
    assert "lib/circle leads nowhere, or in a circle" in submit("--files lib").stderr
    assert "is a pipe" in submit("--files lib/pipe").stderr


def test_volumes_and_variables_from_secrets_become_fields():
    volumes = "--volume gs://refs/hg38:/ref:ro nfs://10.0.0.2/home:/home/all shared:/shared:rw"
    spec = yaml.safe_load(submit(f"{volumes} -e A=1 --env-from-secret TOKEN=hub KEY=hub:api.key").stdout)["spec"]
    assert spec["volumes"] == [
        {"mountPath": "/ref", "readOnly": True, "gcs": "gs://refs/hg38"},
        {"mountPath": "/home/all", "nfs": {"server": "10.0.0.2", "path": "/home"}},
        {"mountPath": "/shared", "poolMount": "shared"},
    ]
    assert spec["env"] == [
        {"name": "A", "value": "1"},
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "TOKEN"}}},
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "api.key"}}},
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--volume gs://refs", "takes SOURCE:/PATH"),
        ("--volume gs://refs:ref", "takes SOURCE:/PATH"),
        ("--volume data/reads:/data", "use --files or poolkeeper cp"),
        ("--volume s3://refs:/ref", "SOURCE is gs://"),
        ("--replace --after job", "can't wait for itself"),
        ("--volume gs://a:/data gs://b:/data/", "two volumes have the path /data"),
        ("--env-from-secret TOKEN", "takes NAME=SECRET:KEY"),
        ("--env-from-secret A=hub -e A=1", "A is given twice"),
    ],
)
def test_a_wrong_volume_secret_or_upstream_job_is_refused(flags, message):
    result = submit(flags)
    assert result.exit_code == 2 and message in result.stderr
