"""What would take too many tasks to show with a cluster."""

import asyncio
import contextlib
import queue
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from snakemake_interface_common.exceptions import WorkflowError

from poolkeeper.api.conditions import Reason
from poolkeeper.client import JobView, Problem, TryList
from poolkeeper.client.submission import prepare
from poolkeeper.controller.inputs import MAX_ITEMS_BYTES
from snakemake_executor_plugin_poolkeeper import arrays, dispatcher
from snakemake_executor_plugin_poolkeeper.following import Follower
from snakemake_executor_plugin_poolkeeper.tasks import Kind, Task
from tests.snakemake.support import site

KIND = Kind("rule", None, "say() { echo ${#1}; }\n", {})


@pytest.mark.parametrize(("count", "length", "parts"), [(1000, 200, 1), (600, 4000, 3), (300, 5000, 4)])
def test_without_a_shared_folder_scripts_are_split_within_the_limits(count, length, parts, tmp_path):
    tasks = [Task(None, KIND, f"n={n}", f"say {'x' * length}") for n in range(count)]
    packed = [arrays.with_own_scripts(part) for part in arrays.split(tasks, is_shared=False)]
    assert len(packed) == parts
    assert [task for array in packed for task in array.tasks] == tasks
    for array in packed:
        prepare("job", {"pool": "lab", "items": array.items, "command": ["sh", "-c", array.command]}, files=array.files)
        assert len(repr(array.items)) <= MAX_ITEMS_BYTES
    for name, content in array.files.items():
        (tmp_path / name).write_bytes(content)
    env = {"TASK_INDEX": "1", "TASK_ITEM": array.items[1]}
    assert subprocess.check_output(["/bin/sh", "-c", array.command], env=env, cwd=tmp_path) == b"%d\n" % length


async def test_tasks_beyond_a_cut_list_of_indexes_are_found_in_the_records():
    status = {"succeededIndexes": "0,...", "indexesTruncated": True}

    async def watch(name):
        yield JobView({"metadata": {"name": name, "uid": "1", "generation": 1}, "spec": {}, "status": status})

    async def tries(name):
        outcomes = {1: "Succeeded", 2: "Interrupted"}
        return TryList([SimpleNamespace(task=n, outcome=each, failed=False) for n, each in outcomes.items()], "")

    succeeded, failed = [], []
    verdicts = SimpleNamespace(succeeded=succeeded.append, failed=lambda index, why: failed.append(index))
    client = SimpleNamespace(watch=watch, tries=tries, namespace="default")
    await Follower(client, "job", 3, verdicts, asyncio.Semaphore(), str).follow(list)
    assert (succeeded, failed) == ([0, 1], [2])


def test_a_failed_submit_is_reported_even_if_its_cancel_fails_too(monkeypatch):
    client = SimpleNamespace(
        namespace="lab",
        submit=AsyncMock(side_effect=Problem(Reason.KUBERNETES_UNAVAILABLE, "the webhook timed out")),
        job=AsyncMock(side_effect=Problem(Reason.KUBERNETES_UNAVAILABLE, "connection refused")),
    )
    run = Mock(id="run")
    monkeypatch.setattr(dispatcher, "connect", lambda *_: contextlib.nullcontext(client))
    monkeypatch.setattr(dispatcher, "Run", lambda *_: run)
    faults = queue.Queue()
    workflow = Mock()
    workflow.executor_settings.gather = 0
    workflow.storage_settings.assume_common_workdir = False
    workflow.scheduler.executor_error_callback = faults.put
    needs = Mock()
    needs.spec = {}
    executor = Mock()
    with contextlib.closing(dispatcher.Dispatcher(workflow, executor, Mock(), str)) as dispatching:
        dispatching.add([Task(None, Kind("rule", needs, "", {}), "n=0", "true")])
        fault = faults.get(timeout=60)
    assert isinstance(fault, WorkflowError)
    assert "could not be submitted: the webhook timed out" in str(fault)
    assert "may still run: connection refused" in str(fault)
    # The job may exist, so Snakemake must not retry its task, and the next run must look for it.
    executor.report_job_error.assert_not_called()
    run.close.assert_called_once_with(all_ended=False)


def test_a_cloud_pool_shares_only_what_is_in_its_storage(tmp_path):
    storage = {"url": "gs://bucket"}
    with pytest.raises(WorkflowError, match="say where this machine has it with --poolkeeper-mount"):
        site("google", shares_files=True, storage=storage)
    mounted = site("google", str(tmp_path), shares_files=True, storage=storage)
    assert mounted.shell_word(tmp_path / "a b") == "\"$TASK_STORAGE\"/'a b'"
    with pytest.raises(WorkflowError, match="not in the pool's storage"):
        mounted.shell_word(tmp_path.parent)


def test_snakemakes_that_use_another_executor_import_no_client():
    code = "import snakemake.cli, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "snakemake_executor_plugin_poolkeeper" in modules
    assert "poolkeeper" not in modules
