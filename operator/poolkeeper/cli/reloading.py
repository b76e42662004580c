"""Uploads a locally changed sheet and files before a reload, and restores the old ones if the rerun is refused."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import click
from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import ItemsFrom
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.cli import local_files
from poolkeeper.cli.local_files import Sources
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, JobView, creation, history
from poolkeeper.client.pipeline import SheetRef
from poolkeeper.client.submission import config_map_values
from poolkeeper.jobs import sheet_changes
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.sheets import SheetOptions, read_sheet
from poolkeeper.sbatch import job as sbatch


def warn_of_changes(job: JobView) -> None:
    sources = Sources.recall(job.original_uid)
    with contextlib.suppress(OSError, Problem, click.ClickException):
        if sources.have_changed():
            click.echo(
                "Warning: the job's sheet or files have changed on this machine; "
                "without --reload, the rerun uses the old ones",
                err=True,
            )


async def _sbatch_files(client: Client, config_map: str) -> dict[str, bytes]:
    """The files that `submit` added to run an sbatch script, which a reload must keep."""
    data = await client.access.cluster.read_config_map(client.namespace, config_map)
    prefix = f"{sbatch.OWN_FOLDER}.."
    values = data.values if data else {}
    return {key.replace("..", "/"): content for key, content in values.items() if key.startswith(prefix)}


class LocalEdits:
    """The job's sheet and files as they are on this machine. Each is None if it hasn't changed since it was sent."""

    def __init__(self, job: JobView, sheet_path: Path | None, file_paths: Sequence[Path], command: Sequence[str]):
        if sheet_path and "itemsFrom" not in job.spec:
            raise click.UsageError(f"job {job.name} has no sheet to replace")
        if file_paths and "files" not in job.spec:
            raise click.UsageError(f"job {job.name} has no files to replace")
        self._job = job
        self._sources = Sources.recall(job.original_uid)
        sources = self._sources
        if sheet_path:
            sources.sheet = os.path.abspath(sheet_path)
            sources.sheet_digest = ""
        if file_paths:
            sources.layout = local_files.lay_out(file_paths, command)
            sources.files_digest = ""
        try:
            self.sheet = sources.changed_sheet()
            self.files = sources.changed_files()
        except FileNotFoundError as error:
            advice = "name its new place with --sheet or --files"
            raise click.ClickException(f"{error.filename} has gone; {advice}") from None
        if self.sheet is not None:
            self._rows(self.sheet)

    def _rows(self, content: bytes) -> Items:
        source = ItemsFrom.model_validate(self._job.spec["itemsFrom"], extra="ignore")
        try:
            return read_sheet(content, SheetOptions.of(source))
        except Problem as problem:
            raise click.ClickException(printable(f"{self._sources.sheet or 'the sheet'}: {problem}")) from None

    async def require_successes_kept(self, client: Client, kept: AbstractBitMap) -> None:
        """Raises `Problem` if the new sheet changes the rows of tasks in `kept`, whose results must stay valid.

        The operator checks this too, but by then the job's command or image has been changed for good.
        """
        try:
            content = self.sheet or await SheetRef.of(self._job).read(client)
            old = await history.pinned_rows(client.access, self._job)
        except Problem:
            return
        if content:
            new = self._rows(content)
            try:
                sheet_changes.require_successes_kept(sheet_changes.compare(old, new), old, new, kept)
            except Problem as problem:
                raise Problem(problem.cause.reason, f"nothing was rerun: {problem}") from None

    @contextlib.asynccontextmanager
    async def sent(self, client: Client, stages: Sequence[JobView]) -> AsyncIterator[None]:
        """Uploads the changes, and restores the ConfigMaps if the block is refused.

        The sheet also goes to the ConfigMaps of `stages`, where the operator looks for it.
        """
        earlier: dict[str, Mapping[str, bytes]] = {}

        async def send(name: str, values: Mapping[str, bytes], keep_others: bool) -> None:
            if data := await client.access.cluster.read_config_map(client.namespace, name):
                earlier.setdefault(name, data.values)
            await creation.update_config_map(client.access, name, values, keep_others)

        try:
            if self.files is not None:
                name = self._job.spec["files"]["configMap"]
                files = await _sbatch_files(client, name) | self.files
                await send(name, config_map_values(files), keep_others=False)
            if self.sheet is not None:
                for sheet_ref in set(map(SheetRef.of, (self._job, *stages))):
                    await send(sheet_ref.config_map, {sheet_ref.key: self.sheet}, keep_others=True)
            yield
        except Problem as problem:
            # If the API server or the operator gave no answer, the rerun may yet start with the new contents.
            if isinstance(problem, ApiError) or problem.cause.reason is not Reason.KUBERNETES_UNAVAILABLE:
                for name, values in earlier.items():
                    await creation.update_config_map(client.access, name, values, keep_others=False)
            raise
        self._sources.remember(self._job.original_uid, self.sheet, self.files)
        if self.files is not None:
            paths = filter(None, (self._sources.script, *self._sources.layout.values()))
            click.echo(printable(f"Sent {', '.join(paths)}"))
        if self.sheet is not None:
            click.echo(printable(f"Sent {self._sources.sheet}"))
