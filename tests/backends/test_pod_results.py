"""What a pod's status says of its task, for statuses that take a particular kubelet or cluster. No cluster."""

import pytest

from poolkeeper.api import names
from poolkeeper.api.units import Resources
from poolkeeper.backends.kubernetes.pods import Stage, read_pod
from poolkeeper.backends.kubernetes.results import result_of
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task_events import Ended, Interrupted, Outcome, Returned

TRY_SPEC = TrySpec(
    pool="pool",
    job=JobRef("lab", "job", "uid", 0),
    task=0,
    attempt=1,
    request=Resources(1000, 0, 0),
    slice=0,
    capacity="Spot",
    timeout=None,
    expected_seconds=None,
    terms="",
)


def at(second):
    return f"2026-01-01T00:00:{second:02}Z"


def exited(code):
    return {"terminated": {"exitCode": code, "startedAt": at(1), "finishedAt": at(10)}}


def notice(reason, second=20, kind="DisruptionTarget"):
    return [{"type": kind, "status": "True", "reason": reason, "lastTransitionTime": at(second)}]


def pod_with(state, phase, metadata=(), sidecar=None, **status):
    meta = {"name": TRY_SPEC.pod_name, "uid": "1", "resourceVersion": "1", "creationTimestamp": at(0), "generation": 1}
    meta |= {"annotations": {names.TRY_ANNOTATION: TRY_SPEC.model_dump_json()}, **dict(metadata)}
    states = {"task": state, "sidecar": sidecar}
    status |= {"phase": phase, "containerStatuses": [{"name": k, "state": v} for k, v in states.items() if v]}
    return read_pod({"metadata": meta, "spec": {"nodeName": "node"}, "status": status})


def deleted_after_report(second):
    report = {"manager": "kubelet", "time": at(second), "fieldsV1": {"f:status": {"f:containerStatuses": {}}}}
    return {"deletionTimestamp": at(30), "managedFields": [report]}


@pytest.mark.parametrize(
    ("reason", "reported", "result"),
    [
        ("EvictionByEvictionAPI", 19, Ended),
        # The node's clock says that it ended at 10, and can't be trusted.
        ("EvictionByEvictionAPI", 20, Interrupted),
        ("EvictionByEvictionAPI", 25, Interrupted),
        ("DeletionByTaintManager", 12, Ended),
        ("DeletionByTaintManager", 19, Interrupted),
        ("TerminationByKubelet", 12, Interrupted),
    ],
)
def test_before_kubernetes_1_34_a_success_stands_if_it_was_reported_before_the_notice(reason, reported, result):
    pod = pod_with(exited(0), "Succeeded", deleted_after_report(reported), conditions=notice(reason))
    assert type(result_of(pod)) is result


def test_a_drain_does_not_turn_a_shutdown_into_a_success():
    deleted = {"deletionTimestamp": at(30), "generation": 2}
    conditions = [{"type": "Initialized", "status": "True", "observedGeneration": 1}, *notice("EvictionByEvictionAPI")]
    status = {"reason": "Terminated", "observedGeneration": 1, "conditions": conditions}
    assert type(result_of(pod_with(exited(0), "Succeeded", deleted, **status))) is Interrupted


@pytest.mark.parametrize("code", [0, 137])
@pytest.mark.parametrize(
    "message",
    [
        "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ",
        'Container task exceeded its local ephemeral storage limit "1Gi". ',
        'Usage of EmptyDir volume "shared-memory" exceeds the limit "1Gi". ',
    ],
)
def test_a_pods_own_disk_use_is_a_failure_that_memory_does_not_explain(message, code):
    result = result_of(pod_with(exited(code), "Failed", reason="Evicted", message=message))
    assert (result.outcome, result.exit_code) == (Outcome.ERROR, None)


def test_a_node_that_runs_short_spends_no_retry():
    status = {"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage. "}
    pod = pod_with(exited(137), "Failed", conditions=notice("TerminationByKubelet"), **status)
    assert type(result_of(pod)) is Interrupted


def test_a_shutdown_is_a_preemption_even_if_the_kubelet_has_lost_the_container():
    unknown = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown", "startedAt": None}}
    assert type(result_of(pod_with(unknown, "Failed", reason="Terminated"))) is Interrupted


@pytest.mark.parametrize("reason", ["OutOfcpu", "NodeAffinity", "NodeShutdown", "Evicted"])
def test_a_rejected_pod_is_no_preemption(reason):
    assert type(result_of(pod_with(None, "Failed", reason=reason, message="Pod was rejected: no"))) is Returned


@pytest.mark.parametrize(
    ("kind", "reason", "has_no_limit"),
    [
        ("DisruptionTarget", "PreemptionByScheduler", True),
        ("TerminationTarget", "WorkloadEvictedDueToPreempted", True),
        ("TerminationTarget", "WorkloadEvictedDueToClusterQueueStopped", True),
        ("TerminationTarget", "WorkloadEvictedDueToDeactivated", False),
        ("DisruptionTarget", "EvictionByEvictionAPI", False),
    ],
)
def test_only_making_room_for_other_work_may_happen_any_number_of_times(kind, reason, has_no_limit):
    pod = pod_with(exited(143), "Failed", deleted_after_report(25), conditions=notice(reason, kind=kind))
    assert result_of(pod).made_room is has_no_limit


def test_a_readiness_gate_is_no_lost_node():
    ready = {"type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady"}
    conditions = [{"type": "ContainersReady", "status": "True"}, ready]
    assert not pod_with({"running": {"startedAt": at(1)}}, "Running", conditions=conditions).node_is_silent


def test_a_sidecar_that_never_starts_does_not_keep_a_finished_task():
    pod = pod_with(exited(0), "Pending", sidecar={"waiting": {"reason": "ImagePullBackOff"}})
    assert (pod.stage, result_of(pod).outcome) == (Stage.ENDED, Outcome.SUCCEEDED)


@pytest.mark.parametrize("reason", ["ImagePullBackOff", "CrashLoopBackOff"])
def test_an_init_container_that_cannot_start_is_named(reason):
    init = [{"name": "istio-proxy", "state": {"waiting": {"reason": reason}}}]
    pod = pod_with({"waiting": {"reason": "PodInitializing"}}, "Pending", initContainerStatuses=init)
    assert pod.wait_cause.message == f"init container istio-proxy: {reason}"


@pytest.mark.parametrize(("metadata", "seconds"), [({"deletionTimestamp": at(8)}, 7), ({}, 50)])
def test_a_try_on_a_node_that_has_gone_has_run_until_its_pod_was_deleted_or_until_now(metadata, seconds):
    pod = pod_with({"running": {"startedAt": at(1)}}, "Failed", metadata, conditions=notice("DeletionByPodGC"))
    assert result_of(pod, now=pod.started + 50).ran_for == seconds
