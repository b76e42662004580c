"""Samples a pool's metrics and runs its formula."""

from collections import Counter

from poolkeeper.formula import Evaluation, FormulaError, PoolState, check, evaluate, parse, unchanged_results
from poolkeeper.formula.errors import SYNTAX_ERROR, TOO_LONG
from poolkeeper.sandbox.azure import resizing
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import HISTORY_LENGTH, PoolRecord, now
from poolkeeper.sandbox.azure.validation import evaluation_interval
from poolkeeper.sandbox.azure.wire import Json, ServiceError, timestamp

_SAMPLE_SECONDS = 30
_SECONDS_BETWEEN_ENABLES = 30


def enable(account: Account, pool: PoolRecord, body: Json) -> None:
    """Switch autoscale on or replace its formula, and evaluate the formula at once."""
    formula = body.get("autoScaleFormula", pool.formula)
    if formula is None:
        raise ServiceError(400, "InvalidAutoScalingSettings", "Switching autoscale on takes a formula.")
    _check(formula)
    was_off = pool.formula is None
    interval = evaluation_interval(body) if was_off else evaluation_interval(body, pool.interval)
    resizing.require_steady(pool)
    if (wait := _SECONDS_BETWEEN_ENABLES - account.since(pool.autoscale_enabled_at)) > 0:
        raise ServiceError(503, "TooManyEnableAutoScaleRequests", "One call in 30 s is allowed.", account.real(wait))

    resets = account.behaviour.resets_history
    if resets == "on_every_enable" or (resets == "when_switched_on" and was_off):
        pool.samples.clear()
        pool.sampled_at = now()
    if was_off or "autoScaleEvaluationInterval" in body:
        pool.next_evaluation = now() + account.real(interval)
    pool.formula = formula.strip() if account.behaviour.trims_formula else formula
    pool.interval = interval
    pool.autoscale_enabled_at = now()
    _apply(account, pool, formula)


def advance(account: Account, pool: PoolRecord) -> None:
    _sample(account, pool)
    if pool.formula is None or now() < pool.next_evaluation:
        return
    interval = account.real(pool.interval)
    intervals_missed = (now() - pool.next_evaluation) // interval
    pool.next_evaluation += interval * (1 + intervals_missed)
    evaluates_while_resizing = pool.allocation_state == "resizing" and account.behaviour.evaluates_during_resize
    if pool.allocation_state == "steady" or evaluates_while_resizing:
        _apply(account, pool, pool.formula)


def run(account: Account, pool: PoolRecord, formula: str) -> tuple[Evaluation | None, Json]:
    """Evaluate a formula without applying it. Return the evaluation, or None if it failed, and the autoScaleRun."""
    state = _state(account, pool)
    report: Json = {"timestamp": timestamp(now())}
    empty_result = 0.0 if account.behaviour.empty_vector_gives == "zero" else None
    try:
        evaluation = evaluate(parse(formula), state, account.chance, empty_result=empty_result)
    except FormulaError as error:
        values = [{"name": "Message", "value": str(error)}]
        report["error"] = {"code": error.code, "message": "The formula could not be evaluated.", "values": values}
        return None, report | {"results": unchanged_results(state)}
    return evaluation, report | {"results": evaluation.results}


def _check(formula: str) -> None:
    # A formula that fails only on certain samples is accepted here. Its error shows later, in autoScaleRun.
    try:
        check(formula)
    except FormulaError as error:
        code = error.code if error.code in (SYNTAX_ERROR, TOO_LONG) else "InvalidAutoScalingSettings"
        raise ServiceError(400, code, "The formula is not valid.", Message=str(error)) from None


def _apply(account: Account, pool: PoolRecord, formula: str) -> None:
    if pool.stalled:
        return
    evaluation, pool.last_run = run(account, pool, formula)
    if evaluation is None:
        return
    wanted = evaluation.target_dedicated, evaluation.target_low_priority
    current = len(pool.nodes_of(dedicated=True)), len(pool.nodes_of(dedicated=False))
    retargeted = wanted != (pool.target_dedicated, pool.target_low_priority)
    if wanted == current and pool.allocation_state == "steady":
        # With nothing to resize, the errors of the last resize stay.
        pool.target_dedicated, pool.target_low_priority = wanted
    elif retargeted or pool.allocation_state == "steady":
        resizing.start(account, pool, *wanted, evaluation.deallocation)


def _state(account: Account, pool: PoolRecord) -> PoolState:
    _sample(account, pool)
    moment = now()
    formula_time = moment + account.behaviour.clock_offset_seconds
    samples: dict[str, list[tuple[float, float]]] = {}
    for taken_at, metrics in pool.samples:
        # Ages are in the service's time, so that a formula's windows hold the samples that they would on Azure.
        age = (moment - taken_at) * account.speedup
        if age >= account.behaviour.sample_lag_seconds:
            for name, value in metrics.items():
                samples.setdefault(name, []).append((formula_time - age, value))
    return PoolState(
        now=formula_time,
        target_dedicated=pool.target_dedicated,
        target_low_priority=pool.target_low_priority,
        current_dedicated=len(pool.nodes_of(dedicated=True)),
        current_low_priority=len(pool.nodes_of(dedicated=False)),
        task_slots_per_node=pool.slots,
        samples=samples,
    )


def _sample(account: Account, pool: PoolRecord) -> None:
    due = int(account.since(pool.sampled_at) // _SAMPLE_SECONDS)
    if due <= 0:
        return
    period = account.real(_SAMPLE_SECONDS)
    metrics = _metrics(account, pool)
    pool.sampled_at += due * period
    # Fill in every period that is due, so that a late event loop doesn't look like missing samples.
    for steps_back in reversed(range(min(due, HISTORY_LENGTH))):
        if account.chance.random() >= account.behaviour.missing_sample_rate:
            pool.samples.append((pool.sampled_at - steps_back * period, metrics))


def _metrics(account: Account, pool: PoolRecord) -> dict[str, float]:
    counts: Counter[str] = Counter()
    queued = 0
    for job in account.jobs.values():
        if job.pool_id.lower() == pool.id.lower():
            counts.update(job.counts)
            if job.state == "active" or account.behaviour.samples_stopped_jobs:
                queued += job.counts["tasks/active"] - job.counts["tasks/blocked"]
    usable = [node for node in pool.nodes.values() if node.usable]
    return {
        "ActiveTasks": queued,
        "RunningTasks": counts["tasks/running"],
        "PendingTasks": queued + counts["tasks/running"],
        "SucceededTasks": counts["tasks/succeeded"],
        "FailedTasks": counts["tasks/failed"],
        "PreemptedNodeCount": sum(node.state == "preempted" for node in pool.nodes.values()),
        "UsableNodeCount": len(usable),
        "CPUPercent": 100 * sum(node.used_slots for node in usable) / max(1, len(usable) * pool.slots),
    }
