"""Works out what ended a pod, if its task didn't end by itself."""

from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from poolkeeper.backends.kube_api import Json

# A container ends with one of these reasons when the runtime has lost track of it, as after a reboot.
_UNKNOWN_ENDS = ("Unknown", "ContainerStatusUnknown")
# The kubelet's words for exceeding the disk limit of a pod, a container or an emptyDir. The reason, Evicted, isn't
# enough, since a node that runs short gives it too.
_DISK_LIMITS = ("ephemeral local storage usage exceeds", "exceeded its local ephemeral storage", "Usage of EmptyDir")
# Conditions that give notice. Kubernetes sets the first on a pod that it is about to end, and Kueue the second.
_NOTICES = ("DisruptionTarget", "TerminationTarget")
# Seconds by which a controller's clock may be ahead of the API server's.
_CLOCK_SKEW = 5.0


class EndedBy(Enum):
    """Says what ended a pod from outside, which decides whether the try spends a retry."""

    # A drain, a deletion, or a node that shut down, ran short or was lost.
    CLUSTER = auto()
    # The scheduler or Kueue gave the pod's place to other work.
    PREEMPTION = auto()
    DISK_LIMIT = auto()
    INIT_CONTAINER = auto()
    # The kubelet refused to run the pod.
    REJECTION = auto()


class Disruption(NamedTuple):
    """Something other than the task ended a pod. The message says what, in the cluster's words if it gave any."""

    by: EndedBy
    message: str


def disruption_of(body: Json, state: Json) -> Disruption | None:
    """Returns what ended the pod, or None if nothing did but its task. `state` is that of the task's container."""
    status = body.get("status", {})
    ended = state.get("terminated")
    notice = _notice(status)
    if status.get("phase") in ("Succeeded", "Failed") and status.get("reason"):
        return _by_kubelet(status, state)
    has_exit_code = ended is not None and ended.get("reason") not in _UNKNOWN_ENDS
    if has_exit_code and _had_ended_before(notice, body):
        return None
    if notice:
        return _by_notice(notice)
    if "deletionTimestamp" in body["metadata"]:
        return Disruption(EndedBy.CLUSTER, "its pod was deleted")
    if status.get("phase") == "Failed" and not has_exit_code:
        if failed_init := _by_init_container(status):
            return failed_init
        return Disruption(EndedBy.CLUSTER, status.get("message") or "its node lost track of it")
    return None


def _notice(status: Json) -> Json | None:
    """Returns the condition which says that the pod is about to be ended, if the pod has one."""
    for condition in status.get("conditions", ()):
        if condition["status"] == "True" and condition["type"] in _NOTICES:
            notice: Json = condition
            return notice
    return None


def _by_kubelet(status: Json, state: Json) -> Disruption:
    message = (status.get("message") or status["reason"]).rstrip(". ")
    if status["reason"] == "Evicted" and any(words in message for words in _DISK_LIMITS):
        return Disruption(EndedBy.DISK_LIMIT, message)
    # A kubelet that restarts can reject a pod that was running. One that evicts a pod often loses its start time.
    has_started = any(details.get("startedAt") for details in state.values())
    if not has_started and (not state or message.startswith("Pod was rejected")):
        return Disruption(EndedBy.REJECTION, message.removeprefix("Pod was rejected: "))
    return Disruption(EndedBy.CLUSTER, message)


def _by_notice(notice: Json) -> Disruption:
    """Only an eviction that made room for other work counts as a preemption.

    Kueue also evicts a pod that is slow to start or runs too long, which could go on for ever.
    """
    reason = notice.get("reason", "evicted")
    made_room = reason == "PreemptionByScheduler" or reason.endswith(("Preempted", "QueueStopped"))
    return Disruption(EndedBy.PREEMPTION if made_room else EndedBy.CLUSTER, notice.get("message") or reason)


def _by_init_container(status: Json) -> Disruption | None:
    """Returns the last init container that failed, if any did. Only a webhook adds init containers.

    A sidecar is listed among them too, and may have been killed after another had failed.
    """
    failures = []
    for container in status.get("initContainerStatuses", ()):
        ended = container["state"].get("terminated", {})
        if ended.get("exitCode") and ended.get("reason") not in _UNKNOWN_ENDS:
            failures.append(f"init container {container['name']} exited with code {ended['exitCode']}")
    return Disruption(EndedBy.INIT_CONTAINER, failures[-1]) if failures else None


def _had_ended_before(notice: Json | None, body: Json) -> bool:
    """Whether the task had ended by itself before its pod was given notice or deleted.

    A drain gives notice to a finished pod too, and deletes it. Only proof of the order counts, since a task can exit
    with 0 on SIGTERM.
    """
    meta = body["metadata"]
    status = body["status"]
    if notice and notice.get("reason") == "TerminationByKubelet":
        return False
    # A deletion raises the generation. From Kubernetes 1.34, the kubelet says which one it last saw.
    if "deletionTimestamp" in meta and _kubelet_reports_generation(status):
        return bool(status["observedGeneration"] < meta.get("generation", 0))
    return notice is not None and _was_reported_before(notice, meta)


def _kubelet_reports_generation(status: Json) -> bool:
    """Whether the status's observedGeneration comes from the kubelet.

    The scheduler writes that field too, and under an older kubelet the scheduler's value stays for good.
    """
    conditions = status.get("conditions", ())
    from_kubelet = (condition for condition in conditions if condition["type"] in ("Initialized", "ContainersReady"))
    return "observedGeneration" in status and any("observedGeneration" in condition for condition in from_kubelet)


def _was_reported_before(notice: Json, meta: Json) -> bool:
    """Whether the kubelet last wrote the containers' statuses before the notice was given.

    It goes by the API server's time of that write, since the node's clock may be behind.
    """
    writes = [
        datetime.fromisoformat(entry["time"])
        for entry in meta.get("managedFields", ())
        if "time" in entry and "f:containerStatuses" in entry.get("fieldsV1", {}).get("f:status", {})
    ]
    if not (writes and notice.get("lastTransitionTime")):
        return False
    lead = (datetime.fromisoformat(notice["lastTransitionTime"]) - max(writes)).total_seconds()
    allowed_skew = 0 if notice.get("reason") == "EvictionByEvictionAPI" else _CLOCK_SKEW
    return lead > allowed_skew
