"""Warnings about the known traps of autoscale formulas."""

from collections.abc import Iterator, Sequence

from poolkeeper.formula import symbols, syntax
from poolkeeper.formula.errors import FormulaWarning, closest_name
from poolkeeper.formula.inference import Exit, ShortVector, UnguardedWindow, infer
from poolkeeper.formula.lengths import Window
from poolkeeper.formula.parser import parse
from poolkeeper.formula.samples import SAMPLE_LAG

_KILLING_OPTIONS = frozenset({"requeue", "terminate"})
# A setting's name with a whole word added, such as Max, is not taken for a typo.
_SHORTEST_ADDED_WORD = 3
_SEES_RUNNING_WORK = frozenset({"$PendingTasks", "$RunningTasks"})
_SEES_PREEMPTION = frozenset({"$PreemptedNodeCount", "$UsableNodeCount"})


def check(text: str) -> list[FormulaWarning]:
    """Returns warnings in order of position. Raises FormulaError if any branch would fail, whatever the pool."""
    formula = parse(text)
    findings = infer(formula)
    nodes = [node for statement in formula.statements for node, _ in syntax.walk(statement)]
    warnings = {
        *map(_unguarded_window, findings.unguarded_windows),
        *map(_short_argument, findings.short_arguments),
        *map(_empty_divisor, findings.empty_divisors),
        *map(_empty_operand, findings.empty_operands),
        *_doubtful_names(nodes),
        *_misspelt_settings(nodes),
        *_queued_tasks_only(findings.exits, nodes),
        *_ignored_preemption(findings.exits),
        *_no_target(findings.exits),
    }
    for formula_exit in findings.exits:
        warnings.update(
            _fractional_targets(formula_exit), _killing_scale_in(formula_exit), _cap_on_a_new_pool(formula_exit)
        )
    return sorted(warnings)


def _unguarded_window(window: UnguardedWindow) -> FormulaWarning:
    share = "too few" if window.percent is None else f"under {window.percent:g}%"
    return FormulaWarning(
        *window.position,
        "unguarded-window",
        f"The whole run fails when this window has {share} of its samples, as on a new pool. "
        f"Read it only in a ?: branch that has tested {window.metric}.GetSamplePercent for the same window",
    )


def _short_argument(vector: ShortVector) -> FormulaWarning:
    if vector.needed == 1:
        trap = f"{vector.operation}() can get an empty vector here, as on a new pool"
    else:
        trap = f"{vector.operation}() needs {vector.needed:g} values here, and can get fewer"
    if vector.operation == "max":
        advice = "Write max(0, ...)"
    else:
        advice = f"Call it only in a ?: branch that has tested len(...) >= {vector.needed:g}"
    return _too_few_samples(vector, f"{trap}. Azure may then fail the run or set a wrong target. {advice}")


def _empty_divisor(vector: ShortVector) -> FormulaWarning:
    return _too_few_samples(
        vector, "This divides by zero when there are no samples, as on a new pool. Divide by max(1, ...)"
    )


def _empty_operand(vector: ShortVector) -> FormulaWarning:
    return _too_few_samples(
        vector,
        f"Operator {vector.operation} needs vectors of one length, and one of these can be empty while the other "
        "is not. Reduce each to a number first, with max(0, ...) or the like",
    )


def _too_few_samples(vector: ShortVector, message: str) -> FormulaWarning:
    window = vector.length.source
    if isinstance(window, Window) and window.ages and window.ages[1] <= SAMPLE_LAG.ticks:
        message += ". Also look further back: samples arrive up to a minute late, so this window is often empty"
    return FormulaWarning(*vector.position, "too-few-samples", message)


def _deciding_metrics(exits: Sequence[Exit]) -> set[str]:
    """The metrics on which a target, or a call of stop(), depends."""
    metrics = {metric for formula_exit in exits for metric in formula_exit.stop_metrics}
    for formula_exit in exits:
        metrics.update(*(fact.metrics for name, (_, fact) in formula_exit.settings.items() if name in symbols.TARGETS))
    return metrics


def _queued_tasks_only(
    exits: Sequence[Exit], nodes: Sequence[syntax.AssignmentStatement | syntax.Term]
) -> Iterator[FormulaWarning]:
    metrics = _deciding_metrics(exits)
    if "$ActiveTasks" in metrics and not metrics & _SEES_RUNNING_WORK:
        yield FormulaWarning(
            *next(node.position for node in nodes if isinstance(node, syntax.Name) and node.name == "$ActiveTasks"),
            "active-tasks-only",
            "$ActiveTasks leaves out running tasks, so the pool shrinks as soon as its work starts. Use $PendingTasks",
        )


def _ignored_preemption(exits: Sequence[Exit]) -> Iterator[FormulaWarning]:
    if _deciding_metrics(exits) & _SEES_PREEMPTION:
        return
    for formula_exit in exits:
        if (spot := formula_exit.settings.get(symbols.SPOT_TARGET)) and spot.fact.can_be(True):
            yield FormulaWarning(
                *spot.assignment.position,
                "preemption-ignored",
                "Preempted nodes count towards the spot target but run nothing, "
                "and neither target depends on $PreemptedNodeCount",
            )


def _no_target(exits: Sequence[Exit]) -> Iterator[FormulaWarning]:
    if not any(name in symbols.TARGETS for formula_exit in exits for name in formula_exit.settings):
        message = f"Neither {' nor '.join(symbols.TARGETS)} is ever set, so the pool keeps its size"
        yield FormulaWarning(1, 1, "no-target", message)


def _cap_on_a_new_pool(formula_exit: Exit) -> Iterator[FormulaWarning]:
    for name, (assignment, fact) in formula_exit.settings.items():
        if name in symbols.TARGETS and fact.is_cap_when_new and not formula_exit.has_samples:
            yield FormulaWarning(
                *assignment.position,
                "cap-on-new-pool",
                "A new pool has no samples, so min() sees only its cap, and the pool starts at full size. "
                "Write max(0, ...) around GetSample",
            )


def _fractional_targets(formula_exit: Exit) -> Iterator[FormulaWarning]:
    for name, (assignment, fact) in formula_exit.settings.items():
        if name in symbols.TARGETS and not fact.whole:
            yield FormulaWarning(
                *assignment.position,
                "fractional-target",
                f"{assignment.name} can be fractional and is truncated, so 0.9 gives no node. "
                "Round it with ceil() or floor()",
            )


def _killing_scale_in(formula_exit: Exit) -> Iterator[FormulaWarning]:
    shrinking = [
        assignment
        for name, (assignment, fact) in formula_exit.settings.items()
        if name in symbols.TARGETS and fact.constant is None and name not in fact.targets_not_lowered
    ]
    option = formula_exit.settings.get(symbols.DEALLOCATION)
    options = option.fact.options if option else {symbols.DEFAULT_DEALLOCATION}
    if shrinking and (killing := _KILLING_OPTIONS.intersection(options or ())):
        yield FormulaWarning(
            *(option.assignment if option else shrinking[0]).position,
            "scale-in-kills-tasks",
            f"Scaling in with {' or '.join(sorted(killing))}{'' if option else ', the default,'} kills running tasks. "
            f"Set {symbols.DEALLOCATION} = taskcompletion",
        )


def _doubtful_names(nodes: Sequence[syntax.AssignmentStatement | syntax.Term]) -> Iterator[FormulaWarning]:
    method_owners = {node.owner.position for node in nodes if isinstance(node, syntax.MethodCall)}
    for node in nodes:
        if not isinstance(node, syntax.Name):
            continue
        if node.name in symbols.METRICS and node.position not in method_owners:
            message = f"The service may not accept {node.name} as a number. Write max(0, {node.name}.GetSample(1))"
            yield FormulaWarning(*node.position, "bare-metric", message)
        if node.name in symbols.RETIRED_METRICS:
            yield FormulaWarning(
                *node.position, "retired-name", f"{node.name} is believed retired and may have no samples"
            )
        if node.name == "retaineddata":
            yield FormulaWarning(*node.position, "retired-name", "retaineddata is deprecated. Use taskcompletion")


def _misspelt_settings(nodes: Sequence[syntax.AssignmentStatement | syntax.Term]) -> Iterator[FormulaWarning]:
    read = {node.name for node in nodes if isinstance(node, syntax.Name)}
    assignments = [node for node in nodes if isinstance(node, syntax.AssignmentStatement)]
    unset = set(symbols.WRITABLE) - {symbols.assigned_variable(assignment.name) for assignment in assignments}
    for assignment in assignments:
        if assignment.name in read or assignment.name in symbols.SERVICE_NAMES:
            continue
        meant = closest_name(assignment.name, unset, cutoff=0.85)
        if meant and len(assignment.name.lstrip("$")) - len(meant.lstrip("$")) < _SHORTEST_ADDED_WORD:
            message = f"{assignment.name} is a variable of your own that nothing reads. Did you mean {meant}?"
            yield FormulaWarning(*assignment.position, "misspelt-setting", message)
