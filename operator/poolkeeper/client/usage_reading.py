"""Reads the BatchUsages of one namespace, or of all that the user may read."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, NOT_FOUND, ApiError
from poolkeeper.client import namespaces
from poolkeeper.client.session import Session
from poolkeeper.controller.cluster import Body
from poolkeeper.kube.listing import list_objects

_RESOURCE = f"{names.PLURALS[names.USAGE_KIND]}.{names.GROUP}"
_ASK_FOR_RIGHTS = f"ask an admin for the RBAC verb list on {_RESOURCE}, which each of the chart's user roles has"
# A request's timeout runs while it waits for a socket, so they are not all sent at once.
_CONCURRENT_LISTS = 8
_MAX_NAMED = 20


class StoredUsage(NamedTuple):
    """BatchUsages by namespace. `gap` says which namespaces were read, if not all that were asked for."""

    bodies: dict[str, list[Body]]
    gap: str | None = None


async def read_namespace(session: Session) -> StoredUsage:
    bodies = await _list_if_allowed(session, session.namespace)
    if bodies is None:
        raise _forbidden([session.namespace])
    return StoredUsage({session.namespace: bodies})


async def read_all_namespaces(session: Session) -> StoredUsage:
    bodies = await _list_if_allowed(session, None)
    if bodies is None:
        return await _read_each_namespace(session)
    by_namespace = defaultdict(list)
    for body in bodies:
        by_namespace[body["metadata"]["namespace"]].append(body)
    return StoredUsage(by_namespace)


async def _read_each_namespace(session: Session) -> StoredUsage:
    listed = await namespaces.in_cluster(session)
    tried = listed or namespaces.in_kubeconfig(session)
    turns = asyncio.Semaphore(_CONCURRENT_LISTS)

    async def read(namespace: str) -> list[Body] | None:
        async with turns:
            return await _list_if_allowed(session, namespace)

    # Every request ends before an error is raised, so that none outlives the connection.
    answers = await asyncio.gather(*map(read, tried), return_exceptions=True)
    readable = {}
    for namespace, answer in zip(tried, answers, strict=True):
        if isinstance(answer, BaseException):
            raise answer
        if answer is not None:
            readable[namespace] = answer
    if not readable:
        raise _forbidden(tried)
    forbidden = [namespace for namespace in tried if namespace not in readable]
    if listed and not forbidden:
        return StoredUsage(readable)
    gap = f"This covers only {_named(list(readable))}."
    if forbidden:
        gap += f" You may not read usage in {_named(forbidden)}."
    if not listed:
        gap += " You may not list namespaces, so only the present one and those of your kubeconfig were tried."
    return StoredUsage(readable, gap)


async def _list_if_allowed(session: Session, namespace: str | None) -> list[Body] | None:
    try:
        return [body async for body in list_objects(session.connection, names.USAGE_KIND, namespace)]
    except ApiError as error:
        if error.status == FORBIDDEN:
            return None
        if error.status == NOT_FOUND:
            advice = "ask an admin to upgrade poolkeeper's Helm chart, or to apply its CRDs and upgrade the operator"
            message = f"this cluster keeps no usage, since it lacks the CRD {_RESOURCE}; {advice}"
            raise Problem(Reason.INPUT_NOT_FOUND, message) from None
        raise


def _forbidden(tried: list[str]) -> Problem:
    return Problem(Reason.INVALID_CREDENTIALS, f"you may not read usage in {_named(tried)}; {_ASK_FOR_RIGHTS}")


def _named(found: list[str]) -> str:
    if len(found) == 1:
        return f"namespace {found[0]}"
    text = f"namespaces {', '.join(found[:_MAX_NAMED])}"
    if len(found) > _MAX_NAMED:
        text += f" and {len(found) - _MAX_NAMED} more"
    return text
