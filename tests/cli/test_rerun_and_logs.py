"""Which tasks and inputs `rerun` and `logs` choose, with no cluster."""

import base64
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import click
import pytest
from pyroaring import BitMap

from poolkeeper.backends.kube_api import FORBIDDEN, ApiError
from poolkeeper.cli import rerunning, task_output
from poolkeeper.cli.reloading import LocalEdits
from poolkeeper.client import JobView, TryList, history
from poolkeeper.jobs import migrations
from tests.support.builders import end, make_job, take

SHEET = {"itemsFrom": {"configMap": "sheet", "key": "samples.csv"}}
FILES = {"files": {"configMap": "files"}}
CLIENT = SimpleNamespace(
    access=SimpleNamespace(cluster=None, namespace="lab"), tries=AsyncMock(return_value=TryList([], ""))
)


def job_view(spec, **status):
    return JobView({"metadata": {"name": "qc", "uid": "uid", "generation": 1}, "spec": spec, "status": status})


@pytest.mark.parametrize(("spec", "missing"), [(SHEET, "files"), (FILES, "sheet")])
def test_a_reload_of_both_sheet_and_files_names_the_one_that_the_job_lacks(spec, missing):
    with pytest.raises(click.UsageError, match=f"has no {missing} to replace"):
        LocalEdits(job_view(spec), Path("samples.csv"), [Path("qc.sh")], ["./qc.sh"])


async def test_a_rerun_by_item_says_that_the_sheet_is_unreadable_even_if_no_item_is_known(monkeypatch):
    monkeypatch.setattr(history, "pinned_rows", AsyncMock(side_effect=ApiError(FORBIDDEN, "forbidden")))
    with pytest.raises(click.ClickException, match="you may not read the sheet of job qc"):
        await rerunning._chosen_tasks(CLIENT, job_view(SHEET, total=3), [], ["liver"])


def test_a_rerun_is_an_error_if_it_failed_at_once_but_not_if_a_quick_task_did():
    def report(reason):
        failed = {"type": "Failed", "status": "True", "reason": reason, "message": "why"}
        failed |= {"lastTransitionTime": "2026-01-01T00:00:00Z", "observedGeneration": 1}
        rerunning._report(job_view({"count": 1}, total=1, conditions=[failed]), BitMap([0]), [])

    report("TasksFailed")
    with pytest.raises(click.ClickException, match="the rerun has failed at once: why"):
        report("InvalidSpec")


async def test_logs_shows_the_successes_beyond_a_truncated_list_of_indexes():
    job = make_job(3)
    for task in take(job, 3):
        end(job, task)
    ledger = base64.b64encode(migrations.encode(job.ledger)).decode()
    view = job_view({"count": 3}, succeeded=3, succeededIndexes="0,...", indexesTruncated=True, ledger=ledger)
    assert await task_output._tasks_to_show(CLIENT, view, failed=False) == [0, 1, 2]
