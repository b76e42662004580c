"""`poolkeeper formula render`."""

from pathlib import Path

import click

from poolkeeper.formula import FormulaError, check
from poolkeeper.formula.generate import HOLD_SIZE, generate


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--pool", "chosen", metavar="NAME", help="Which pool, if the file has several.")
def render(file: Path, chosen: str | None) -> None:
    """Print the formula that an ElasticPool manifest gives its Azure pool.

    While there is work, the operator adds its own figures to it, which lapse.
    """
    # Slow to import, and the other formula commands don't need them.
    from poolkeeper.api.conditions import Problem
    from poolkeeper.backends.azure.pool_body import slots_per_node
    from poolkeeper.backends.azure.provider import AzureProvider
    from poolkeeper.cli.manifests import read_manifests
    from poolkeeper.planning.stepwise import RuleTable

    pools = {name: spec for name, spec in read_manifests([file]).pools.items() if spec.azure and chosen in (None, name)}
    if len(pools) > 1:
        raise click.ClickException(f"{file}: choose one of {', '.join(pools)} with --pool")
    if not pools:
        raise click.ClickException(f"{file}: no ElasticPool {f'{chosen} ' if chosen else ''}with spec.azure")
    (spec,) = pools.values()
    assert spec.azure
    try:
        text = spec.scaling.formula or generate(
            spec, slots_per_node(spec.azure, AzureProvider().named_node(spec).cores)
        )
        RuleTable(spec.scaling.stepwise or []).check()
        check(text)
    except FormulaError as error:
        raise click.ClickException(f"{file}: spec.scaling.formula: {error}") from None
    except Problem as problem:
        raise click.ClickException(f"{file}: {problem}") from None
    click.echo((HOLD_SIZE if spec.scaling.mode == "Paused" else text).rstrip("\n"))
