"""Finds the namespaces to try for a user who may not read the whole cluster."""

import contextlib
import os
import re
from pathlib import Path

import yaml

from poolkeeper.backends.kube_api import FORBIDDEN, METADATA_LIST, ApiError
from poolkeeper.client.session import Session
from poolkeeper.kube import paging

_PAGE = 500
_NAMESPACE_NAME = re.compile(r"[a-z0-9-]{1,63}")


async def in_cluster(session: Session) -> list[str] | None:
    """None if the user may not list namespaces."""
    found = paging.items(session.connection, "/api/v1/namespaces", {}, METADATA_LIST, _PAGE)
    try:
        return sorted([body["metadata"]["name"] async for body in found])
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        return None


def in_kubeconfig(session: Session) -> list[str]:
    """The namespaces of all contexts, and the session's own, which is the only one that a pod knows."""
    found = {session.namespace}
    files = session.login.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    for file in filter(None, files.split(os.pathsep)):
        # kubectl, too, skips a listed file that doesn't exist.
        with contextlib.suppress(OSError):
            config = yaml.safe_load(Path(file).expanduser().read_bytes()) or {}
            for entry in config.get("contexts") or ():
                context = entry.get("context") or {}
                found.add(str(context.get("namespace") or "default"))
    return sorted(filter(_NAMESPACE_NAME.fullmatch, found))
