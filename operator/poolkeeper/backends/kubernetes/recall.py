"""Which pods that haven't begun are taken back, so that their tasks can go elsewhere or later."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.kubernetes.pods import Pod, Stage
from poolkeeper.backends.kubernetes.try_spec import Capacity
from poolkeeper.jobs.snapshot import JobSnapshot

# An autoscaler needs to see every pod that waits. After this long, it is not going to bring a node.
_AUTOSCALER_PATIENCE = 900.0


class Stalled(NamedTuple):
    """A pod that has no node yet, or can't start on the one that it has."""

    pod: Pod
    seconds: float
    cause: Cause | None


def is_stalled(pod: Pod) -> bool:
    return not pod.deleting and (pod.stage is Stage.UNSCHEDULED or (pod.stage is Stage.STARTING and bool(pod.trouble)))


def is_hopeless(snapshot: JobSnapshot, stalled: Sequence[Stalled]) -> bool:
    """Whether more pods of the job would only take up the budget. It keeps one, which shows when that has changed."""

    def is_lasting(each: Stalled) -> bool:
        if each.cause is None or each.cause.reason is not Reason.UNSCHEDULABLE:
            return each.cause is not None
        return each.pod.try_spec.capacity == "Dedicated" and each.seconds >= _AUTOSCALER_PATIENCE

    return not snapshot.running and any(map(is_lasting, stalled))


def to_recall(
    snapshot: JobSnapshot,
    stalled: Sequence[Stalled],
    terms: str,
    open_slices: Mapping[int, Capacity],
    budget_holds_all: bool,
) -> list[Pod]:
    """`terms` are those that a new pod of the job would have."""
    recalled: list[Pod] = []
    kept: list[Pod] = []
    for pod in sorted((each.pod for each in stalled), key=lambda pod: pod.try_spec.task):
        # To move a gated pod to another slice would cost it its place in Kueue's queue.
        has_room = open_slices.get(pod.try_spec.slice) == pod.try_spec.capacity or (
            bool(pod.gates) and budget_holds_all
        )
        is_current = pod.try_spec.terms == terms and has_room
        (kept if is_current else recalled).append(pod)
    room = max(0, snapshot.slots - (len(snapshot.submitted) - len(stalled)))
    allowed = min(room, 1) if is_hopeless(snapshot, stalled) else room
    return recalled + kept[allowed:]


def to_move_off_spot(stalled: Sequence[Stalled], spare: dict[int, Resources], patience: float) -> list[Pod]:
    """Spot pods that have waited long enough, as far as dedicated slices have room. It is taken out of `spare`."""
    moved = []
    for pod, seconds, _ in stalled:
        if pod.finds_no_node and pod.try_spec.capacity == "Spot" and seconds >= patience:
            number = next((number for number, room in spare.items() if pod.try_spec.request.fits(room)), None)
            if number is not None:
                spare[number] = spare[number].minus(pod.try_spec.request)
                moved.append(pod)
    return moved
