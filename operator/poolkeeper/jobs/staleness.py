"""Why results that a job counts as succeeded are not those of its present inputs."""

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.jobs import gates, reruns
from poolkeeper.jobs.indexes import NO_INDEXES, format_indexes, name_tasks, within
from poolkeeper.jobs.ledger import Gate, Ledger

_SHOWN_CHARACTERS = 80


def why_stale(name: str, spec: JobSpec, ledger: Ledger) -> Cause | None:
    return of_inputs(name, spec, ledger) or _of_recipe(name, spec, ledger)


def of_inputs(name: str, spec: JobSpec, ledger: Ledger) -> Cause | None:
    """What makes the jobs after it stale too."""
    if not ledger.succeeded:
        return None
    if ledger.overwritten:
        what = f"the job was restored from a backup, and a later run had redone {name_tasks(ledger.overwritten)}"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; {_redo(name, ledger.overwritten, ledger)}")
    if tasks := ledger.redone_beside_abandoned:
        what = f"an abandoned pool may still run {name_tasks(tasks)} with earlier inputs, and replace the results"
        advice = f"end that with poolkeeper orphans --remove, and then {_redo(name, tasks, ledger)}"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; {advice}")
    if ledger.last_removed and 0 in ledger.succeeded:
        what = "the job was restored from a backup, and the results of rows that were added later remain"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; to remove them, run: poolkeeper rerun {name} --indexes 0")
    causes = (
        _of_gate(name, spec, each.job, gate, ledger) for gate, each in zip(ledger.gates, spec.after, strict=False)
    )
    return next(filter(None, causes), None)


def _of_gate(name: str, spec: JobSpec, upstream: str, gate: Gate, ledger: Ledger) -> Cause | None:
    pairing = gate.present_pairing
    other_rows = pairing and within(pairing.other_rows, ledger.succeeded)
    if disorder := gates.disorder(gate):
        return Cause(Reason.ITEMS_OUT_OF_ORDER, disorder)
    if gate.total not in (0, ledger.total) and not gate.awaits_pairing:
        only_lacks_rows = gate.total > ledger.total and not (other_rows or gate.stale)
        reload = f"poolkeeper rerun {name} --reload{'' if only_lacks_rows else ' --all'}"
        advice = f"once its sheet has the same rows, run: {reload}" if spec.items_from else "create this job anew"
        reason = Reason.UPSTREAM_REPLACED if gate.was_replaced else Reason.ROWS_DIFFER
        return Cause(reason, f"job {upstream} has {gate.total} tasks, and this one {ledger.total}; {advice}")
    if other_rows:
        tasks = other_rows | (gate.stale or NO_INDEXES)
        advice = f"rerun the job that has the old rows with --reload {_choice(tasks, ledger)}"
        reason = Reason.UPSTREAM_REPLACED if gate.was_replaced else Reason.ROWS_DIFFER
        return Cause(reason, f"job {upstream} has another row for {name_tasks(other_rows)}; {advice}")
    if stale := within(gate.stale, ledger.succeeded):
        used, redo = name_tasks(stale), _redo(name, stale, ledger)
        if gate.was_replaced:
            return Cause(Reason.UPSTREAM_REPLACED, f"{used} ran after an earlier job named {upstream}; {redo}")
        return Cause(Reason.UPSTREAM_CHANGED, f"job {upstream} was rerun after {used} had used it; {redo}")
    if gate.upstream_is_stale:
        what = f"job {upstream} is stale, or still has the old results of a task that it failed to redo"
        return Cause(Reason.UPSTREAM_STALE, f"{what}; when that is mended, this job is redone")
    return None


def _of_recipe(name: str, spec: JobSpec, ledger: Ledger) -> Cause | None:
    tasks = within(ledger.of_earlier_recipe, ledger.succeeded)
    # The changes that came with a refused rerun stay in the spec.
    if ledger.refused_rerun and ledger.recipe not in (None, reruns.recipe_of(spec)):
        tasks = ledger.succeeded
    if not tasks:
        return None
    what = f"{name_tasks(tasks)} succeeded with an earlier command, image, env or files"
    return Cause(Reason.COMMAND_CHANGED, f"{what}; if that matters, {_redo(name, tasks, ledger)}")


def _choice(tasks: AbstractBitMap, ledger: Ledger) -> str:
    indexes = format_indexes(tasks, _SHOWN_CHARACTERS)
    return "--all" if len(tasks) == ledger.total or indexes.endswith("...") else f"--indexes {indexes}"


def _redo(name: str, tasks: AbstractBitMap, ledger: Ledger) -> str:
    return f"run: poolkeeper rerun {name} {_choice(tasks, ledger)}"
