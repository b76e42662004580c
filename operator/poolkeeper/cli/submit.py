"""`poolkeeper submit`."""

import contextlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from poolkeeper.cli.connecting import complete_job, complete_pool, kubectl_flags, run_connected
from poolkeeper.cli.list_flags import ListFlagsCommand
from poolkeeper.cli.queue_flags import DURATION, queue_flags
from poolkeeper.cli.task_flags import task_flags, timeout_flag

_after = partial(click.option, multiple=True, metavar="JOB...", shell_complete=complete_job)


@click.command(cls=ListFlagsCommand)
@click.argument("name", required=False, metavar="NAME")
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option(
    "--script",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run this sbatch script, with the words after -- as its arguments. NAME may then be left out.",
)
@click.option("--array", metavar="IDS", help="A task for each SLURM_ARRAY_TASK_ID, such as 1-100:2%10.")
@click.option("--chdir", metavar="POOL:PATH", help="Start tasks in this folder of the pool's storage.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Override an #SBATCH line, as in --sbatch=--ntasks=1.")
@click.option("--skip-modules", is_flag=True, help="The script's programs are on the PATH without `module load`.")
@click.option(
    "--pool",
    multiple=True,
    metavar="POOL...",
    shell_complete=complete_pool,
    help="The ElasticPool to run in. With several, work goes where it is cheapest, and else in this order. "
    "Default: the namespace's only pool.",
)
@click.option("--count", type=click.IntRange(min=1), help="So many tasks. Default: 1, or those of --after-each.")
@click.option(
    "--sheet",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="A task for each row of this file; - reads standard input.",
)
@click.option(
    "--format",
    "sheet_format",
    type=click.Choice(["Lines", "CSV", "TSV"], case_sensitive=False),
    help="Of the sheet. Default: by its name, and else Lines.",
)
@click.option(
    "--header/--no-header",
    default=None,
    help="Whether the sheet's first row names its columns. Without, they are TASK_ITEM_1, TASK_ITEM_2 and so on.",
)
@click.option("--keep-all-rows", is_flag=True, help="Run every row of the sheet, even comments and totals.")
@click.option("--matrix", multiple=True, metavar="NAME=A,B...", help="A task for each combination of values.")
@click.option(
    "--files",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH...",
    help="Scripts and folders for each task's working directory. A folder alone stands for its contents. "
    "Hidden files and what git ignores are left out, unless they are named.",
)
@click.option("--outputs", metavar="DIR", help="The folder of the pool's storage that gets what is in $TASK_OUTPUT.")
@click.option("--env", "-e", multiple=True, metavar="NAME=VALUE...", help="A variable for every task.")
@click.option(
    "--env-from-secret", multiple=True, metavar="NAME=SECRET:KEY...", help="A variable whose value is in a Secret."
)
@click.option(
    "--volume",
    multiple=True,
    metavar="SOURCE:/PATH[:ro]...",
    help="Mount gs://BUCKET/DIR, nfs://SERVER/DIR, an Azure pool's mount by its name, or ./DIR on a local pool.",
)
@_after("--after", help="Start when those jobs have succeeded.")
@_after("--after-any", help="Start when those jobs have ended, either way.")
@_after("--after-each", help="Start each task when their tasks of the same index have succeeded.")
@task_flags
@queue_flags
@click.option("--checkpoint-every", type=DURATION, help="Tasks save their state in $TASK_CHECKPOINT this often.")
@click.option("--replace", is_flag=True, help="First delete your job of this name, and end its tasks.")
@click.option("--parsable", is_flag=True, help="Print only the job's name to standard output.")
@click.option("--wait", is_flag=True, help="Follow it until it ends. Exit 1 if it fails.")
@timeout_flag
@click.option("--dry-run", is_flag=True, help="Print the YAML and an estimate, and create nothing.")
@kubectl_flags
def submit(namespace: str | None, context: str | None, kubeconfig: str | None, **flags: Any) -> None:
    """Create an ArrayJob from a command or an sbatch script, with ConfigMaps for its sheet and files.

    \b
    poolkeeper submit qc --pool lab --sheet samples.csv --files qc.sh \\
        --outputs qc --memory 4G --wait -- ./qc.sh
    poolkeeper submit --script run.sbatch
    """
    from poolkeeper.api.conditions import Problem
    from poolkeeper.cli.submitting import Request, print_estimate

    if len(flags["sheet"]) > 1:
        raise click.UsageError("a job has one sheet; join them, or submit a job for each")
    if not (flags["script"] or (flags["name"] and flags["command"])):
        raise click.UsageError("give a job's name and then -- COMMAND, or give --script")
    request = Request(flags | {"sheet": next(iter(flags["sheet"]), None)})
    if flags["dry_run"] and not request.needs_cluster:
        submission = request.print_dry_run(namespace)
        # This dry run needs no cluster, so it gives an estimate only if it can reach one.
        with contextlib.suppress(Problem):
            run_connected(partial(print_estimate, submission=submission), namespace, context, kubeconfig)
    else:
        sys.exit(run_connected(partial(request.send, stated_namespace=namespace), namespace, context, kubeconfig))
