"""Connects commands to a cluster: kubectl's flags, the client, and shell completion of jobs and pools."""

import functools
import gc
import importlib.util
import re
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from poolkeeper.api import names

if TYPE_CHECKING:
    from poolkeeper.client import Client

T = TypeVar("T")


def check_name(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"[a-z0-9-]{1,63}", value):
        raise click.BadParameter("takes up to 63 lower-case letters, digits and dashes")
    return value


def as_run_label(_context: click.Context, _option: click.Parameter, run: str | None) -> str | None:
    """Takes a run's label, or the name that its tasks gave the TES server."""
    if run is None or re.fullmatch(names.LABEL_VALUE, run):
        return run
    if not run:
        raise click.BadParameter("give the run's name; usage --by run lists the runs")
    from poolkeeper.tes.job_template import run_label

    return run_label(run)


def _skip_unused_imports() -> None:
    """The Kubernetes client's packages import all their parts, which takes a third of a second. We use two parts.

    A package that is registered without running its `__init__` still imports any part on demand.
    """
    for name in ("kubernetes", "kubernetes.aio"):
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)


def run_connected(
    work: Callable[[Any], Awaitable[T]], namespace: str | None, context: str | None, kubeconfig: str | None
) -> T:
    # The client is imported late, so that --help is quick. Garbage collection would make the import a tenth slower.
    gc.disable()
    _skip_unused_imports()
    import asyncio

    from poolkeeper.client import connect

    gc.freeze()
    gc.enable()

    async def connected() -> T:
        async with connect(namespace, context, kubeconfig) as client:
            return await work(client)

    return asyncio.run(connected())


def _completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        from poolkeeper.api.conditions import Problem

        async def matching(client: "Client") -> list[str]:
            found = client.access.cluster.list_metadata(kind, client.namespace)
            return [metadata["name"] async for metadata in found if metadata["name"].startswith(typed)]

        try:
            return run_connected(matching, *map(ctx.params.get, ("namespace", "context", "kubeconfig")))
        except Problem:
            return []

    return complete


complete_job = _completer(names.JOB_KIND)
complete_pool = _completer(names.POOL_KIND)
job_argument = click.argument("name", metavar="JOB", shell_complete=complete_job)


def kubectl_flags(command: Callable[..., None]) -> Callable[..., None]:
    file = click.Path(dir_okay=False, exists=True)
    for flag in (
        click.option("--kubeconfig", type=file, help="Default: as for kubectl."),
        click.option("--context", help="The kubeconfig's context to use."),
        click.option("-n", "--namespace", callback=check_name, help="Default: that of the kubeconfig's context."),
    ):
        command = flag(command)
    return command


def with_client(command: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Runs an async command with a `Client` as its first argument. The command's return value is the exit status."""

    @kubectl_flags
    @functools.wraps(command)
    def run(namespace: str | None, context: str | None, kubeconfig: str | None, **options: Any) -> None:
        sys.exit(run_connected(functools.partial(command, **options), namespace, context, kubeconfig))

    return run
