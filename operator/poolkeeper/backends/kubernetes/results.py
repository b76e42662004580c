"""Turns the end of a pod into a task event."""

from pyroaring import BitMap

from poolkeeper.api.units import format_duration
from poolkeeper.backends.kubernetes.disruptions import Disruption, EndedBy
from poolkeeper.backends.kubernetes.pods import Pod
from poolkeeper.jobs.task_events import Ended, Interrupted, Outcome, Place, Returned

_START_FAILURES = ("StartError", "ContainerCannotRun")


def place_of(pod: Pod) -> Place:
    started = pod.started
    if not started:
        started = pod.exit.at if pod.exit else None
    return Place(pod.node, pod.try_spec.capacity, pod.try_spec.request, started)


def result_of(pod: Pod, now: float = 0.0) -> Ended | Interrupted | Returned:
    """Returns the task event for a pod that has ended.

    A try that was told to stop has not finished, even if it then exited with 0. `now` is used only for the run time of
    a try that has no recorded end, as on a lost node.
    """
    try_spec = pod.try_spec
    container_exit = pod.exit
    seconds = None
    if container_exit and container_exit.at and pod.started:
        seconds = max(0.0, container_exit.at - pod.started)
    ended = Ended(try_spec.task, try_spec.attempt, Outcome.ERROR, seconds, place=place_of(pod))
    if pod.timed_out and pod.started:
        message = f"ran past taskTimeout of {format_duration(try_spec.timeout or 0)}"
        return ended._replace(outcome=Outcome.TIMEOUT, message=message)
    if pod.disruption or container_exit is None:
        return _disrupted(pod, pod.disruption or Disruption(EndedBy.CLUSTER, ""), ended, now)
    if container_exit.reason in _START_FAILURES:
        # The runtime wraps the cause in several lines of its own.
        said = container_exit.message.rpartition("unable to start container process: ")[2]
        return ended._replace(outcome=Outcome.START_FAILED, message=f"can't run the command: {said}")
    if container_exit.code == 0:
        return ended._replace(outcome=Outcome.SUCCEEDED, exit_code=0)
    outcome = Outcome.OOM_KILLED if container_exit.reason == "OOMKilled" else Outcome.ERROR
    return ended._replace(outcome=outcome, exit_code=container_exit.code)


def _disrupted(pod: Pod, disruption: Disruption, failed: Ended, now: float) -> Ended | Interrupted | Returned:
    """Returns the task event for a pod that was ended from outside. `failed` is the try as a plain failure.

    A disruption that would end the next pod too is a failure, and so spends a retry.
    """
    if disruption.by is EndedBy.DISK_LIMIT:
        # The exit code is left out, since 137 would be read as a lack of memory.
        return failed._replace(message=f"ran out of disk; raise resources.disk. {disruption.message}")
    if disruption.by is EndedBy.INIT_CONTAINER:
        return failed._replace(outcome=Outcome.START_FAILED, message=f"its pod's {disruption.message}")
    if disruption.by is EndedBy.REJECTION or (not pod.started and (pod.deleting or pod.timed_out)):
        return Returned(BitMap([failed.task]))
    return Interrupted(
        failed.task,
        ran_for=_seconds_until_lost(pod, now) if failed.seconds is None else failed.seconds,
        handed_back=True,
        cause=disruption.message,
        place=failed.place,
        is_timed=failed.seconds is not None,
        made_room=disruption.by is EndedBy.PREEMPTION,
    )


def _seconds_until_lost(pod: Pod, now: float) -> float:
    """Estimates a try's run time. A node that has gone reports no end, but the try's time must still be paid for."""
    if not pod.started:
        return 0.0
    return max(0.0, min(now, pod.deadline or now) - pod.started)
