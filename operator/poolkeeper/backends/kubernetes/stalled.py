"""Decides which stalled pods are taken back, that is deleted, so that their tasks can run elsewhere or later."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.kubernetes.pods import Pod, Stage
from poolkeeper.backends.kubernetes.try_spec import Capacity
from poolkeeper.jobs.snapshot import JobSnapshot

# An autoscaler needs to see every pod that waits. After this many seconds, it is not going to bring a node.
_AUTOSCALER_TIMEOUT = 900.0


class StalledPod(NamedTuple):
    """Holds a pod that has no node yet, or can't start on its node, and for how many seconds that has been so."""

    pod: Pod
    seconds: float
    cause: Cause | None


def is_stalled(pod: Pod) -> bool:
    if pod.deleting:
        return False
    return pod.stage is Stage.UNSCHEDULED or (pod.stage is Stage.STARTING and bool(pod.wait_cause))


def _is_stuck(stalled: StalledPod) -> bool:
    if stalled.cause is None:
        return False
    if stalled.cause.reason is not Reason.UNSCHEDULABLE:
        return True
    return stalled.pod.try_spec.capacity == "Dedicated" and stalled.seconds >= _AUTOSCALER_TIMEOUT


def is_job_stuck(snapshot: JobSnapshot, stalled: Sequence[StalledPod]) -> bool:
    """Whether more pods of the job would only take up the budget.

    A stuck job keeps one pod, which shows when the cause has gone.
    """
    return not snapshot.running and any(map(_is_stuck, stalled))


def pods_to_take_back(
    snapshot: JobSnapshot,
    stalled: Sequence[StalledPod],
    settings_digest: str,
    open_slices: Mapping[int, Capacity],
    budget_holds_all: bool,
) -> list[Pod]:
    """Returns the stalled pods that have outdated settings, have lost their slice, or exceed the job's slots.

    `settings_digest` is the one that a new pod of the job would have.
    """
    outdated: list[Pod] = []
    current: list[Pod] = []
    for pod in sorted((pod for pod, _, _ in stalled), key=lambda pod: pod.try_spec.task):
        slice_is_open = open_slices.get(pod.try_spec.slice) == pod.try_spec.capacity
        # To move a gated pod to another slice would cost it its place in Kueue's queue.
        may_stay_at_gate = bool(pod.gates) and budget_holds_all
        if pod.try_spec.terms == settings_digest and (slice_is_open or may_stay_at_gate):
            current.append(pod)
        else:
            outdated.append(pod)
    not_stalled = len(snapshot.submitted) - len(stalled)
    allowed = max(0, snapshot.slots - not_stalled)
    if is_job_stuck(snapshot, stalled):
        allowed = min(allowed, 1)
    return outdated + current[allowed:]


def has_given_up_on_spot(stalled: StalledPod, spot_wait: float) -> bool:
    return stalled.pod.finds_no_node and stalled.pod.try_spec.capacity == "Spot" and stalled.seconds >= spot_wait


def pods_to_move_off_spot(
    stalled: Sequence[StalledPod], free_dedicated: dict[int, Resources], spot_wait: float, most_pods: float
) -> list[Pod]:
    """Returns the spot pods that have found no node for `spot_wait` seconds, as far as dedicated slices have room.

    `free_dedicated` holds each dedicated slice's free resources. The returned pods' requests are subtracted from it.
    """
    moved: list[Pod] = []
    for waiting in stalled:
        pod = waiting.pod
        if len(moved) < most_pods and has_given_up_on_spot(waiting, spot_wait):
            number = next((number for number, free in free_dedicated.items() if pod.try_spec.request.fits(free)), None)
            if number is not None:
                free_dedicated[number] = free_dedicated[number].minus(pod.try_spec.request)
                moved.append(pod)
    return moved
