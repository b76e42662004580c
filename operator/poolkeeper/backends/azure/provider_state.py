"""The state that the Azure backend keeps in a job's ledger.

Azure counts a task's requeues from 0 each time that the task is added. The ledger goes on counting, so the provider
state says how many interruptions a task already had when it was last added. A task that it doesn't name had none.

The provider state also holds the terms (resources, timeout and storage) with which the submitted tasks were sent.
Queued tasks can be taken back safely only from a disabled Batch job, which can't be enabled until its running tasks
have ended. So when the terms change, the Batch job is superseded by one of the next generation, and keeps only the
tries that it is running.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.storage import Storage
from poolkeeper.api.units import Resources
from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, Counts, Indexes, frozen
from poolkeeper.jobs.ledger import ProviderState
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.jobs.task import TaskSpec

# The settings that are sent with each task and may be edited while the job runs. Unset ones are left out.
Terms = Mapping[str, Any]


@dataclass(frozen=True)
class Superseded:
    """The terms and the tasks of a Batch job that gets no new tasks."""

    terms: dict[str, Any]
    tasks: Indexes


_INTERRUPTIONS = "earlier_interruptions"
_TERMS = "terms"
_GENERATION = "generation"
_SUPERSEDED = "superseded"
_COUNTS_CODEC = TypeAdapter(dict[int, Indexes])
_SUPERSEDED_CODEC = TypeAdapter(dict[int, Superseded])


def earlier_interruptions(provider_state: ProviderState) -> Counts:
    if _INTERRUPTIONS not in provider_state:
        return NO_COUNTS
    return Counts(_COUNTS_CODEC.validate_python(provider_state[_INTERRUPTIONS]))


def generation(provider_state: ProviderState) -> int:
    """Return the generation of the Batch job that gets new tasks."""
    return int(provider_state.get(_GENERATION, 0))


def superseded(provider_state: ProviderState) -> dict[int, Superseded]:
    """Return the superseded Batch jobs by generation, in a dict that the caller may change."""
    if _SUPERSEDED not in provider_state:
        return {}
    return dict(_parse_superseded(json.dumps(provider_state[_SUPERSEDED])))


@functools.lru_cache(maxsize=1024)
def _parse_superseded(text: str) -> dict[int, Superseded]:
    """This is cached because a job's provider state is read many times in each pass."""
    return _SUPERSEDED_CODEC.validate_python(json.loads(text))


def _terms(task: TaskSpec, storage: Storage | None) -> Terms:
    terms = {**task.base_request._asdict(), "timeout": task.timeout, "storage": storage and storage.url}
    return {name: value for name, value in terms.items() if value}


def _sent_on(snapshot: JobSnapshot, of_generation: int) -> Terms:
    """Return a Batch job's terms. An earlier release stored none: it knew no storage, and allowed no edits."""
    if old := superseded(snapshot.provider_state).get(of_generation):
        return old.terms
    return snapshot.provider_state.get(_TERMS) or _terms(snapshot.task, None)


def was_sent_with_storage(snapshot: JobSnapshot, of_generation: int) -> bool:
    return "storage" in _sent_on(snapshot, of_generation)


def for_generation(snapshot: JobSnapshot, of_generation: int) -> JobSnapshot:
    """Narrow the job's snapshot to the submitted tasks of one Batch job, with the terms that they were sent with."""
    if not snapshot.submitted:
        return snapshot
    old = superseded(snapshot.provider_state)
    terms = _sent_on(snapshot, of_generation)
    task = snapshot.task
    request = Resources(terms.get("cpu", 0), terms.get("memory", 0), terms.get("gpu", 0))
    if request != task.base_request or terms.get("timeout") != task.timeout:
        snapshot = snapshot._replace(task=replace(task, base_request=request, timeout=terms.get("timeout")))
    if of_generation != generation(snapshot.provider_state):
        tasks = old[of_generation].tasks if of_generation in old else NO_INDEXES
        return snapshot._replace(submitted=frozen(BitMap(snapshot.submitted) & tasks))
    if old:
        current_tasks = BitMap(snapshot.submitted).difference(*(batch_job.tasks for batch_job in old.values()))
        return snapshot._replace(submitted=frozen(current_tasks))
    return snapshot


def split_by_generation(snapshot: JobSnapshot) -> list[JobSnapshot]:
    numbers = (*superseded(snapshot.provider_state), generation(snapshot.provider_state))
    return [for_generation(snapshot, number) for number in numbers]


def after_adding(snapshot: JobSnapshot, tasks: AbstractBitMap, storage: Storage | None) -> ProviderState:
    """Return the provider state to store with an assignment of these tasks."""
    kept = earlier_interruptions(snapshot.provider_state)
    by_count = {}
    for count in sorted({*kept.by_count, *snapshot.tries.interruptions.by_count}):
        if indexes := kept.having(count, snapshot.submitted) | snapshot.tries.interruptions.having(count, tasks):
            by_count[count] = BitMap(indexes)
    counts = _COUNTS_CODEC.dump_python(by_count, mode="json") if by_count else None
    old = {
        number: replace(batch_job, tasks=batch_job.tasks & snapshot.submitted)
        for number, batch_job in superseded(snapshot.provider_state).items()
    }
    return _changed(snapshot.provider_state, old, {_INTERRUPTIONS: counts, _TERMS: _terms(snapshot.task, storage)})


def after_edit(snapshot: JobSnapshot, storage: Storage | None, sheds_queue: bool = False) -> ProviderState | None:
    """Return the new provider state if it must change before more tasks are added, and otherwise None."""
    if not snapshot.submitted:
        return None
    wanted = _terms(snapshot.task, storage)
    if snapshot.provider_state.get(_TERMS) == wanted and not sheds_queue:
        return None
    current = generation(snapshot.provider_state)
    old = superseded(snapshot.provider_state)
    sent_on = _sent_on(snapshot, current)
    tasks = for_generation(snapshot, current).submitted
    if tasks and (sent_on != wanted or sheds_queue):
        old[current] = Superseded(dict(sent_on), BitMap(tasks))
        current += 1
    return _changed(snapshot.provider_state, old, {_TERMS: wanted, _GENERATION: current})


def without(provider_state: ProviderState, of_generation: int) -> ProviderState:
    """Return the provider state without a superseded Batch job that has ended."""
    remaining = superseded(provider_state)
    remaining.pop(of_generation, None)
    return _changed(provider_state, remaining, {})


def _changed(provider_state: ProviderState, old: dict[int, Superseded], fields: ProviderState) -> ProviderState:
    stored = _SUPERSEDED_CODEC.dump_python(old, mode="json") if old else None
    merged = {**provider_state, **fields, _SUPERSEDED: stored, "version": 1}
    return {name: value for name, value in merged.items() if value}
