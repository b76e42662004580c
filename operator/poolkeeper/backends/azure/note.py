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
from poolkeeper.jobs.ledger import Note
from poolkeeper.jobs.offer import Offer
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


def earlier_interruptions(note: Note) -> Counts:
    return Counts(_COUNTS_CODEC.validate_python(note[_INTERRUPTIONS])) if _INTERRUPTIONS in note else NO_COUNTS


def generation(note: Note) -> int:
    """That of the Batch job that gets new tasks."""
    return int(note.get(_GENERATION, 0))


def superseded(note: Note) -> dict[int, Superseded]:
    """By generation."""
    if _SUPERSEDED not in note:
        return {}
    stored = note[_SUPERSEDED]
    known = _parsed.get(id(stored))
    if known is None:
        if len(_parsed) >= _MOST_PARSED:
            _parsed.clear()
        known = _parsed[id(stored)] = (stored, _SUPERSEDED_CODEC.validate_python(stored))
    return dict(known[1])


def _terms(task: TaskSpec, storage: Storage | None) -> Terms:
    terms = {**task.base_request._asdict(), "timeout": task.timeout, "storage": storage and storage.url}
    return {name: value for name, value in terms.items() if value}


def _sent_on(offer: Offer, of_generation: int) -> Terms:
    """An earlier release noted no terms. It knew no storage, and allowed no edits."""
    if old := superseded(offer.note).get(of_generation):
        return old.terms
    return offer.note.get(_TERMS) or _terms(offer.task, None)


def was_sent_with_storage(offer: Offer, of_generation: int) -> bool:
    return "storage" in _sent_on(offer, of_generation)


def part(offer: Offer, of_generation: int) -> Offer:
    """The offer with only the submitted tasks of one Batch job, as they were sent."""
    if not offer.submitted:
        return offer
    old, terms, task = superseded(offer.note), _sent_on(offer, of_generation), offer.task
    request = Resources(terms.get("cpu", 0), terms.get("memory", 0), terms.get("gpu", 0))
    if request != task.base_request or terms.get("timeout") != task.timeout:
        offer = offer._replace(task=replace(task, base_request=request, timeout=terms.get("timeout")))
    if of_generation != generation(offer.note):
        tasks = old[of_generation].tasks if of_generation in old else NO_INDEXES
        return offer._replace(submitted=frozen(BitMap(offer.submitted) & tasks))
    if old:
        return offer._replace(submitted=frozen(BitMap(offer.submitted).difference(*(o.tasks for o in old.values()))))
    return offer


def parts(offer: Offer) -> list[Offer]:
    return [part(offer, each) for each in (*superseded(offer.note), generation(offer.note))]


def after_adding(offer: Offer, tasks: AbstractBitMap, storage: Storage | None) -> Note:
    kept = earlier_interruptions(offer.note)
    by_count = {}
    for count in sorted({*kept.by_count, *offer.tries.interruptions.by_count}):
        if indexes := kept.having(count, offer.submitted) | offer.tries.interruptions.having(count, tasks):
            by_count[count] = BitMap(indexes)
    counts = _COUNTS_CODEC.dump_python(by_count, mode="json") if by_count else None
    old = {number: replace(each, tasks=each.tasks & offer.submitted) for number, each in superseded(offer.note).items()}
    return _changed(offer.note, old, {_INTERRUPTIONS: counts, _TERMS: _terms(offer.task, storage)})


def after_edit(offer: Offer, storage: Storage | None, sheds_queue: bool = False) -> Note | None:
    """None unless the note must change before more tasks are added."""
    if not offer.submitted:
        return None
    if offer.note.get(_TERMS) == (wanted := _terms(offer.task, storage)) and not sheds_queue:
        return None
    current, old = generation(offer.note), superseded(offer.note)
    sent_on, tasks = _sent_on(offer, current), part(offer, current).submitted
    if tasks and (sent_on != wanted or sheds_queue):
        old[current] = Superseded(dict(sent_on), BitMap(tasks))
        current += 1
    return _changed(offer.note, old, {_TERMS: wanted, _GENERATION: current})


def without(note: Note, of_generation: int) -> Note:
    """Once a superseded Batch job has ended."""
    return _changed(note, {number: each for number, each in superseded(note).items() if number != of_generation}, {})


def _changed(note: Note, old: dict[int, Superseded], fields: Note) -> Note:
    stored = _SUPERSEDED_CODEC.dump_python(old, mode="json") if old else None
    return {name: value for name, value in {**note, **fields, _SUPERSEDED: stored, "version": 1}.items() if value}
