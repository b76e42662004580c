"""`poolkeeper run`."""

import asyncio
import gc
from collections.abc import Iterator
from typing import Any

import click
from pydantic import ValidationError

from poolkeeper.cli import logging
from poolkeeper.kube.operator import run_operator
from poolkeeper.settings import Settings

# With Python's 700, what one pass allocates lives through enough collections to set off a full one, over every job.
_GC_THRESHOLD = 10_000


def _flag(field: object) -> str:
    return "--" + str(field).replace("_", "-")


def _options() -> Iterator[click.Option]:
    for name, field in Settings.model_fields.items():
        description = " ".join((field.description or "").split())
        if field.annotation is bool:
            yield click.Option([f"{_flag(name)}/{_flag(f'no_{name}')}"], default=None, help=description)
        else:
            if field.default:
                description += f"  [{field.default}]"
            yield click.Option([_flag(name)], help=description)


@click.command(params=list(_options()))
def run(**given: Any) -> None:
    """Run the operator, against the current kubeconfig or in a cluster.

    Each flag is also a variable: --allow-local is POOLKEEPER_ALLOW_LOCAL.
    """
    try:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise click.ClickException(f"{_flag(problem['loc'][0])}: {problem['msg']}, not {problem['input']!r}") from None
    logging.configure(settings)
    tune_garbage_collector()
    asyncio.run(run_operator(settings))


def tune_garbage_collector() -> None:
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
