"""Carries out a rerun that has options, or refuses it. A refused one leaves the job as it was."""

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import ItemsFrom, RerunOptions
from poolkeeper.controller import pins
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import files, output_folders, reruns, sheet_changes
from poolkeeper.jobs.indexes import NO_INDEXES
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.ledger import PinnedFiles
from poolkeeper.jobs.reruns import RerunPlan
from poolkeeper.jobs.sheet_changes import PinnedSheet
from poolkeeper.jobs.sheets import refuse_ambiguity


async def rerun_with_options(tracked: TrackedJob, job: Job, options: RerunOptions) -> None:
    old_copies = set(pins.copy_names(job.ledger))
    try:
        plan = await _prepare(tracked, job, options)
    except Problem as problem:
        if problem.cause.reason in (Reason.KUBERNETES_UNAVAILABLE, Reason.DELETING):
            raise
        if job.spec.rerun == options.rerun:
            job.refuse_rerun(problem.cause)
        return
    # An upstream job may have been rerun meanwhile, and given this job work or another sheet.
    is_unchanged = job.wants_rerun and old_copies == set(pins.copy_names(job.ledger))
    if job.spec.rerun == options.rerun and is_unchanged and not tracked.leaving:
        tracked.begin_rerun(job, plan)
        await tracked.delete_unused_copies(old_copies)


async def _prepare(tracked: TrackedJob, job: Job, options: RerunOptions) -> RerunPlan:
    """Copy any reloaded sheet and files, and return the plan of the rerun.

    The new copies have names of their own, so the old copies serve until the ledger is saved.
    """
    cluster = tracked.cluster
    ref = tracked.ref
    spec = job.spec
    sheet_copy = pins.sheet_name(job.ref.uid, options.rerun)
    files_copy = pins.files_name(job.ref.uid, options.rerun)
    if options.reload and (job.ref.uid != ref.uid or job.ledger.highest_run):
        # After a restore, copies with these names may belong to a rerun that was lost.
        for name in (sheet_copy, files_copy):
            await cluster.delete_config_map(ref.namespace, name)
    sheet = None
    file_set = None
    if options.reload and spec.items_from:
        sheet = await pins.read_sheet_of(cluster, ref.namespace, job.ledger, spec.items_from, sheet_copy)
    if options.reload and spec.files:
        file_set = await pins.read_files_of(cluster, ref.namespace, spec.files.config_map, files_copy)
    total = len(sheet.items.items) if sheet else job.ledger.total
    redoes_all = total and (options.all or reruns.has_no_results(job.ledger, spec))
    plan = RerunPlan(
        chosen=BitMap(range(total)) if redoes_all else reruns.choose(options.indexes, total),
        drops_checkpoints=bool(options.fresh),
        redoes_downstream=not options.no_downstream,
    )
    if sheet and spec.items_from:
        await pins.aside(output_folders.check, spec, sheet.items)
        pinned = await _check_rows(tracked, job, spec.items_from, sheet, plan.chosen or NO_INDEXES)
        await pins.copy_sheet(cluster, ref, sheet_copy, sheet)
        plan = plan._replace(sheet=pinned)
    if file_set and spec.files:
        await pins.copy_files(cluster, ref, files_copy, file_set)
        plan = plan._replace(files=PinnedFiles(spec.files.config_map, files.digest_of(file_set.keys), options.rerun))
    return plan


async def _check_rows(
    tracked: TrackedJob, job: Job, source: ItemsFrom, new: pins.Sheet, chosen: AbstractBitMap
) -> PinnedSheet:
    """Returns the new sheet, with how it differs from the old."""
    everything = BitMap(range(len(new.items.items)))
    ledger = job.ledger
    redoes_all = chosen == everything
    if not ledger.sheet_digest:
        refuse_ambiguity(new.items, is_reload=True)
        return new.as_pinned
    try:
        old = await pins.pinned_sheet(tracked.cluster, tracked.ref.namespace, ledger, source)
    except Problem as problem:
        # A job that keeps no result can do without the rows that it has lost.
        if problem.cause.reason is Reason.INPUT_NOT_FOUND and (redoes_all or not ledger.succeeded):
            refuse_ambiguity(new.items, is_reload=True)
            return new.as_pinned._replace(changed=everything, renamed=everything)
        raise
    refuse_ambiguity(new.items, old.items, is_reload=True)
    changes = await pins.aside(sheet_changes.compare, old.items, new.items)
    if not redoes_all:
        sheet_changes.require_successes_kept(changes, old.items, new.items, ledger.succeeded - chosen)
    return new.as_pinned.with_changes(changes)
