"""What the end of a pod means for its task."""

from pyroaring import BitMap

from poolkeeper.api.units import format_duration
from poolkeeper.backends.kubernetes.disruptions import Disruption, EndedBy
from poolkeeper.backends.kubernetes.pods import Pod
from poolkeeper.jobs.task_events import Ended, Interrupted, Outcome, Place, Returned

_START_FAILURES = ("StartError", "ContainerCannotRun")


def place_of(pod: Pod) -> Place:
    started = pod.started or (pod.exit.at if pod.exit else None)
    return Place(pod.node, pod.try_spec.capacity, pod.try_spec.request, started)


def result_of(pod: Pod, now: float = 0.0) -> Ended | Interrupted | Returned:
    """A try that was told to stop has not finished, even if it then exited with 0. `now` times one on a lost node."""
    try_spec, ending = pod.try_spec, pod.exit
    seconds = max(0.0, ending.at - pod.started) if ending and ending.at and pod.started else None
    ended = Ended(try_spec.task, try_spec.attempt, Outcome.ERROR, seconds, place=place_of(pod))
    if pod.timed_out and pod.started:
        message = f"ran past taskTimeout of {format_duration(try_spec.timeout or 0)}"
        return ended._replace(outcome=Outcome.TIMEOUT, message=message)
    if pod.disruption or ending is None:
        return _disrupted(pod, pod.disruption or Disruption(EndedBy.CLUSTER, ""), ended, now)
    if ending.reason in _START_FAILURES:
        # The runtime wraps the cause in several lines of its own.
        said = ending.message.rpartition("unable to start container process: ")[2]
        return ended._replace(outcome=Outcome.START_FAILED, message=f"can't run the command: {said}")
    if ending.code == 0:
        return ended._replace(outcome=Outcome.SUCCEEDED, exit_code=0)
    outcome = Outcome.OOM_KILLED if ending.reason == "OOMKilled" else Outcome.ERROR
    return ended._replace(outcome=outcome, exit_code=ending.code)


def _disrupted(pod: Pod, disruption: Disruption, failed: Ended, now: float) -> Ended | Interrupted | Returned:
    """What would end the next pod too spends a retry. `failed` is the try as a plain failure."""
    if disruption.by is EndedBy.DISK_LIMIT:
        # With no exit code, since 137 would be read as a lack of memory.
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
    """A node that has gone reports no end, and the try has cost all the same."""
    if not pod.started:
        return 0.0
    return max(0.0, min(now, pod.deadline or now) - pod.started)
