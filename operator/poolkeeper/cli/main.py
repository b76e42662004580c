"""The `poolkeeper` command."""

import importlib
from typing import Any

import click
from click.shell_completion import CompletionItem

# Each command is in the module of its name. Importing them all would take seconds, so their one-line help is here.
COMMANDS = {
    "up": "Start poolkeeper on this machine, with no cluster.",
    "down": "Stop it again. Jobs and results are kept.",
    "submit": "Create an ArrayJob from a command or an sbatch script.",
    "list": "List jobs with their progress, time left and cost, or pools.",
    "status": "Show a job's progress, what it used, and what failed.",
    "tasks": "List a job's tries, with their time, memory and cost.",
    "logs": "Print the output of a job's tasks.",
    "cp": "Copy files to or from a pool's storage.",
    "ls": "List the files on a pool's storage.",
    "set": "Change a job's cap, deadline, priority or size.",
    "cancel": "End jobs, and keep their records and logs.",
    "rerun": "Run again what did not succeed, with any changes.",
    "delete": "Delete jobs with their records. Their results stay.",
    "pool": "Create, change, check or delete a pool.",
    "usage": "Sum core hours, cost and saving by owner, pool, run or month.",
    "tes": "Serve GA4GH TES, for Nextflow and WDL workflows.",
    "simulate": "Estimate a job's time and cost before it runs.",
    "formula": "Check, evaluate and render Azure autoscale formulas.",
    "orphans": "List or remove cloud objects that have lost their owner.",
    "completion": "Print the script that completes commands in your shell.",
    "sandbox": "Start an API server and emulated clouds on this machine.",
    "run": "Run the operator.",
}
# For each optional module, the extra that installs it.
_EXTRAS = {"matplotlib": "plot"}


class _LazyGroup(click.Group):
    """Imports a command only when it is used, and turns expected errors into one-line messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        defined = vars(importlib.import_module(f"poolkeeper.cli.{cmd_name}")).values()
        return next(value for value in defined if isinstance(value, click.Command) and value.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        found = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return found + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
            raise
        except ModuleNotFoundError as error:
            if error.name not in _EXTRAS:
                raise
            raise click.ClickException(
                f"this needs poolkeeper installed with its [{_EXTRAS[error.name]}] extra"
            ) from None
        except Exception as error:
            from poolkeeper.api.conditions import Problem

            if isinstance(error, Problem | OSError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="poolkeeper", prog_name="poolkeeper")
def main() -> None:
    """Finish array jobs on preemptible Azure Batch, Google Batch and local compute."""
