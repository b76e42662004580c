"""What a rerun runs, and what each new run begins with."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import ItemsFrom, JobSpec
from poolkeeper.jobs import redos
from poolkeeper.jobs.indexes import NO_INDEXES, Tally, format_indexes, parse_indexes, united
from poolkeeper.jobs.ledger import Durations, Ledger, PinnedFiles, Recipe
from poolkeeper.jobs.sheet_changes import PinnedSheet
from poolkeeper.jobs.sheets import SheetOptions
from poolkeeper.jobs.task import RunInfo
from poolkeeper.jobs.task_events import Outcome


class RerunPlan(NamedTuple):
    """Says which tasks a rerun runs, and with which new sheet or files."""

    # None stands for all tasks that have not succeeded.
    chosen: AbstractBitMap | None = None
    # The sheet and the files, if they were read anew.
    sheet: PinnedSheet | None = None
    files: PinnedFiles | None = None
    drops_checkpoints: bool = False
    redoes_downstream: bool = True


def sheet_options(ledger: Ledger, source: ItemsFrom) -> SheetOptions:
    """A job always reads its sheet by the same rules. Otherwise a restart or reload could give an index another row."""
    options = SheetOptions.of(source)
    if not ledger.sheet_digest:
        return options
    return options._replace(keep_all_rows=not ledger.sheet_skips_rows, is_of_earlier_release=ledger.sheet_rules == 1)


def choose(indexes: str | None, total: int) -> BitMap | None:
    if indexes is None:
        return None
    chosen = parse_indexes(indexes)
    if chosen and chosen.max() >= total:
        raise Problem(Reason.NO_SUCH_TASK, f"there is no task {chosen.max()}; the job has {total}, numbered from 0")
    return chosen


def _digest(fields: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def recipe_of(spec: JobSpec) -> Recipe:
    fields = spec.model_dump(mode="json", include={"image", "command", "env", "volumes"}, exclude_defaults=True)
    return Recipe(_digest(fields), spec.outputs)


def has_no_results(ledger: Ledger, spec: JobSpec) -> bool:
    """Whether the job's next run must redo every task, since none has a file where `outputs` says."""
    published_nothing = ledger.verdict is not None and ledger.verdict.reason == Reason.NO_RESULTS
    return published_nothing or _has_new_outputs(ledger, spec)


def _has_new_outputs(ledger: Ledger, spec: JobSpec) -> bool:
    return spec.outputs is not None and ledger.recipe is not None and ledger.recipe.outputs != spec.outputs


def run_info(ledger: Ledger, namespace: str, job_name: str) -> RunInfo:
    # A task that is cut from this list can only be taken for one in conflict, which loses no result.
    tasks = format_indexes(BitMap(range(ledger.total)) - (ledger.kept or NO_INDEXES), redos.MOST_CHARACTERS)
    return RunInfo(
        job_name=job_name,
        began=ledger.run_began,
        tasks=tasks.removesuffix(",..."),
        fresh_checkpoints=redos.fresh_checkpoints(ledger),
        clears_up_to=ledger.clears_up_to,
        namespace=namespace,
    )


def record_variables(ledger: Ledger, values: Mapping[str, str]) -> bool:
    """Records the values from ConfigMaps, which are read after a restart and in each run. True if they changed."""
    digest = _digest(values) if values else ""
    earlier = ledger.variables_digest
    ledger.variables_digest = digest
    if earlier not in ("", digest):
        begun = ledger.succeeded | ledger.held
        ledger.of_earlier_recipe = united(ledger.of_earlier_recipe, begun)
    return earlier != digest


def reopen(ledger: Ledger, spec: JobSpec, plan: RerunPlan, added: AbstractBitMap, now: float) -> None:
    """Decides what a rerun runs, and resets the retries. `added` are the tasks of the rows that the rerun appends."""
    everything = BitMap(range(ledger.total))
    chosen = everything if has_no_results(ledger, spec) else plan.chosen
    to_run = everything - ledger.succeeded if chosen is None else chosen
    if ledger.last_removed:
        to_run = to_run | BitMap([0])
    redone = ledger.succeeded & to_run
    if _run_times_may_mislead(ledger, spec, plan):
        ledger.durations = Durations()
        if ledger.usage:
            ledger.usage.sampled = {}
    redos.forget_results(ledger, to_run)
    ledger.left_out = everything.difference(ledger.succeeded, to_run) or None
    ledger.recent_failures = [failure for failure in ledger.recent_failures if failure.index in ledger.failed]
    ledger.forget_failures(everything)
    ledger.interruptions = Tally()
    if to_run or added or not ledger.total:
        # An added row may have the index of a removed one, whose success downstream jobs remember.
        # After a move, a downstream job that was redone would read the old folder again.
        has_moved = _has_new_outputs(ledger, spec) and bool(ledger.recipe and ledger.recipe.outputs)
        redos.record_redo(ledger, redone | added, now, plan.redoes_downstream and not has_moved)
    changed_rows = plan.sheet.changed if plan.sheet else NO_INDEXES
    starts_over = chosen == everything and _has_new_recipe(ledger, spec, plan)
    start_afresh = to_run if plan.drops_checkpoints or starts_over else redone
    redos.drop_checkpoints(ledger, start_afresh | changed_rows, now)
    if chosen == everything:
        # An upstream job that still exists, and is still stale, sets this again.
        ledger.gates = tuple(replace(gate, upstream_is_stale=False) for gate in ledger.gates)
    if to_run == everything:
        ledger.gates = tuple(replace(gate, outputs_read=gate.outputs) for gate in ledger.gates)
    if plan.files:
        pin_files(ledger, plan.files)
    ledger.rerun = spec.rerun
    ledger.refused_rerun = None


def _run_times_may_mislead(ledger: Ledger, spec: JobSpec, plan: RerunPlan) -> bool:
    """Whether the tasks that have succeeded say little about how long a rerun's tasks will take."""
    has_new_guess = spec.expected_task_duration not in (None, ledger.expected_seconds)
    has_timed_out = any(failure.reason == Outcome.TIMEOUT for failure in ledger.recent_failures)
    return has_new_guess or has_timed_out or _has_new_recipe(ledger, spec, plan)


def _has_new_recipe(ledger: Ledger, spec: JobSpec, plan: RerunPlan) -> bool:
    has_new_files = plan.files and ledger.files and plan.files.digest != ledger.files.digest
    return bool(has_new_files) or ledger.recipe not in (None, recipe_of(spec))


def pin_files(ledger: Ledger, files: PinnedFiles) -> None:
    if ledger.files and ledger.files.digest != files.digest:
        ledger.of_earlier_recipe = united(ledger.of_earlier_recipe, ledger.succeeded)
    ledger.files = files


def begin_run(ledger: Ledger, spec: JobSpec, least_number: int, now: float) -> None:
    """Each run has cloud objects of its own, so nothing of an earlier one can be taken for its results."""
    ledger.renumbered_run = max(least_number, ledger.highest_run + 1)
    ledger.run_began = redos.next_moment(ledger, now)
    if not ledger.succeeded and ledger.highest_removed >= ledger.total:
        # The job may now go back to a storage that it had left before those rows were removed.
        ledger.last_removed = ledger.highest_removed
    ledger.clears_up_to = ledger.last_removed
    ledger.kept = BitMap(ledger.succeeded) or None
    recipe = recipe_of(spec)
    if ledger.recipe and ledger.recipe.digest != recipe.digest:
        ledger.of_earlier_recipe = united(ledger.of_earlier_recipe, ledger.succeeded)
    ledger.recipe = recipe
    ledger.verdict = None
    ledger.finished_at = None
    ledger.started_at = None
    if ledger.usage:
        ledger.usage.killed_with = None
        ledger.usage.earlier = {}
    for share in ledger.shares.values():
        share.note = {}
