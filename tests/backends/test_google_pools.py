"""What a pool's and a job's fields become on Google."""

import pytest

from poolkeeper.api.conditions import ConditionType, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import machines
from poolkeeper.backends.google.sdk import sent_waves
from poolkeeper.sandbox.google.machines import find_machine
from tests.backends.google_bench import google_fixture, open_pool_fixture  # noqa: F401
from tests.support.builders import make_job
from tests.support.cluster import pool_spec

GIB = 2**30
N4 = {"machineType": "n4-standard-4"}
TWO_GPUS = {"google": {"machineType": "n1-standard-4", "gpuType": "nvidia-tesla-t4"}, "node": {"cpu": 4, "gpu": 2}}
NETWORK, SUBNETWORK = "projects/{}/global/networks/{}", "projects/{}/regions/europe-west4/subnetworks/{}"


def runnable_extras(**fields):
    return {"extraJobFields": {"task_groups": [{"task_spec": {"runnables": [fields]}}]}}


@pytest.fixture
def run(open_pool, google):
    """Runs a job to success, and returns its last Batch job."""

    async def run(job=None, **pool):
        job = job or make_job()
        await open_pool(**pool).finish(job)
        assert job.ledger.verdict is None, job.ledger.recent_failures
        return list(google.jobs.values())[-1]

    return run


@pytest.mark.parametrize(
    ("settings", "disk"),
    [
        ({}, ("pd-balanced", 0)),
        (N4, ("hyperdisk-balanced", 0)),
        (N4 | {"bootDisk": {"type": "pd-balanced"}}, ("hyperdisk-balanced", 0)),
        ({"bootDisk": {"type": "pd-balanced", "sizeGb": 10}}, ("pd-balanced", 30)),
        ({"machineType": "c3-standard-4", "bootDisk": {"type": "hyperdisk-balanced"}}, ("hyperdisk-balanced", 0)),
    ],
)
async def test_the_boot_disk_suits_the_machine(run, settings, disk):
    sent = (await run(google=settings)).message.allocation_policy.instances[0].policy.boot_disk
    assert (sent.type_, sent.size_gb) == disk


@pytest.mark.parametrize(("disk", "quota"), [("5Gi", 30), ("20Gi", 90)])
async def test_a_boot_disk_is_budgeted_at_googles_size(run, google, disk, quota):
    google.behaviour.quotas["SSD_TOTAL_GB"] = quota
    await run(make_job(4, resources={"disk": disk}))
    assert (google.peak_usage["SSD_TOTAL_GB"], google.quota_events) == (quota, 0)


@pytest.mark.parametrize(
    ("network", "project", "names"),
    [
        ({"network": "default", "externalIp": False}, "my-project", ("default", "default")),
        ({"network": NETWORK.format("host", "default"), "externalIp": False}, "host", ("default", "default")),
        ({"network": "lab", "subnetwork": "west"}, "my-project", ("lab", "west")),
        ({"network": NETWORK.format("host", "lab"), "subnetwork": "west"}, "host", ("lab", "west")),
        ({"network": "lab", "subnetwork": SUBNETWORK.format("host", "west")}, "host", ("lab", "west")),
    ],
)
async def test_networks_are_named_in_full(run, network, project, names):
    [sent] = (await run(google={"network": network})).message.allocation_policy.network.network_interfaces
    assert (sent.network, sent.subnetwork) == (NETWORK.format(project, names[0]), SUBNETWORK.format(project, names[1]))


async def test_extra_fields_may_take_away_the_external_address(run):
    extras = {"allocationPolicy": {"network": {"networkInterfaces": [{"noExternalIpAddress": True}]}}}
    [sent] = (await run(google={"extraJobFields": extras})).message.allocation_policy.network.network_interfaces
    assert sent.subnetwork == SUBNETWORK.format("my-project", "default")


async def test_extra_fields_may_name_the_subnetwork(run):
    subnetwork = "regions/europe-west4/subnetworks/west"
    extras = {"allocationPolicy": {"network": {"networkInterfaces": [{"subnetwork": subnetwork}]}}}
    wave = await run(
        google={"network": {"network": "global/networks/lab", "externalIp": False}, "extraJobFields": extras}
    )
    assert wave.message.allocation_policy.network.network_interfaces[0].subnetwork == subnetwork


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"google": N4 | {"bootDisk": {"type": "pd-ssd"}}}, "takes only Hyperdisk"),
        ({"google": {"bootDisk": {"type": "hyperdisk-balanced"}}}, "takes no Hyperdisk"),
        ({"google": {"network": {"network": "lab", "externalIp": False}}}, "set network.subnetwork"),
        ({"google": {"network": {"network": "networks/lab"}}}, "projects/P/global/networks/NAME"),
        ({"google": {"network": {"network": "lab", "subnetwork": "regions/us-east1/subnetworks/s"}}}, "europe-west4"),
        ({"google": {"extraJobFields": {"labels": {"managed-by": "me"}}}}, "is set by poolkeeper"),
        ({"google": {"machineType": "n2-standard-7"}, "node": None}, "no machine type n2-standard-7"),
    ],
)
async def test_a_pool_that_google_would_refuse_says_so_before_any_job(open_pool, fields, advice):
    with pytest.raises(Problem, match=advice) as raised:
        await open_pool(**fields).step()
    assert raised.value.cause.reason is Reason.INVALID_SPEC


async def test_any_user_can_use_a_bucket(run):
    volumes = [{"gcs": "gs://b", "mountPath": "/in", "readOnly": True}, {"gcs": "gs://b", "mountPath": "/out"}]
    reading, writing = (await run(make_job(image="alpine", volumes=volumes))).group.task_spec.volumes
    assert writing.mount_options[:4] == ["--implicit-dirs", "-o allow_other", "--file-mode=777", "--dir-mode=777"]
    assert reading.mount_options == [*writing.mount_options, "-o ro"]


async def test_the_image_pull_does_not_count_against_the_timeout(run, google):
    google.behaviour.run_commands, google.behaviour.image_pull_seconds = False, 0.5 * 30_000
    login = runnable_extras(container={"username": "me", "password": "projects/p/secrets/s/versions/1"})
    wave = await run(make_job(image="private", taskTimeout="100ms"), google=login)
    assert [runnable.container.username for runnable in wave.group.task_spec.runnables] == ["me", "me"]


async def test_a_large_timed_wave_can_be_read_back(run, google):
    google.behaviour.run_commands = False
    job = make_job(300, image="alpine", gpu=1, taskTimeout="30d", expectedTaskDuration="1ms")
    assert list(sent_waves.sent_wave((await run(job, **TWO_GPUS, maxNodes=1000)).message).indexes) == list(range(300))


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"image": "alpine", "taskTimeout": "999999d" * 4}, "taskTimeout"),
        ({"image": "alpine", "resources": {"disk": "1e30"}}, "resources.disk"),
        ({}, "extraJobFields"),
    ],
)
async def test_a_job_that_cannot_be_sent_fails_alone(open_pool, fields, blamed):
    bad, good = make_job(**fields), make_job(image="alpine")
    await open_pool(google=runnable_extras(container={"options": "--init"})).finish(bad, good)
    assert (bad.ledger.verdict.reason, good.ledger.verdict) == (Reason.UNSUPPORTED_BY_BACKEND, None)
    assert blamed in bad.ledger.verdict.message


@pytest.mark.parametrize(
    ("limit", "memory", "theirs", "options"),
    [
        (None, "1Gi", "", ""),
        (True, None, "", ""),
        (True, "1Gi", "--init", f"--memory {GIB} --memory-swap {GIB} --init"),
        (True, "1Ki", "", "--memory 6291456 --memory-swap 6291456"),
        (True, "1Gi", "--memory=2g", "--memory=2g"),
    ],
)
async def test_containers_are_held_to_their_memory_on_request(run, limit, memory, theirs, options):
    extras = runnable_extras(container={"options": theirs})
    wave = await run(make_job(image="alpine", memory=memory), limitMemory=limit, google=extras)
    assert wave.group.task_spec.runnables[0].container.options == options


async def test_the_memory_limit_grows_with_a_retry(run):
    command = ["sh", "-c", "[ $TASK_ATTEMPT = 2 ] || exit 137"]
    wave = await run(
        make_job(image="alpine", memory="1Gi", retries=1, retryMemoryFactor=2, command=command), limitMemory=True
    )
    assert wave.group.task_spec.runnables[0].container.options.startswith(f"--memory {2 * GIB} ")


@pytest.mark.parametrize(
    ("pool", "job", "field"),
    [
        ({"limitMemory": True}, {"memory": "1Gi"}, "limitMemory"),
        (
            {"limitMemory": True, "google": runnable_extras(container={"enableImageStreaming": True})},
            {"image": "a"},
            "limitMemory",
        ),
        ({"google": {"bootDisk": {"sizeGb": 50}}}, {"resources": {"disk": "20Gi"}}, "resources.disk"),
        ({"google": {"machineType": "n1-standard-4", "gpuType": "nvidia-tesla-t4"}}, {}, "gpuType"),
    ],
)
async def test_a_field_without_effect_is_reported_once(open_pool, pool, job, field):
    driven = open_pool(**pool)
    await driven.finish(make_job(**job))
    assert [(reason, field in message) for reason, message in driven.events] == [(Reason.FIELD_IGNORED, True)]


@pytest.mark.parametrize("image", [None, "alpine"])
async def test_tasks_that_share_a_vm_get_gpus_of_their_own(run, tmp_path, image):
    seen = tmp_path / "seen"
    script = f"echo $CUDA_VISIBLE_DEVICES >> {seen}; until [ $(wc -l < {seen}) = 4 ]; do sleep 0.05; done"
    await run(make_job(4, gpu=1, image=image, command=["sh", "-c", script]), **TWO_GPUS)
    assert sorted(seen.read_text().split()) == ["0", "0", "1", "1"]


@pytest.mark.parametrize(("booked", "devices"), [({"gpu": 0}, ""), ({"gpu": 1, "cpu": 4}, "0"), ({"gpu": 2}, None)])
async def test_a_task_with_no_rival_for_gpus_needs_no_shell(run, booked, devices):
    task = (await run(make_job(image="alpine", **booked), **TWO_GPUS)).group.task_spec
    assert task.environment.variables.get("CUDA_VISIBLE_DEVICES") == devices
    assert task.runnables[0].container.entrypoint == "true"


async def test_gpu_locks_do_not_hide_an_extra_volume(run):
    volume = {"gcs": {"remotePath": "b"}, "mountPath": "/mnt/disks/b", "mountOptions": ["--only-dir x"]}
    settings = TWO_GPUS["google"] | {"extraJobFields": {"taskGroups": [{"taskSpec": {"volumes": [volume]}}]}}
    task = (await run(make_job(gpu=1, image="alpine"), **TWO_GPUS | {"google": settings})).group.task_spec
    binds = task.runnables[0].container.volumes
    assert (binds[0], len(binds), task.volumes[0].mount_options) == (
        "/mnt/disks/b:/mnt/disks/b:rw",
        3,
        ["--only-dir x"],
    )


@pytest.mark.parametrize(
    ("settings", "node", "size", "lists"),
    [
        ({}, None, Resources(4000, 15 * GIB), 0),
        ({"machineType": "g2-standard-24"}, {"memory": "1Gi"}, Resources(24_000, GIB, 2), 0),
        (TWO_GPUS["google"], None, Resources(4000, 14 * GIB, 1), 0),
        (TWO_GPUS["google"], {"gpu": 4}, Resources(4000, 14 * GIB, 4), 0),
        ({"machineType": "e2-medium"}, None, Resources(2000, 3 * GIB), 2),
        ({"machineType": "a2-megagpu-16g"}, None, Resources(96_000, 1275 * GIB, 16), 2),
        ({"machineType": "e2-medium"}, {"cpu": 1, "memory": "1Gi"}, Resources(1000, GIB), 0),
    ],
)
async def test_a_node_is_sized_by_name_or_by_asking_once(open_pool, google, settings, node, size, lists):
    driven, job = open_pool(google=settings, node=node), make_job()
    await driven.finish(job)
    assert (driven.pool.node, google.calls["ListMachineTypes"], job.ledger.verdict) == (size, lists, None)
    assert not driven.backend.conditions


async def test_waves_can_end_while_the_node_size_is_unknown(open_pool, google):
    driven, job = open_pool(), make_job(command=["sleep", "600"])
    await driven.until(lambda: job.running, job)
    google.behaviour.compute_readable = False
    driven.pool.spec = PoolSpec.model_validate(pool_spec("google", google={"machineType": "e2-medium"}, node=None))
    while not await driven.backend.withdraw(job.snapshot(driven.pool), erase=True):
        with pytest.raises(Problem, match=r"compute\.machineTypes\.list"):
            await driven.step(job)


@pytest.mark.parametrize(("node", "excess"), [({"cpu": 4, "memory": "17Gi"}, "memory 17Gi"), ({"gpu": 1}, "gpu 1")])
async def test_a_node_larger_than_its_machine_is_reported(open_pool, node, excess):
    driven = open_pool(node=node)
    await driven.step()
    assert excess in driven.backend.conditions[ConditionType.OVERBOOKED].message


def test_names_tell_the_sizes_that_compute_gives():
    for name in [*machines._KNOWN, "custom-2-4096", "n2-custom-4-65536-ext"]:
        machine = find_machine(name)
        assert machines.named(name) == (machine.cpus * 1000, machine.memory_mib * 2**20, machine.gpus), name
    for name in ("e2-medium", "n2-highmem-128", "c3-standard-4-lssd", "e2-custom-micro-1024", "n9-standard-4"):
        assert machines.named(name) is None
