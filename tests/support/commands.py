"""Runs `poolkeeper submit` in the test's own process, which is much quicker than starting another."""

import shlex

from poolkeeper.cli.submit import submit
from poolkeeper.cli.submitting import Request


async def submit_here(kube, arguments):
    flags = submit.make_context("submit", shlex.split(arguments)).params
    async with kube.client() as client:
        return await Request(flags | {"sheet": next(iter(flags["sheet"]), None)}).send(client, None)
