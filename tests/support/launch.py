"""Runs the launcher's script over a folder, in each shell that this machine has."""

import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from poolkeeper.jobs import launcher
from poolkeeper.jobs.log_tails import read_log_tail
from poolkeeper.jobs.task import RunInfo
from tests.support.builders import make_task

UID = "00000000-0000-0000-0000-000000000001"
SHELLS = [shell for shell in (["sh"], ["bash", "--posix"], ["busybox", "sh"]) if shutil.which(shell[0])]
shells = pytest.fixture(params=SHELLS, ids=lambda shell: shell[0])


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


class Launch:
    def __init__(self, shell, folder):
        self.shell, self.folder = shell, folder
        self.storage, self.scratch, self.tools = (folder / name for name in ("the storage", "tmp", "tools"))
        for each in (self.storage, self.scratch, self.tools):
            each.mkdir()
        self.uid, self.count, self.terms = UID, 100, RunInfo("job", 0, "0-99")
        self.read_at = 0

    def begin_rerun(self, tasks, **terms):
        self.terms = RunInfo("job", self.terms.began + 1, tasks, **terms)
        self.read_at += 1

    def start(self, script, *arguments, index=7, files=None, outputs="out", env=None, command=None, **fields):
        task = make_task(env, items=["any"], outputs=outputs, files=files and {"configMap": "files"}, **fields)
        task = replace(task, inputs=replace(task.inputs, files=files or {}, read_at=self.read_at), run=self.terms)
        variables = {"PATH": f"{self.tools}:{os.environ['PATH']}", "TMPDIR": str(self.scratch)}
        variables |= {"TASK_INDEX": str(index), "TASK_COUNT": str(self.count), "TASK_ITEM": f"it {{index}} {index}"}
        variables |= launcher.job_variables(task, self.uid) | launcher.storage_variables(task, str(self.storage))
        return subprocess.Popen(
            [
                *self.shell,
                "-c",
                launcher.shell_text(task),
                "poolkeeper",
                *(command or ["sh", "-c", script]),
                *arguments,
            ],
            env=variables | (env or {}),
            cwd=self.folder,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    def run(self, script, *arguments, stdin=b"", **options):
        process = self.start(script, *arguments, **options)
        self.stdout, stderr = process.communicate(stdin)
        self.ending = read_log_tail([stderr], ())
        return process.returncode

    @property
    def stored(self):
        """Without the launcher's own folder."""
        return {path: text for path, text in files_in(self.storage).items() if not path.startswith(".poolkeeper/")}

    def kept(self, index=7):
        return files_in(self.storage / launcher.failed_folder("job", self.uid) / str(index))

    def replace_tool(self, name, script):
        if self.shell[0] == "busybox":
            pytest.skip("busybox's shell may run its own tools")
        (self.tools / name).write_text(f'#!/bin/sh\n{script}\nexec {shutil.which(name)} "$@"\n')
        (self.tools / name).chmod(0o755)
