"""Reads a task's pod from the API server's JSON, cut down to what the backend's decisions need."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.kube_api import Json
from poolkeeper.backends.kubernetes.disruptions import Disruption, disruption_of
from poolkeeper.backends.kubernetes.try_spec import TrySpec

CONTAINER = "task"
_OUR_LABELS = (names.JOB_UID_LABEL, names.INDEX_LABEL)
# The label selector for the pods of all tasks.
TASK_POD_SELECTOR = ",".join(_OUR_LABELS)

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff")


class Stage(Enum):
    """Says how far a pod has come, judged by the task's container as well as the pod's phase."""

    UNSCHEDULED = auto()
    STARTING = auto()
    RUNNING = auto()
    # The task can't run in this pod any more.
    ENDED = auto()


class ContainerExit(NamedTuple):
    """Holds the `terminated` state of the task's container."""

    code: int
    reason: str
    message: str
    at: float | None


@dataclass(frozen=True, slots=True)
class Pod:
    """Holds what the backend needs to know of one try's pod, at one resourceVersion."""

    name: str
    uid: str
    version: int
    try_spec: TrySpec
    created: float
    node: str | None
    stage: Stage
    started: float | None
    exit: ContainerExit | None
    # The deletionTimestamp: when the pod should have gone, if it is being deleted.
    deadline: float | None
    timed_out: bool
    # What ended the pod from outside, if anything did.
    disruption: Disruption | None
    # Why the pod isn't scheduled or doesn't start, in the cluster's words.
    wait_cause: Cause | None
    # Whether the pod's node has stopped reporting.
    node_is_silent: bool
    # The pod's scheduling gates. Kueue holds a pod with one until its queue has quota.
    gates: tuple[str, ...] = ()

    @property
    def deleting(self) -> bool:
        return self.deadline is not None

    @property
    def finds_no_node(self) -> bool:
        if self.stage is not Stage.UNSCHEDULED or self.wait_cause is None:
            return False
        return self.wait_cause.reason is Reason.UNSCHEDULABLE


def pods_path(namespace: str | None, name: str = "") -> str:
    if not namespace:
        return "/api/v1/pods"
    return f"/api/v1/namespaces/{namespace}/pods/{name}".rstrip("/")


def has_our_labels(body: Json) -> bool:
    return all(label in body["metadata"].get("labels", {}) for label in _OUR_LABELS)


def read_pod(body: Json) -> Pod | None:
    """Returns None for a pod that has our labels but isn't a try's, such as a copy that someone made."""
    meta = body["metadata"]
    status = body.get("status", {})
    annotations = meta.get("annotations", {})
    try:
        try_spec = TrySpec.model_validate_json(annotations.get(names.TRY_ANNOTATION, ""))
    except ValidationError:
        return None
    if try_spec.pod_name != meta["name"]:
        return None
    state = _container_state(status)
    ended = state.get("terminated")
    return Pod(
        name=meta["name"],
        uid=meta["uid"],
        version=int(meta["resourceVersion"]),
        try_spec=try_spec,
        created=_epoch(meta["creationTimestamp"]) or 0.0,
        node=body["spec"].get("nodeName"),
        stage=_stage(body, state),
        started=_epoch((ended or state.get("running", {})).get("startedAt")),
        exit=ended and _exit(ended),
        deadline=_epoch(meta.get("deletionTimestamp")),
        timed_out=names.TIMED_OUT_ANNOTATION in annotations or status.get("reason") == "DeadlineExceeded",
        disruption=disruption_of(body, state),
        wait_cause=wait_cause_of_status(status),
        node_is_silent="running" in state and _is_marked_not_ready(status),
        gates=tuple(gate["name"] for gate in body["spec"].get("schedulingGates", ())),
    )


def _is_marked_not_ready(status: Json) -> bool:
    """The node controller marks the pods of a silent node as not ready, while their containers still show as ready.

    A readiness gate that a webhook added looks alike, and doesn't count.
    """
    conditions = _conditions(status)
    ready = conditions.get("Ready", {})
    if ready.get("status") == "True" or ready.get("reason") == "ReadinessGatesNotReady":
        return False
    return conditions.get("ContainersReady", {}).get("status") == "True"


def _conditions(status: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in status.get("conditions", ())}


def _container_state(status: Json) -> Json:
    containers = status.get("containerStatuses", ())
    return next((container["state"] for container in containers if container["name"] == CONTAINER), {})


def _epoch(text: str | None) -> float | None:
    """Returns seconds since the epoch, or None. A container that couldn't be started has 1970 as its start."""
    if not text:
        return None
    seconds = datetime.fromisoformat(text).timestamp()
    return seconds if seconds > 0 else None


def _exit(ended: Json) -> ContainerExit:
    return ContainerExit(
        ended["exitCode"], ended.get("reason", ""), ended.get("message", ""), _epoch(ended.get("finishedAt"))
    )


def _stage(body: Json, state: Json) -> Stage:
    """The container's end is not enough, since the kubelet says that it evicted a pod only with the final phase."""
    status = body.get("status", {})
    if status.get("phase") in ("Succeeded", "Failed"):
        return Stage.ENDED
    if not body["spec"].get("nodeName"):
        # A pod that is being deleted can't be bound any more.
        return Stage.ENDED if "deletionTimestamp" in body["metadata"] else Stage.UNSCHEDULED
    if "terminated" in state:
        # A sidecar that a webhook added would keep the pod running for good.
        has_sidecar = any("terminated" not in container["state"] for container in status["containerStatuses"])
        return Stage.ENDED if has_sidecar else Stage.RUNNING
    return Stage.RUNNING if "running" in state else Stage.STARTING


def wait_cause_of_status(status: Json) -> Cause | None:
    """Returns why a pod with this status isn't scheduled or can't start, in the cluster's words."""
    scheduled = _conditions(status).get("PodScheduled", {})
    # The reason SchedulingGated stays after the last gate has gone, until the scheduler looks at the pod.
    if scheduled.get("status") == "False" and scheduled.get("reason") != "SchedulingGated":
        # The rest of the message is about preempting other pods, and seldom helps.
        message = scheduled.get("message", "").partition(" preemption:")[0].rstrip(". ")
        if scheduled.get("reason") != "Unschedulable":
            return Cause(Reason.POD_NOT_STARTING, message or scheduled.get("reason", ""))
        is_about_claim = "persistentvolumeclaim" in message.lower()
        return Cause(Reason.STORAGE_UNUSABLE if is_about_claim else Reason.UNSCHEDULABLE, message)
    for container in status.get("initContainerStatuses", ()):
        if cause := _waiting_cause(container["state"]):
            return Cause(Reason.POD_NOT_STARTING, f"init container {container['name']}: {cause.message}")
    return _waiting_cause(_container_state(status))


def _waiting_cause(state: Json) -> Cause | None:
    waiting = state.get("waiting", {})
    if waiting.get("reason") not in (*_PULL_FAILURES, *_CREATE_FAILURES):
        return None
    reason = Reason.IMAGE_NOT_PULLED if waiting["reason"] in _PULL_FAILURES else Reason.POD_NOT_STARTING
    return Cause(reason, waiting.get("message") or waiting["reason"])
