"""Keeps a job's rows in step with those of the jobs that it follows task by task."""

from collections.abc import Sequence

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import ItemsFrom
from poolkeeper.controller import pins
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import output_folders, pairing, sheet_changes
from poolkeeper.jobs.items import Items, listed_items
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.ledger import Pairing, RowVersions


def _have_one_source(job: Job, upstream: Job) -> bool:
    own = job.spec.items_from
    theirs = upstream.spec.items_from
    return own is not None and theirs is not None and own.config_map_key_ref == theirs.config_map_key_ref


async def pin_first_sheet(tracked: TrackedJob, job: Job, upstreams: Sequence[Job | None]) -> None:
    """A job that names the same sheet as its upstream job gets the rows which that job pinned, not the current ones."""
    for upstream, dependency in zip(upstreams, job.spec.after, strict=True):
        if job.ledger.sheet_digest or dependency.when != "EachTask":
            continue
        if upstream and upstream.ledger.sheet_digest and job.spec.items_from and _have_one_source(job, upstream):
            await _take_sheet(tracked, job, job.spec.items_from, upstream)


async def pair(tracked: TrackedJob, job: Job, position: int, upstream: Job | None) -> None:
    """Compare the job's rows with those of the entry of `after` at `position`. `upstream` is None if it has gone."""
    if upstream and job.spec.items_from and await _should_take_sheet(tracked, job, position, upstream):
        try:
            await _take_sheet(tracked, job, job.spec.items_from, upstream)
        except Problem as problem:
            if problem.cause.reason is not Reason.INVALID_ITEMS:
                raise
            # The job keeps its own rows, and the comparison below makes it stale or holds it back.
            tracked.event(problem.cause, warning=True)
    gate = job.gates[position]
    if gate.rows is None:
        return
    found = Pairing(gate.rows)
    if upstream and not _have_the_same_rows(job, upstream):
        own = await _items_of(tracked, job)
        theirs = await _items_of(tracked, upstream)
        disorder = await pins.aside(pairing.why_items_misaligned, own, theirs, upstream.ref.name)
        found = Pairing(gate.rows, disorder)
        shares_a_sheet = _was_left_behind(gate.pairing, gate.rows) or await _names_its_sheet(tracked, job, upstream)
        if shares_a_sheet and own.columns == theirs.columns:
            changes = await pins.aside(sheet_changes.compare, own, theirs)
            found = Pairing(gate.rows, disorder, changes.changed or None)
    latest = job.gates[position]
    if (latest.identity, latest.rows) == (gate.identity, gate.rows):
        job.record_pairing(position, found, tracked.clock.now())


def _was_left_behind(earlier: Pairing | None, present: RowVersions) -> bool:
    """Whether the job still has the sheet that it and its upstream job once both had, each in its own ConfigMap."""
    if earlier is None or earlier.of.own != present.own:
        return False
    return earlier.of.own == earlier.of.upstream or bool(earlier.other_rows)


def _have_the_same_rows(job: Job, upstream: Job) -> bool:
    own = job.spec
    theirs = upstream.spec
    return job.rows_version == upstream.rows_version and (own.items, own.matrix) == (theirs.items, theirs.matrix)


async def _should_take_sheet(tracked: TrackedJob, job: Job, position: int, upstream: Job) -> bool:
    """Whether the upstream job has a new sheet that this job names too, and should switch to."""
    digest = upstream.ledger.sheet_digest
    earlier = job.gates[position].pairing
    if digest in ("", job.ledger.sheet_digest, earlier and earlier.of.upstream):
        return False
    was_reloaded = earlier is not None and upstream.ledger.sheet_goes_downstream
    if tracked.may_have_run and not was_reloaded:
        return False
    return await _names_its_sheet(tracked, job, upstream)


async def _names_its_sheet(tracked: TrackedJob, job: Job, upstream: Job) -> bool:
    """Whether the job's own source is the upstream job's, or holds the bytes which that job has pinned."""
    if _have_one_source(job, upstream):
        return True
    if job.spec.items_from is None:
        return False
    digest = upstream.ledger.sheet_digest
    key = job.spec.items_from.config_map_key_ref
    source = await tracked.cluster.read_config_map(tracked.ref.namespace, key.name)
    return source is not None and pins.sheet_digest(source.values.get(key.key, b"")) == digest


async def _take_sheet(tracked: TrackedJob, job: Job, source: ItemsFrom, upstream: Job) -> None:
    cluster = tracked.cluster
    namespace = tracked.ref.namespace
    assert upstream.spec.items_from
    theirs = await pins.pinned_sheet(cluster, namespace, upstream.ledger, upstream.spec.items_from)
    sheet = pins.Sheet(theirs.content, await pins.parse_sheet(theirs.content, job.ledger, source), is_copied=False)
    await pins.aside(output_folders.check, job.spec, sheet.items)
    pinned = sheet.as_pinned
    if job.ledger.sheet_digest:
        changes = await pins.aside(sheet_changes.compare, await _items_of(tracked, job), sheet.items)
        pinned = pinned.with_changes(changes)
    old_copies = set(pins.copy_names(job.ledger))
    await pins.copy_sheet(cluster, tracked.ref, pins.upstream_sheet_name(job.ref.uid, pinned.digest), sheet)
    if not job.take_upstream_sheet(pinned, sheet.items, tracked.clock.now()):
        raise Problem(
            Reason.WAITING_FOR_UPSTREAM,
            f"rows were removed from the sheet of job {upstream.ref.name}; "
            "this job goes on once its tasks for those rows have stopped",
        )
    await tracked.delete_unused_copies(old_copies)


async def _items_of(tracked: TrackedJob, job: Job) -> Items:
    if job.task.inputs and job.task.inputs.items:
        return job.task.inputs.items
    if job.spec.items_from:
        return (await pins.pinned_sheet(tracked.cluster, tracked.ref.namespace, job.ledger, job.spec.items_from)).items
    items = listed_items(job.spec)
    assert items
    return items
