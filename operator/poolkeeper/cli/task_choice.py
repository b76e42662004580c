"""Finds the task that a user means by an item, or by a word that could be an index."""

import difflib
from collections.abc import Mapping
from itertools import islice

import click

from poolkeeper.client import Client, JobView, history

_MAX_LISTED = 10


def tasks_with(item: str, items: Mapping[int, str], job: JobView) -> list[int]:
    if matching := [index for index, candidate in items.items() if candidate == item]:
        return matching
    close_matches = difflib.get_close_matches(item, list(islice(items.values(), 10_000)))
    advice = f"; did you mean {' or '.join(map(repr, close_matches))}?" if close_matches else ""
    raise click.ClickException(f"job {job.name} has no item {item!r}{advice}")


def task_with(item: str, items: Mapping[int, str], job: JobView) -> int:
    first, *others = tasks_with(item, items, job)
    if others:
        indexes = ", ".join(map(str, [first, *others][:_MAX_LISTED]))
        raise click.ClickException(f"several tasks have the item {item!r}: {indexes}; name one with --index")
    return first


async def items_that_may_be_numbers(client: Client, job: JobView) -> Mapping[int, str]:
    """The job's items by index, or nothing for a matrix, whose items are never bare numbers."""
    return {} if "matrix" in job.spec else await history.items_of(client.access, job)


async def task_meant_by(word: str, client: Client, job: JobView) -> int:
    if not (word.isascii() and word.isdigit()):
        return task_with(word, await history.items_of(client.access, job), job)
    items = await items_that_may_be_numbers(client, job)
    index = int(word)
    if word not in items.values():
        return index
    could_be_an_index = word == str(index) and index in items
    if could_be_an_index and tasks_with(word, items, job) != [index]:
        raise click.UsageError(f"{word} is both an index and an item of job {job.name}; pass --index or --item")
    return task_with(word, items, job)
