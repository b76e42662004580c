"""Tasks' output and records on Google, and what storage and files add to a Batch job."""

import asyncio
import base64
from dataclasses import replace
from types import SimpleNamespace

import pytest
from google.cloud import batch_v1

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import Accounts
from poolkeeper.backends.google import checks, launcher, log_files, traces
from poolkeeper.backends.google.connection import GoogleConnection
from poolkeeper.backends.google.log_tails import LogTailReader
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.pool_quota import PoolQuota
from poolkeeper.backends.google.provider import GoogleProvider
from poolkeeper.backends.google.sdk import job_body
from poolkeeper.backends.google.states import LogPage, TaskLog, WaveLog
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.files import MAX_FILES_BYTES
from poolkeeper.jobs.task_events import Ended, EndedTry, Interrupted
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings
from poolkeeper.simulation.virtual_time import VirtualClock
from poolkeeper.storage.folder import FolderStore
from tests.backends.google_bench import PATIENT, google_fixture, open_pool_fixture  # noqa: F401
from tests.backends.test_google_pools import TWO_GPUS
from tests.backends.test_google_waves import PACKING, definition_size, wave_of
from tests.support.builders import make_job, make_pool
from tests.support.rig import on_virtual_time

STORAGE = {"url": "gs://my-bucket/work"}
# With this poll, the operator's share of the quota lasts through a test.
STEADY = replace(PATIENT, poll=0.1)


def script(text, count=1, **fields):
    return make_job(count, command=["sh", "-c", text], **fields)


async def endings_of(driven, job):
    """Runs the job until its tasks have ended."""
    driven.backend.withdraw = lambda *_, **__: asyncio.sleep(0, False)
    await driven.until(lambda: job.over, job)
    await asyncio.sleep(driven.context.pace.poll)
    found = await driven.backend.read_log_tails(job.snapshot(driven.pool), job.unread)
    return {tried.task: streams and b"".join(streams).decode() for tried, streams in found.items()}


async def open_reader(driven):
    context = replace(driven.context, settings=driven.context.settings.model_copy(update={"cloud_speedup": 300}))
    return await GoogleProvider().open_output(driven.pool, driven.secret, context)


async def text_of(output):
    return b"".join([(b"!" if chunk.is_stderr else b"") + chunk.content async for chunk in output.read_new()]).decode()


async def test_one_search_serves_many_tries_without_the_pull_of_their_image(open_pool, google):
    google.behaviour.empty_log_pages, google.behaviour.image_pull_seconds = 1, 1
    job = script('echo "{\\"task\\": $TASK_INDEX}"; echo no >&2; exit 1', 10, image="alpine", taskTimeout="1h")
    found = await endings_of(open_pool(pace=STEADY), job)
    assert found == {task: f'{{"task": {task}}}\nno\n' for task in range(10)}
    assert google.calls["ListLogEntries"] == 2


async def test_a_try_with_many_lines_hides_no_other(open_pool, google):
    job = script("[ $TASK_INDEX = 0 ] && echo quiet || { sleep 0.1; seq 50000; }; exit 1", 2)
    found = await endings_of(open_pool(pace=STEADY), job)
    assert found[0] == "quiet\n" and found[1].endswith("\n49999\n50000\n")
    assert google.calls["ListLogEntries"] == 2


async def test_without_the_role_the_operator_asks_once_and_does_without(open_pool, google):
    google.behaviour.logs_readable = False
    driven = open_pool()
    for _ in range(2):
        assert await endings_of(driven, script("echo why; exit 1")) == {0: None}
    assert google.calls["ListLogEntries"] == 1


@on_virtual_time
async def test_all_pools_of_a_project_use_half_of_its_log_quota_at_most():
    clock, calls = VirtualClock(), []
    context = Context(Settings.model_construct(), Pace(), clock, Accounts())

    async def list_log_entries(query, token):
        calls.append(clock.steady())
        return LogPage([], "more")

    async def connect(*_):
        return SimpleNamespace(list_log_entries=list_log_entries)

    async def secret(_):
        return {}

    def reader(region):
        pool = make_pool("google", google={"region": region})
        return LogTailReader(GoogleConnection(pool, secret, context, connect, PoolQuota(pool, context.pace)), context)

    readers = [reader(f"europe-west{number}") for number in range(5)]
    tried = EndedTry(0, 1, True, traces.encode(traces.OutputTrace(TaskLog(WaveLog("uid", 0), 0), 0)))
    for _ in range(30):
        for each in readers * 20:
            assert await each.read([tried]) == {}
        await asyncio.sleep(10)
    assert 20 < max(sum(start <= call < start + 60 for call in calls) for start in calls) <= 30


async def test_logs_waits_out_the_quota_and_gives_every_line_once(open_pool, google):
    driven, job = open_pool(), script("seq 2500; echo '{\"a\": 1}'; echo; printf last >&2")
    await driven.finish(job)
    google.behaviour.empty_log_pages = 2
    google.fail_next("ListLogEntries", "throttle", 2)
    reader = await open_reader(driven)
    output = await reader.find(job.ref, 0, None)
    assert await text_of(output) == "".join(f"{n}\n" for n in range(1, 2501)) + '{"a": 1}\n\n!last\n'
    assert await text_of(output) == ""
    assert await reader.find(job.ref, 0, 2) is await reader.find(job.ref._replace(rerun=1), 0, None) is None
    await reader.close()


async def test_logs_says_what_to_run_when_the_user_has_no_credentials(open_pool):
    reader = await open_reader(open_pool(google={"credentialsSecret": None}))
    with pytest.raises(Problem, match=r"operator's identity.*gcloud logging read .*jsonPayload"):
        await reader.find(make_job().ref, 0, None)


async def test_a_lost_try_and_the_next_each_name_their_vm(open_pool, google):
    driven, task_events = open_pool(), []
    job, report = script('[ "$BATCH_TASK_RETRY_ATTEMPT" = 1 ] || sleep 600; exit 3'), driven.report
    driven.report = lambda ref, *new: (task_events.extend(new), report(ref, *new))
    await driven.until(lambda: job.running, job)
    google.preempt()
    await driven.finish(job)
    lost, ended = (task_event for task_event in task_events if isinstance(task_event, Interrupted | Ended))
    assert lost.is_timed and lost.place.started + lost.ran_for <= ended.place.started and ended.seconds
    assert lost.place.node.isdigit() and ended.place.node.isdigit() and lost.place.node != ended.place.node
    assert lost.place.capacity == ended.place.capacity == "Spot"


TASK = b"[batch_task_logs]2026/09/18 16:11:40 %s: [task_id:task/uid-group0-7/0/0,runnable_index:0] "
OLDER = b"[batch_task_logs]2023/01/02 03:04:05 logging.go:227: INFO: [task_id:uid] Task task/uid-0/0/0/1, %s: "
AGENT = b"[batch_agent_logs]2026/09/18 16:11:40 INFO: docker run -e TOKEN=hidden sh -c 'one\ntwo'\n"
LONG = b"x" * 3000


@pytest.mark.parametrize(
    "files",
    [
        {"output-uid-group0-7.log": AGENT + TASK % b"INFO" + LONG + b"\n" + AGENT + TASK % b"ERROR" + b" why"},
        {"output-other-group0-7-0.txt": OLDER % b"STDOUT" + LONG + b"\n" + OLDER % b"STDERR" + b" why"},
        {
            "stderr-uid-group0-7.log": b" why",
            "stdout-uid-group0-7.log": LONG + b"\n",
            "output-uid-group0-70.log": b"no",
        },
    ],
)
async def test_log_files_are_read_whatever_their_names_and_prefixes(tmp_path, monkeypatch, files):
    monkeypatch.setattr("poolkeeper.storage.folder.CHUNK_BYTES", 50)
    store = FolderStore(tmp_path)
    for name, content in files.items():
        await store.write(f"logs/{name}", content)
    lines = log_files.FileLines(store, TaskLog(WaveLog("uid", 0, "logs"), 7))
    chunks = [chunk async for chunk in lines.read_new(has_ended=True)]
    streams = [b"".join(chunk.content for chunk in chunks if chunk.is_stderr is wanted) for wanted in (False, True)]
    assert streams == [LONG + b"\n", b" why"]


async def test_a_tail_that_starts_within_the_agents_line_shows_none_of_it(tmp_path):
    store = FolderStore(tmp_path)
    await store.write("log", AGENT + b"hidden\n" * 20_000 + TASK % b"ERROR" + b"why\n")
    assert await log_files.read_tail(store, "log") == b"why\n"


def with_files(job, content=b"\xfe" * MAX_FILES_BYTES, **env):
    job.set_inputs(replace(job.task.inputs, files={"blob": content}, env=env))
    return job


def test_files_count_against_the_size_of_a_batch_job():
    fields = {"files": {"configMap": "files"}, "image": "alpine"}
    for item in ("\U0001f9ec" * 4096, "x" * 300):
        job = with_files(make_job(items=[item] * 2000, **fields))
        assert 700_000 < definition_size(job, wave_of(job)) < 1_000_000
    too_large = with_files(make_job(**fields), **dict.fromkeys("ABC", "x" * 100_000))
    (refusal,) = checks.check_task(make_pool("google"), too_large.task)
    assert refusal.reason is Reason.UNSUPPORTED_BY_BACKEND and "1 MB" in refusal.message


def test_an_error_never_quotes_the_files():
    task = with_files(make_job(files={"configMap": "files"}), content := b"password=hunter2" * 100).task
    sent = base64.b64encode(content).decode()
    assert launcher.redact(task, f"bad {sent}, or {sent[:500]}...") == "bad [hidden], or [hidden]..."


def test_a_container_sees_the_storages_folder_and_needs_no_shell_for_it():
    disk = {"taskGroups": [{"taskSpec": {"volumes": [{"deviceName": "scratch", "mountPath": "/mnt/disks/scratch"}]}}]}
    pool = make_pool("google", storage=STORAGE, google={"cloudLogging": False, "extraJobFields": disk})
    job = make_job(image="distroless")
    sent = job_body.build(WaveRequest(pool, PACKING, job.ref, job.task, wave_of(job)))
    task = sent.task_groups[0].task_spec
    container, (_, storage, logs) = task.runnables[0].container, task.volumes
    assert (container.entrypoint, task.environment.variables["TASK_STORAGE"]) == ("true", "/mnt/storage")
    assert container.volumes == ["/mnt/disks/scratch:/mnt/disks/scratch:rw", f"{storage.mount_path}:/mnt/storage:rw"]
    assert storage.gcs.remote_path == "my-bucket/work/" and "-o allow_other" in storage.mount_options
    assert logs.gcs.remote_path == f"my-bucket/work/.poolkeeper/logs/{job.ref.uid}/0/"
    assert sent.logs_policy == batch_v1.LogsPolicy(destination="PATH", logs_path=f"{logs.mount_path}/")


@pytest.mark.parametrize(
    ("path", "clashes"), [("/mnt/storage/", True), ("/mnt/storage/in", True), ("/mnt", True), ("/mnt/storage2", False)]
)
def test_a_volume_may_not_hide_the_storage(path, clashes):
    task = make_job(image="alpine", volumes=[{"gcs": "gs://other", "mountPath": path}]).task
    assert bool(checks.check_task(make_pool("google", storage=STORAGE), task)) == clashes
    assert not checks.check_task(make_pool("google"), task)


async def test_the_launcher_keeps_gpu_locks_and_arguments(open_pool, google):
    text = '#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $1"; flock -n "$TMPDIR/poolkeeper-gpus/$CUDA_VISIBLE_DEVICES" true\n'
    for image in ("alpine", None):
        job = make_job(gpu=1, command=["./blob", "a '$b'"], files={"configMap": "files"}, image=image)
        found = await endings_of(open_pool(pace=STEADY, **TWO_GPUS), with_files(job, text.encode()))
        assert job.ledger.failed and found[0].startswith("0 a '$b'\npoolkeeper: peak memory")
