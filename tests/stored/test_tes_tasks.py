"""The TES server's tasks, as format 1 stores them."""

import contextlib
import sqlite3
from pathlib import Path

from poolkeeper.tes.database import open_task_database
from poolkeeper.tes.job_template import JobTemplate
from poolkeeper.tes.views import task_in_view


async def test_format_1_is_still_read(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasks.sqlite")) as connection:
        connection.executescript(Path(__file__).with_name("tes-tasks-1.sql").read_text())
    async with open_task_database(tmp_path) as database:
        failed = task_in_view(await database.get("failed", whole=True), "FULL")
        assert (failed["state"], failed["name"], failed["logs"][0]["logs"]) == (
            "EXECUTOR_ERROR",
            "align",
            [{"exit_code": 3}],
        )
        (job,) = await database.open_jobs()
        assert JobTemplate.from_json(job.template) == JobTemplate("ubuntu", 2, 1024, 0, ("/work",), ("lab",), "run", 5)
        assert await database.states_in(job.name) == ["EXECUTOR_ERROR", "QUEUED"]
        assert await database.ungathered() == [("waiting", job.template)]
