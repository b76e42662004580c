"""Why results that a job counts as succeeded are not those of its present inputs."""

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.scheduling import gates, reruns
from poolkeeper.scheduling.indexes import format_indexes, name_tasks, within
from poolkeeper.scheduling.ledger import Gate, Ledger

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
    if ledger.last_removed and 0 in ledger.succeeded:
        what = "the job was restored from a backup, and the results of rows that were added later remain"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; to remove them, run: poolkeeper rerun {name} --indexes 0")
    causes = (_of_gate(name, each.job, gate, ledger) for gate, each in zip(ledger.gates, spec.after, strict=False))
    return next(filter(None, causes), None)


def _of_gate(name: str, upstream: str, gate: Gate, ledger: Ledger) -> Cause | None:
    pairing = gate.present_pairing
    if disorder := gates.disorder(gate):
        return Cause(Reason.ITEMS_OUT_OF_ORDER, disorder)
    if pairing and (tasks := within(pairing.other_rows, ledger.succeeded)):
        advice = f"rerun the job that has the old rows with --reload {_choice(tasks, ledger)}"
        return Cause(Reason.ROWS_DIFFER, f"job {upstream} has another row for {name_tasks(tasks)}; {advice}")
    if tasks := within(gate.stale, ledger.succeeded):
        redo = _redo(name, tasks, ledger)
        if gate.was_replaced:
            return Cause(
                Reason.UPSTREAM_REPLACED, f"{name_tasks(tasks)} ran after an earlier job named {upstream}; {redo}"
            )
        return Cause(Reason.UPSTREAM_CHANGED, f"job {upstream} was rerun after {name_tasks(tasks)} had used it; {redo}")
    if gate.total > ledger.total and not gate.awaits_pairing:
        advice = "rerun this job with --reload, or create it anew"
        return Cause(
            Reason.ROWS_DIFFER, f"job {upstream} has {gate.total} tasks, and this one {ledger.total}; {advice}"
        )
    if gate.upstream_is_stale:
        return Cause(Reason.UPSTREAM_STALE, f"job {upstream} is stale; when it is redone, so is this one")
    return None


def _of_recipe(name: str, spec: JobSpec, ledger: Ledger) -> Cause | None:
    tasks = ledger.of_earlier_recipe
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
