"""What becomes of an admitted try before its pod is made, and of its output afterwards. No cluster."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends import kube_api
from poolkeeper.backends.kubernetes.collector import Collector
from poolkeeper.backends.kubernetes.follower import PodFollower
from poolkeeper.backends.kubernetes.pod_body import settings_digest_of
from poolkeeper.backends.kubernetes.pods import ContainerExit, Pod, Stage
from poolkeeper.backends.kubernetes.starter import Starter
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.backends.provider import Context
from poolkeeper.jobs import launcher
from poolkeeper.settings import Settings
from tests.support.builders import ANY_POOL, make_job, make_pool, report, take
from tests.support.config_maps import ConfigMaps


def pool_with(claim):
    return make_pool("kubernetes", node={"cpu": 4}, storage={"persistentVolumeClaim": claim})


def host_of(job):
    return SimpleNamespace(
        persist=AsyncMock(),
        report=lambda _, *task_events: report(job, *task_events),
        resource_uid=lambda ref: ref.uid,
        wake=lambda: None,
    )


def try_spec_of(job, pool):
    place = {"slice": 0, "capacity": "Dedicated", "timeout": None, "expected_seconds": None}
    terms = settings_digest_of(pool.spec, job.task)
    return TrySpec(pool="pool", job=job.ref, task=0, attempt=1, request=job.task.base_request, terms=terms, **place)


@pytest.mark.parametrize("change", ["storage", "hold"])
async def test_a_try_that_was_admitted_before_an_edit_gets_no_pod(change):
    job, pool = make_job(image="busybox", outputs="results"), pool_with("old")
    api = SimpleNamespace(request=AsyncMock(side_effect=kube_api.ApiError(kube_api.NOT_FOUND, "not found")))
    starter = Starter(pool, host_of(job), Context(Settings()), api, None, AsyncMock())
    take(job)
    starter.try_specs[job.ref] = {0: try_spec_of(job, pool)}
    if change == "storage":
        pool.spec = pool_with("new").spec
    else:
        job.pool_states["pool"].wait_cause = Cause(Reason.STORAGE_DIFFERS, "the storage was edited")
    await starter.start(job.snapshot(ANY_POOL))
    assert [call.args[0] for call in api.request.call_args_list] == ["GET"]
    assert (list(job.ready), starter.try_specs[job.ref]) == ([0], {})


@pytest.mark.parametrize(
    ("fields", "code", "ring"),
    [
        ({"outputs": "results"}, launcher.NOTHING_PUBLISHED_EXIT_CODE, "output"),
        ({"outputs": "results"}, launcher.CONFLICT_EXIT_CODE, "failures"),
        ({}, launcher.NOTHING_PUBLISHED_EXIT_CODE, "failures"),
    ],
)
async def test_a_try_with_nothing_to_publish_is_kept_with_the_successes(fields, code, ring):
    job, pool, api = make_job(image="busybox", **fields), pool_with("data"), ConfigMaps()
    api.read_bytes = AsyncMock(return_value=b"T0 said\n")
    permits = SimpleNamespace(secret_values=AsyncMock(return_value=()))
    collector = Collector(pool, host_of(job), api, SimpleNamespace(kept_outputs={}), permits)
    collector.remove = AsyncMock()
    ended = ContainerExit(code, "Error", "", 2.0)
    pod = Pod(
        "pod", "uid", 1, try_spec_of(job, pool), 0.0, "node", Stage.ENDED, 1.0, ended, None, False, None, None, False
    )
    await collector.clear(job.snapshot(ANY_POOL), [pod])
    assert [path.rpartition(job.ref.uid)[2] for path in api.bodies] == [f"-{ring}-0"]


def test_a_pod_that_is_deleted_by_force_has_run_until_its_task_must_have_stopped():
    job, pool = make_job(image="busybox"), pool_with("data")
    take(job)
    # The steady clock counts from another origin than the pod's times do.
    started = 1_800_000_000.0
    clock = Mock()
    try_spec = try_spec_of(job, pool)
    pod = Pod("pod", "uid", 1, try_spec, 0.0, "node", Stage.RUNNING, started, None, None, False, None, None, False)
    watch = SimpleNamespace(vanished={pool.name: [pod]}, by_name={}, of_pool=lambda _: [])
    host = Mock(snapshot=lambda _: job.snapshot(ANY_POOL))
    follower = PodFollower(pool, host, clock, watch, {})
    for seconds in (100, 135):
        clock.steady.return_value = seconds
        clock.now.return_value = started + seconds
        follower.sync([])
    _, interrupted = host.report.call_args.args
    assert (interrupted.cause, interrupted.ran_for) == ("its pod was deleted by force", 135)
