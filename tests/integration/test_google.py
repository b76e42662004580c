import pytest
from google.cloud import batch_v1

from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.google_key import key_credentials
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings
from tests.support.cluster import JOB, POOL, condition, eventually
from tests.support.storage import storage_for

SPOT, STANDARD = 2, 1
WHOLE_VM = {"cpu": 4}


@pytest.fixture
def waves(kube, google):
    """This test's Batch jobs, oldest first."""
    return lambda: [job for job in google.jobs.values() if job.message.labels["poolkeeper-namespace"] == kube.name]


def model(wave):
    return wave.message.allocation_policy.instances[0].policy.provisioning_model


async def test_pools_of_one_region_share_the_free_quota(kube, google):
    google.behaviour.quotas["N2_CPUS"], google.behaviour.other_usage = 20, {"N2_CPUS": 6}
    for name in ("a", "b"):
        await kube.pool("google", name=name, maxNodes=10)
        await kube.job(name, "sleep 0.2", pool=name, count=8, resources=WHOLE_VM)
    assert "N2_CPUS" in await kube.shows(JOB, "b", "Admitted", "WaitingForQuota")
    await kube.succeeded("a")
    await kube.succeeded("b")
    assert (google.quota_events, google.peak_usage["N2_CPUS"]) == (0, 12)


async def test_a_job_that_can_never_fit_names_the_quota_and_the_gap(kube, google):
    google.behaviour.quotas["N2_CPUS"] = 1
    await kube.pool("google")
    await kube.job()
    assert "N2_CPUS, whose limit is 1: 3 too few" in await kube.shows(JOB, "job", "Admitted", "ExceedsQuota")
    await kube.shows(POOL, "pool", "QuotaBlocked", "QuotaExceeded")
    assert google.calls["CreateJob"] == 0
    google.behaviour.quotas["PREEMPTIBLE_CPUS"] = 4
    await kube.succeeded()


async def test_a_limit_that_compute_does_not_report_can_be_given(kube, google):
    google.behaviour.quotas["CPUS_PER_VM_FAMILY"] = 4
    await kube.pool("google", google={"machineType": "n4-standard-4", "quotaLimits": {"CPUS_PER_VM_FAMILY": 4}})
    await kube.job(count=2, resources=WHOLE_VM)
    await kube.succeeded()
    assert google.quota_events == 0


@pytest.mark.parametrize("wording", ["Queued", "CreatingVms"])
async def test_a_quota_event_becomes_a_condition_and_lowers_the_request(kube, google, tasks, waves, wording):
    google.behaviour.quotas["N2_CPUS"], google.behaviour.quota_check = 8, wording
    google.behaviour.compute_readable = False
    await kube.pool("google", maxNodes=4)
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=8, resources=WHOLE_VM)
    assert "N2_CPUS" in await kube.shows(POOL, "pool", "QuotaBlocked", "QuotaExceeded")
    await kube.running(2)
    tasks.open()
    await kube.succeeded()
    first, *later = (wave.group.parallelism for wave in waves())
    # A later wave asks for what is free when it is made, which may be one VM of the two.
    assert (first, tasks.indexes) == (4, list(range(8))) and max(later) <= 2


async def test_a_spot_shortage_moves_work_to_standard_vms_within_their_limit(kube, google, tasks, waves):
    google.behaviour.spot_capacity = 0
    await kube.pool("google", maxNodes=4, spot={"fallback": "WhenShort", "fallbackAfter": "1s", "maxDedicatedNodes": 2})
    await kube.job(script=tasks.note(), count=6, resources=WHOLE_VM)
    await kube.shows(POOL, "pool", "CapacityShort", "AllocationFailed")
    await kube.succeeded()
    assert (model(waves()[0]), google.peak_usage["N2_CPUS"], tasks.indexes) == (SPOT, 8, list(range(6)))


async def test_without_a_fallback_work_waits_for_spot(kube, google, waves):
    google.behaviour.spot_capacity = 0
    await kube.pool("google", maxNodes=4)
    await kube.job(count=4, resources=WHOLE_VM)
    await eventually(lambda: [wave.group.parallelism for wave in waves()] == [4, 1])
    google.behaviour.spot_capacity = None
    await kube.succeeded()
    assert set(map(model, waves())) == {SPOT}


@pytest.mark.parametrize("contrary", [False, True], ids=["usual", "contrary"])
async def test_preemptions_and_vm_faults_spend_no_retry(kube, google, tasks, contrary):
    for switch in ("failed_between_attempts", "shuffle_events", "shuffle_tasks", "unknown_enums", "idle_vms_removed"):
        setattr(google.behaviour, switch, contrary)
    await kube.pool("google")
    await kube.job(script=f"{tasks.note('$TASK_ATTEMPT')}; {tasks.gate()}")
    for tries, fault in enumerate([50001, 50002, 50003, 50004, 50006], 1):
        await eventually(lambda tries=tries: len(tasks.lines) == tries)
        assert google.preempt() if fault == 50001 else google.break_vm(fault)
    await eventually(lambda: len(tasks.lines) == 6)
    tasks.open()
    assert ((await kube.succeeded())["preemptions"], set(tasks.lines)) == (5, {"1"})


async def test_interruptions_have_a_limit_of_their_own(kube, google, tasks):
    await kube.pool("google", google={"maxInterruptions": 1})
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", retries=5)
    for tries in (1, 2):
        await eventually(lambda tries=tries: len(tasks.lines) == tries)
        google.preempt()
    assert [failure["reason"] for failure in (await kube.ended())["recentFailures"]] == ["TooManyInterruptions"]


async def test_tasks_stopped_by_a_siblings_failure_go_again_for_free(kube, google, tasks):
    google.behaviour.failure_stops_siblings = True
    await kube.pool("google", maxNodes=1)
    script = f"[ $TASK_INDEX = 1 ] && exit 9; sleep 0.5; {tasks.note('$TASK_INDEX.$TASK_ATTEMPT')}"
    await kube.job(script=script, count=6, expectedTaskDuration="1ms")
    status = await kube.ended()
    assert (status["failedIndexes"], sorted(tasks.lines)) == ("1", ["0.1", "2.1", "3.1", "4.1", "5.1"])


@pytest.mark.parametrize("goes_on", [True, False])
async def test_in_order_is_one_job_where_that_keeps_its_promises(kube, google, tasks, waves, goes_on):
    google.behaviour.in_order_continues_after_failure = goes_on
    await kube.pool("google", capacity="Dedicated")
    await kube.job(script=f"{tasks.note()}; [ $TASK_INDEX != 1 ]", count=4, schedulingPolicy="IN_ORDER")
    assert ((await kube.ended())["failedIndexes"], tasks.lines) == ("1", ["0", "1", "2", "3"])
    assert [wave.group.task_count for wave in waves()] == ([4] if goes_on else [4, 2])
    assert {(wave.group.scheduling_policy, wave.group.parallelism) for wave in waves()} == {(2, 1)}


async def test_indexes_and_items_stay_right_in_large_and_scattered_waves(kube, tasks, waves):
    items = [f"it's $n{index} \"{'x' * 30}" for index in range(440)]
    await kube.pool("google", maxNodes=1, google={"waveDuration": "1h"})
    script = f"{tasks.note('$TASK_INDEX $TASK_ATTEMPT $TASK_ITEM')}; [ $((TASK_INDEX % 2 + TASK_ATTEMPT)) -gt 1 ]"
    await kube.job(script=script, items=items, image="alpine", retries=1, expectedTaskDuration="1ms")
    await kube.succeeded()
    tries = [(index, attempt) for index in range(440) for attempt in range(1, 3 - index % 2)]
    assert sorted(tasks.lines) == sorted(f"{index} {attempt} {items[index]}" for index, attempt in tries)
    assert [wave.group.task_count for wave in waves()] == [440, 220]


async def test_a_large_early_job_cannot_lock_a_later_one_out(kube):
    await kube.pool("google", maxNodes=1, google={"waveDuration": "1s"})
    await kube.job("large", "sleep 0.2", count=100_000)
    await kube.job("small")
    await kube.succeeded("small")


@pytest.mark.parametrize("replay", ["Original", "AlreadyExists"])
async def test_a_lost_create_reply_ends_in_adoption(kube, google, tasks, waves, replay):
    google.behaviour.replayed_request = replay
    google.behaviour.tasks_listed_after_seconds = 600
    google.fail_next("CreateJob", "lose_reply", 3)
    await kube.pool("google")
    await kube.job(script=tasks.note(), count=3)
    await kube.succeeded()
    assert (len(waves()), tasks.indexes) == (1, [0, 1, 2])


async def test_a_job_that_fails_before_it_has_tasks_says_why_and_quotes_no_secret(kube, google, waves):
    google.behaviour.reject_jobs = "the subnetwork does not exist"
    await kube.secret("net", {"name": "subnetwork"})
    await kube.pool("google")
    await kube.job(retries=3, env=[{"name": "NET", "valueFrom": {"secretKeyRef": {"name": "net", "key": "name"}}}])
    assert "the [hidden] does not exist" in await kube.shows(JOB, "job", "Failed", "CloudRejected")
    assert len(waves()) == 1


@pytest.mark.parametrize("verb", ["delete_job", "cancel_job"])
async def test_a_job_that_someone_else_ends_goes_again_for_free(kube, google, tasks, waves, verb):
    await kube.pool("google")
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}")
    await kube.running(1)
    settings = Settings(google_batch_endpoint=google.batch_endpoint, cloud_ca_file=kube.sandbox.certificate.cert_file)
    project = Project("my-project", "europe-west4", key_credentials(google.key_json), settings, Pace())
    await getattr(project.client, verb)(name=f"{project.parent}/jobs/{waves()[0].id}")
    await project.close()
    await eventually(lambda: len(tasks.lines) == 2)
    tasks.open()
    await kube.succeeded()


async def test_what_real_jobs_need_reaches_google(kube, google, tasks, waves):
    secret = "projects/my-project/secrets/token/versions/latest"
    google.secrets[secret] = "from the vault"
    settings = {
        "machineType": "n1-standard-4",
        "gpuType": "nvidia-tesla-t4",
        "zones": ["europe-west4-a"],
        "bootDisk": {"sizeGb": 100},
        "network": {"network": "projects/p/global/networks/n", "subnetwork": "s", "externalIp": False},
        "serviceAccount": "runner@my-project.iam.gserviceaccount.com",
        "labels": {"Cost.Centre": "R&D", "2026": "yes"},
        "extraJobFields": {"priority": 7, "allocation_policy": {"instances": [{"installOpsAgent": True}]}},
    }
    await kube.pool("google", google=settings, node={"cpu": 4, "gpu": 1})
    volumes = [
        {"gcs": "gs://bucket/refs", "mountPath": "/refs", "readOnly": True},
        {"nfs": {"server": "10.0.0.2", "path": "/home"}, "mountPath": "/home"},
    ]
    env = [{"name": "TOKEN", "valueFrom": {"secretManager": secret}}]
    await kube.job("my.job", tasks.note("$TOKEN"), image="alpine", env=env, volumes=volumes, resources={"gpu": 1})
    status = await kube.succeeded("my.job")
    (wave,) = waves()
    allocation, task = wave.message.allocation_policy, wave.group.task_spec
    instance = allocation.instances[0]
    assert tasks.lines == ["from the vault"]
    assert (instance.policy.accelerators[0].count, instance.install_gpu_drivers, instance.install_ops_agent) == (
        1,
        1,
        1,
    )
    assert (instance.policy.boot_disk.size_gb, wave.message.priority) == (100, 7)
    assert allocation.network.network_interfaces[0].no_external_ip_address
    assert allocation.service_account.email == settings["serviceAccount"]
    assert {"cost-centre": "r-d", "x-2026": "yes", "poolkeeper-job": "my-job"}.items() <= dict(
        allocation.labels
    ).items()
    assert task.volumes[0].gcs.remote_path == "bucket/refs/"
    assert task.runnables[0].container.volumes[0] == f"{task.volumes[0].mount_path}:/refs:ro"
    assert wave.message.logs_policy.destination == batch_v1.LogsPolicy.Destination.CLOUD_LOGGING
    assert wave.id.removesuffix("0") in status["logs"]


async def test_an_instance_template_replaces_the_policy(kube, google, waves):
    google.behaviour.instance_templates = {"workers": "n2-standard-4"}
    await kube.pool("google", google={"instanceTemplate": "workers"})
    await kube.job()
    await kube.succeeded()
    assert waves()[0].message.allocation_policy.instances[0].instance_template == "workers"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"node": {"cpu": 8}}, "n2-standard-4 has 4 cores"),
        ({"google": {"zones": ["us-east1-b"]}}, "not in region"),
        ({"google": {"extraJobFields": {"colour": "red"}}}, "colour"),
    ],
)
async def test_a_pool_that_cannot_work_says_so_before_any_job(kube, fields, message):
    await kube.pool("google", **fields)
    assert message in await kube.shows(POOL, "pool", "Ready", "InvalidSpec")


async def test_observe_submits_nothing(kube, google):
    await kube.pool("google", scaling={"mode": "Observe"})
    await kube.job(count=5)
    assert condition(await kube.until(POOL, "pool", lambda status: status["demand"] == 8), "Ready")["status"] == "True"
    await kube.shows(JOB, "job", "Admitted", "PoolPaused")
    assert google.calls["CreateJob"] == 0


async def test_without_cloud_logging_output_is_kept_on_the_storage(kube, google):
    storage = storage_for("google", kube)
    await kube.secret("reader", {"key.json": google.key_json})
    await kube.pool("google", storage=storage.spec | {"credentialsSecret": "reader"}, google={"cloudLogging": False})
    await kube.job(script="echo out; echo why >&2; exit 3", image="alpine", taskTimeout="1h")
    status = await kube.ended()
    assert status["recentFailures"][0]["output"] == "out\nwhy"
    assert status["logs"].startswith(f"{storage.spec['url']}/.poolkeeper/logs/")
    assert await kube.poolkeeper("logs", "job") == (0, "out\nwhy\n")
    assert not google.calls["ListLogEntries"]
    await kube.request("DELETE", "secrets/reader")
    code, output = await kube.poolkeeper("logs", "job")
    assert code == 1 and "Secret reader" in output and f"gcloud storage cat '{status['logs']}0/output-" in output
