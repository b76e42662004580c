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
    """Why the job's results are stale through its inputs. Only these causes make downstream jobs stale too."""
    if not ledger.succeeded:
        return None
    if ledger.overwritten:
        what = f"the job was restored from a backup, and a later run had redone {name_tasks(ledger.overwritten)}"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; {_rerun_advice(name, ledger.overwritten, ledger)}")
    if tasks := ledger.redone_beside_abandoned:
        what = f"an abandoned pool may still run {name_tasks(tasks)} with earlier inputs, and replace the results"
        advice = f"end that with poolkeeper orphans --remove, and then {_rerun_advice(name, tasks, ledger)}"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; {advice}")
    if ledger.last_removed and 0 in ledger.succeeded:
        what = "the job was restored from a backup, and the results of rows that were added later remain"
        return Cause(Reason.RESULTS_OVERWRITTEN, f"{what}; to remove them, run: poolkeeper rerun {name} --indexes 0")
    for gate, dependency in zip(ledger.gates, spec.after, strict=False):
        if cause := _of_gate(name, spec, dependency.job, gate, ledger):
            return cause
    return None


def _of_gate(name: str, spec: JobSpec, upstream: str, gate: Gate, ledger: Ledger) -> Cause | None:
    pairing = gate.present_pairing
    other_rows = within(pairing.other_rows, ledger.succeeded) if pairing else None
    if disorder := gates.disorder(gate):
        return Cause(Reason.ITEMS_OUT_OF_ORDER, disorder)
    if gate.total not in (0, ledger.total) and not gate.awaits_pairing:
        only_lacks_rows = gate.total > ledger.total and not (other_rows or gate.stale)
        reload = f"poolkeeper rerun {name} --reload{'' if only_lacks_rows else ' --all'}"
        advice = (
            f"once its sheet has the same rows, run: {reload}"
            if spec.items_from
            else "delete this job and create it again"
        )
        reason = Reason.UPSTREAM_REPLACED if gate.was_replaced else Reason.ROWS_DIFFER
        return Cause(reason, f"job {upstream} has {gate.total} tasks, and this one {ledger.total}; {advice}")
    if other_rows:
        tasks = other_rows | (gate.stale or NO_INDEXES)
        advice = f"rerun the job that has the old rows with --reload {_rerun_flags(tasks, ledger)}"
        reason = Reason.UPSTREAM_REPLACED if gate.was_replaced else Reason.ROWS_DIFFER
        return Cause(reason, f"job {upstream} has another row for {name_tasks(other_rows)}; {advice}")
    if gate.outputs and gate.outputs != gate.outputs_read:
        what = f"job {upstream} now publishes to {gate.outputs}, and this job may have read {gate.outputs_read}"
        advice = f"with a command that reads the new folder, run: poolkeeper rerun {name} --all -- COMMAND"
        return Cause(Reason.UPSTREAM_CHANGED, f"{what}; {advice}")
    if stale := within(gate.stale, ledger.succeeded):
        used = name_tasks(stale)
        advice = _rerun_advice(name, stale, ledger)
        if gate.was_replaced:
            return Cause(Reason.UPSTREAM_REPLACED, f"{used} ran after an earlier job named {upstream}; {advice}")
        return Cause(Reason.UPSTREAM_CHANGED, f"job {upstream} was rerun after {used} had used it; {advice}")
    if gate.upstream_is_stale:
        what = f"job {upstream} has outdated results, because it is stale or a task failed when it was rerun"
        return Cause(
            Reason.UPSTREAM_STALE,
            f"{what}; fix that job (see poolkeeper status {upstream}), and the operator then reruns this one",
        )
    return None


def _of_recipe(name: str, spec: JobSpec, ledger: Ledger) -> Cause | None:
    tasks = within(ledger.of_earlier_recipe, ledger.succeeded)
    # The changes that came with a refused rerun stay in the spec.
    if ledger.refused_rerun and ledger.recipe not in (None, reruns.recipe_of(spec)):
        tasks = ledger.succeeded
    if not tasks:
        return None
    what = f"{name_tasks(tasks)} succeeded with an earlier command, image, env or files"
    return Cause(Reason.COMMAND_CHANGED, f"{what}; if that matters, {_rerun_advice(name, tasks, ledger)}")


def _rerun_flags(tasks: AbstractBitMap, ledger: Ledger) -> str:
    indexes = format_indexes(tasks, _SHOWN_CHARACTERS)
    if len(tasks) == ledger.total or indexes.endswith("..."):
        return "--all"
    return f"--indexes {indexes}"


def _rerun_advice(name: str, tasks: AbstractBitMap, ledger: Ledger) -> str:
    return f"run: poolkeeper rerun {name} {_rerun_flags(tasks, ledger)}"
