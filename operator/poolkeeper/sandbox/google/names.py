"""Parses resource names, in which a project may be given by its id or by its number."""

import re
import zlib
from typing import NamedTuple

from poolkeeper.sandbox.google.wire import RpcError


def project_number(project: str) -> str:
    return project if project.isdecimal() else str(10**11 + zlib.crc32(project.encode()))


class Location(NamedTuple):
    """A region of a project. The project is held as its number, so that both ways to name it compare equal."""

    project_number: str
    region: str


def parse_name(name: str, *collections: str) -> tuple[Location, list[str]]:
    """Split `projects/P/locations/R/<collection>/<id>/...` into its location and ids."""
    pattern = "projects/([a-z0-9.:-]+)/locations/([a-z0-9-]+)"
    pattern += "".join(f"/{collection}/([^/]+)" for collection in collections)
    match = re.fullmatch(pattern, name)
    if match is None:
        raise RpcError("INVALID_ARGUMENT", f"malformed resource name {name[:200]!r}")
    project, region, *ids = match.groups()
    return Location(project_number(project), region), ids
