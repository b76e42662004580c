"""`poolkeeper sandbox`."""

import asyncio
import shlex
from pathlib import Path

import click

from poolkeeper.cli.interrupts import run_until_interrupted


@click.command()
@click.option("--dir", "folder", required=True, type=click.Path(file_okay=False, path_type=Path), help="For its files.")
@click.option("--no-operator", is_flag=True, help="Leave it to you to start the operator.")
@click.option("--containers", is_flag=True, help="Run the clouds' tasks in their images, with podman or docker.")
def sandbox(folder: Path, no_operator: bool, containers: bool) -> None:
    """Run a Kubernetes API server, both cloud emulators and the operator on loopback, until Ctrl-C.

    DIR/env appears when all is ready. Source it, and kubectl talks to the sandbox. Tasks run on this machine.
    """
    run_until_interrupted(_serve(folder, not no_operator, containers))


async def _serve(folder: Path, with_operator: bool, containers: bool) -> None:
    # These imports take a while, and --help needs none of them.
    from poolkeeper.backends.local.engine import ContainerError
    from poolkeeper.sandbox.containers import Engine
    from poolkeeper.sandbox.sandbox import open_sandbox

    try:
        engine = await Engine.find() if containers else None
    except ContainerError as error:
        raise click.ClickException(f"containers need podman or docker: {error}") from None
    async with open_sandbox(folder, click.echo, engine=engine) as box:
        services = box.control_plane.services
        operator = box.operator()
        try:
            if with_operator:
                await box.start_operator(operator)
                services = [*services, operator]
            click.echo(f"Ready. In another shell:\n  . {shlex.quote(str(box.write_env()))}")
            while True:
                await asyncio.sleep(1)
                for service in services:
                    service.check()
        finally:
            await operator.stop()
