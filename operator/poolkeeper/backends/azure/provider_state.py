"""The Azure backend's note in a job's ledger.

Azure counts a task's requeues from 0 each time that the task is added. The ledger goes on counting, so the note says
how many interruptions a task already had when it was last added. A task that it doesn't name had none.

The note also says on which terms the submitted tasks were sent. Queued tasks can be taken back safely only from a
disabled Batch job, which can't be enabled until its running tasks have ended. So when the terms change, the Batch job
is superseded by one of the next generation, and keeps only the tries that it is running.
"""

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

# What may be edited while a job runs, and is part of each task that was sent. It leaves out what is unset.
Terms = Mapping[str, Any]


@dataclass(frozen=True)
class Superseded:
    terms: dict[str, Any]
    tasks: Indexes


_INTERRUPTIONS, _TERMS, _GENERATION, _SUPERSEDED = "earlier_interruptions", "terms", "generation", "superseded"
_COUNTS_CODEC = TypeAdapter(dict[int, Indexes])
_SUPERSEDED_CODEC = TypeAdapter(dict[int, Superseded])
# A note never changes, and is read many times a pass. Each entry keeps what it was parsed from, so no id is used twice.
_parsed: dict[int, tuple[object, dict[int, Superseded]]] = {}
_MOST_PARSED = 1024


def earlier_interruptions(provider_state: ProviderState) -> Counts:
    return (
        Counts(_COUNTS_CODEC.validate_python(provider_state[_INTERRUPTIONS]))
        if _INTERRUPTIONS in provider_state
        else NO_COUNTS
    )


def generation(provider_state: ProviderState) -> int:
    """That of the Batch job that gets new tasks."""
    return int(provider_state.get(_GENERATION, 0))


def superseded(provider_state: ProviderState) -> dict[int, Superseded]:
    """By generation."""
    if _SUPERSEDED not in provider_state:
        return {}
    stored = provider_state[_SUPERSEDED]
    known = _parsed.get(id(stored))
    if known is None:
        if len(_parsed) >= _MOST_PARSED:
            _parsed.clear()
        known = _parsed[id(stored)] = (stored, _SUPERSEDED_CODEC.validate_python(stored))
    return dict(known[1])


def _terms(task: TaskSpec, storage: Storage | None) -> Terms:
    terms = {**task.base_request._asdict(), "timeout": task.timeout, "storage": storage and storage.url}
    return {name: value for name, value in terms.items() if value}


def _sent_on(snapshot: JobSnapshot, of_generation: int) -> Terms:
    """An earlier release noted no terms. It knew no storage, and allowed no edits."""
    if old := superseded(snapshot.provider_state).get(of_generation):
        return old.terms
    return snapshot.provider_state.get(_TERMS) or _terms(snapshot.task, None)


def was_sent_with_storage(snapshot: JobSnapshot, of_generation: int) -> bool:
    return "storage" in _sent_on(snapshot, of_generation)


def part(snapshot: JobSnapshot, of_generation: int) -> JobSnapshot:
    """The offer with only the submitted tasks of one Batch job, as they were sent."""
    if not snapshot.submitted:
        return snapshot
    old, terms, task = superseded(snapshot.provider_state), _sent_on(snapshot, of_generation), snapshot.task
    request = Resources(terms.get("cpu", 0), terms.get("memory", 0), terms.get("gpu", 0))
    if request != task.base_request or terms.get("timeout") != task.timeout:
        snapshot = snapshot._replace(task=replace(task, base_request=request, timeout=terms.get("timeout")))
    if of_generation != generation(snapshot.provider_state):
        tasks = old[of_generation].tasks if of_generation in old else NO_INDEXES
        return snapshot._replace(submitted=frozen(BitMap(snapshot.submitted) & tasks))
    if old:
        return snapshot._replace(
            submitted=frozen(BitMap(snapshot.submitted).difference(*(o.tasks for o in old.values())))
        )
    return snapshot


def parts(snapshot: JobSnapshot) -> list[JobSnapshot]:
    return [
        part(snapshot, each) for each in (*superseded(snapshot.provider_state), generation(snapshot.provider_state))
    ]


def after_adding(snapshot: JobSnapshot, tasks: AbstractBitMap, storage: Storage | None) -> ProviderState:
    kept = earlier_interruptions(snapshot.provider_state)
    by_count = {}
    for count in sorted({*kept.by_count, *snapshot.tries.interruptions.by_count}):
        if indexes := kept.having(count, snapshot.submitted) | snapshot.tries.interruptions.having(count, tasks):
            by_count[count] = BitMap(indexes)
    counts = _COUNTS_CODEC.dump_python(by_count, mode="json") if by_count else None
    old = {
        number: replace(each, tasks=each.tasks & snapshot.submitted)
        for number, each in superseded(snapshot.provider_state).items()
    }
    return _changed(snapshot.provider_state, old, {_INTERRUPTIONS: counts, _TERMS: _terms(snapshot.task, storage)})


def after_edit(snapshot: JobSnapshot, storage: Storage | None, sheds_queue: bool = False) -> ProviderState | None:
    """None unless the note must change before more tasks are added."""
    if not snapshot.submitted:
        return None
    if snapshot.provider_state.get(_TERMS) == (wanted := _terms(snapshot.task, storage)) and not sheds_queue:
        return None
    current, old = generation(snapshot.provider_state), superseded(snapshot.provider_state)
    sent_on, tasks = _sent_on(snapshot, current), part(snapshot, current).submitted
    if tasks and (sent_on != wanted or sheds_queue):
        old[current] = Superseded(dict(sent_on), BitMap(tasks))
        current += 1
    return _changed(snapshot.provider_state, old, {_TERMS: wanted, _GENERATION: current})


def without(provider_state: ProviderState, of_generation: int) -> ProviderState:
    """Once a superseded Batch job has ended."""
    return _changed(
        provider_state,
        {number: each for number, each in superseded(provider_state).items() if number != of_generation},
        {},
    )


def _changed(provider_state: ProviderState, old: dict[int, Superseded], fields: ProviderState) -> ProviderState:
    stored = _SUPERSEDED_CODEC.dump_python(old, mode="json") if old else None
    return {
        name: value for name, value in {**provider_state, **fields, _SUPERSEDED: stored, "version": 1}.items() if value
    }
