"""What an Azure pool and its tasks are sent for storage, with no cloud."""

from dataclasses import replace
from urllib.parse import parse_qs

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.api.job import JobSpec
from poolkeeper.api.storage import StorageAddress
from poolkeeper.backends.azure import container, launcher, pool_body, sas, storage, support, uploads
from poolkeeper.backends.output import TryAddress
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task import TaskSpec
from tests.support.builders import make_pool, make_task

URL = "https://mystore.blob.core.windows.net/work/lab"
STORAGE = {"url": URL, "credentialsSecret": "key"}
SECRETS = {"key": {"accountKey": "a2V5"}}


def body_of(pool):
    return pool_body.build(pool, pool.spec.azure, SECRETS)


def test_the_sas_is_the_one_that_microsofts_library_signs():
    # From generate_container_sas of azure-storage-blob 12.17.0.
    signature = "Lfk6ZUgGGbB/7HEwFOiAi2+KGfWOQx9HAsl+aN7uCKU="
    token = parse_qs(sas.for_uploads(StorageAddress.of(URL), b"key", now=0))
    assert (token["sp"], token["se"], token["sig"]) == (["cw"], ["1970-07-01T00:00:00Z"], [signature])


def test_a_pool_without_storage_keeps_its_digests(monkeypatch):
    # The released digests are of this very pool.
    monkeypatch.setattr(pool_body, "_refuse_what_cannot_boot", lambda *_: None)
    pool = make_pool("azure", azure={"mounts": [{"name": "refs", "nfs": "10.0.0.4:/refs"}]})
    assert [item["value"] for item in body_of(pool)["metadata"][-2:]] == ["c2afab8013a500fc", "c242452868a55015"]


def test_a_pool_says_what_its_storage_lacks():
    with pytest.raises(Problem, match=r"spec.storage needs a credentialsSecret, or the pool needs spec.azure.identity"):
        body_of(make_pool("azure", storage={"url": URL}))
    mounts = [{"name": f"m{number}", "nfs": "nfs.example.org:/refs"} for number in range(10)]
    with pytest.raises(Problem, match=r"10 mounts, and spec.storage takes one"):
        body_of(make_pool("azure", storage=STORAGE, azure={"mounts": mounts}))


def test_a_container_sees_only_the_folder_and_keeps_the_other_mounts():
    pool = make_pool("azure", storage=STORAGE, azure={"mounts": [{"name": "refs", "nfs": "nfs.example.org:/refs"}]})
    body, root = body_of(pool), "$AZ_BATCH_NODE_SHARED_DIR/../fsmounts"
    mounts = container.Mounts.of(body, make_task(), storage.on_nodes(pool.spec, body))
    assert mounts == (False, [f"{root}/_storage/lab:/mnt/storage", f"{root}/refs:{root}/refs"], "")


@pytest.mark.parametrize(
    ("path", "clashes"), [("/mnt", True), ("/mnt/storage/", True), ("/mnt/storage/a", True), ("/mnt/storage2", False)]
)
def test_a_volume_may_not_clash_with_the_storage(path, clashes):
    task = make_task(volumes=[{"poolMount": "refs", "mountPath": path}])
    refusal = support.refusal(task, support.PoolFeatures(True, frozenset(["refs"]), has_storage=True))
    assert ("clashes" in refusal.message if refusal else False) == clashes


def test_files_count_towards_the_size_of_a_request_and_are_never_quoted():
    task = make_task(files={"configMap": "scripts"})
    task = replace(task, inputs=replace(task.inputs, files={"a": b"abc" * 170_000}))
    features = support.PoolFeatures(True, frozenset(), has_storage=False)
    assert support.refusal(task, features) is None
    assert "YWJj" * 8000 in launcher.hidden_values(task)
    crowded = replace(task, inputs=replace(task.inputs, env={"BIG": "x" * 400_000}))
    assert "Azure takes 990" in support.refusal(crowded, features).message


@pytest.mark.parametrize(
    ("name", "options", "is_used"),
    [
        ("work", storage.blobfuse_options(None), True),
        ("other", "", False),
        ("work", "-o ro", False),
        ("work", "--subdirectory=a", False),
    ],
)
def test_an_adopted_pool_uses_a_mount_of_its_own_or_says_so(name, options, is_used):
    spec = make_pool("azure", storage=STORAGE, azure={"poolId": "theirs"}).spec
    blob = {"accountName": "mystore", "containerName": name, "relativeMountPath": "data", "blobfuseOptions": options}
    actual = {"mountConfiguration": [{"azureBlobFileSystemConfiguration": blob}]}
    found, cause = storage.on_nodes(spec, actual), storage.why_not_in_adopted_pool(spec, actual)
    assert (found and found.path, cause is None) == ("data/lab" if is_used else None, is_used)


def test_a_rerun_overwrites_no_output():
    outputs = {"containerUrl": "https://mystore.blob.core.windows.net/logs"}
    archives = uploads.archives(make_pool("azure", storage=STORAGE, azure={"outputs": outputs}).spec)
    tries = [TryAddress(JobRef("ns", "qc", "0123456789", rerun), 7, 2) for rerun in (0, 1)]
    assert [archive.path(tried, "stdout.txt") for archive in archives for tried in tries] == [
        ".poolkeeper/logs/ns/qc-0123456789/0/7/2/stdout.txt",
        ".poolkeeper/logs/ns/qc-0123456789/1/7/2/stdout.txt",
        "ns/qc-01234567/7/2/stdout.txt",
        "ns/qc-01234567/rerun-1/7/2/stdout.txt",
    ]


def test_an_adopted_pools_caching_mount_is_used_only_once_its_options_are_accepted():
    blob = {"accountName": "mystore", "containerName": "work", "relativeMountPath": "data"}
    actual = {
        "mountConfiguration": [{"azureBlobFileSystemConfiguration": blob | {"blobfuseOptions": "-o allow_other"}}]
    }
    spec = make_pool("azure", storage=STORAGE, azure={"poolId": "theirs"}).spec
    assert storage.why_not_in_adopted_pool(spec, actual) is None
    assert "caches" in storage.why_stale_in_adopted_pool(spec, actual).message
    accepted = make_pool("azure", storage=STORAGE | {"mountOptions": ["-o allow_other"]}, azure={"poolId": "theirs"})
    assert storage.why_stale_in_adopted_pool(accepted.spec, actual) is None


def test_nodes_that_an_earlier_release_mounted_with_caches_count_as_lacking_the_storage():
    pool = make_pool("azure", storage=STORAGE)
    body = body_of(pool)
    assert storage.on_nodes(pool.spec, body)
    body["mountConfiguration"][0]["azureBlobFileSystemConfiguration"]["blobfuseOptions"] = "-o allow_other"
    assert storage.on_nodes(pool.spec, body) is None


@pytest.mark.parametrize(
    ("own", "present", "absent"),
    [
        (None, ["-o direct_io", "--attr-cache-timeout=0", "-o allow_other"], []),
        ("--log-level LOG_DEBUG", ["-o direct_io", "--log-level LOG_DEBUG"], []),
        (
            "--file-cache-timeout=600",
            ["--disable-kernel-cache", "--attr-cache-timeout=0"],
            ["direct_io", "e-cache-timeout=0"],
        ),
        ("-o attr_timeout=240", ["-o attr_timeout=240", "-o entry_timeout=0"], ["attr_timeout=0"]),
    ],
)
def test_an_own_blobfuse_option_replaces_only_its_default(own, present, absent):
    options = storage.blobfuse_options(own)
    assert [option for option in present + absent if option in options] == present


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"azure": {"mounts": [{"name": "refs", "nfs": "10.0.0.4:/refs"}]}}, "set azure.subnetId"),
        ({"azure": {"vmSize": "Standard_D8ps_v5"}}, "Arm64"),
        ({"azure": {"vmSize": "Standard_D8_v3"}}, "Generation 1"),
        ({"storage": STORAGE | {"mountOptions": ["--subdirectory=a"]}}, "whole container"),
    ],
)
def test_a_pool_whose_nodes_could_not_work_is_refused(fields, advice):
    with pytest.raises(Problem, match=advice):
        body_of(make_pool("azure", **fields))


@pytest.mark.parametrize(
    "azure", [{"vmSize": "Standard_D8s_v3"}, {"vmSize": "Standard_D8ps_v5", "image": {"sku": "arm"}}]
)
def test_a_size_is_taken_with_an_image_that_may_suit_it(azure):
    assert body_of(make_pool("azure", azure=azure))["vmSize"] == azure["vmSize"]


def test_a_scratch_volume_needs_a_pool_whose_tasks_may_be_root():
    spec = JobSpec.model_validate(
        {"pool": "p", "count": 1, "command": ["c"], "volumes": [{"scratch": {}, "mountPath": "/work"}]}
    )
    features = support.PoolFeatures(True, frozenset(), has_storage=True)
    assert support.refusal(TaskSpec.of(spec, 1, None), features) is None
    assert "runAs" in support.refusal(TaskSpec.of(spec, 1, None), features._replace(may_run_as_root=False)).message
