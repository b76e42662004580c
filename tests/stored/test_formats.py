"""What earlier releases stored. Add a sample for each new format, and never change one."""

import base64
import json
import shutil
import zlib
from pathlib import Path

import pytest
from pyroaring import BitMap

from poolkeeper.api.units import Resources
from poolkeeper.api.usage import UsageSpec
from poolkeeper.backends.azure import ids, marks, pool_body
from poolkeeper.backends.google import names as google_names
from poolkeeper.backends.history import RunId
from poolkeeper.backends.kube_api import config_map_path
from poolkeeper.backends.kubernetes.kept_output import KeptOutput, unpacked
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.controller import restores
from poolkeeper.jobs import migrations
from poolkeeper.jobs.cost import JobAccount
from poolkeeper.jobs.ledger import PoolUsage, StoredCause
from poolkeeper.jobs.records import TryRecord, unpack
from poolkeeper.jobs.task_events import Billed, Ended, Outcome, Place
from poolkeeper.planning.usage_record import QuotaSpend, UsageRecord
from tests.support.builders import make_pool
from tests.support.config_maps import ConfigMaps
from tests.support.launch import Launch

SAMPLES = Path(__file__).parent
UID = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee"
OTHER = "99999999-8888-7777-6666-555555555555"
BEGAN = 1_800_000_000_000


def read_ledger(name):
    return migrations.decode(base64.b64decode((SAMPLES / name).read_text()), UID, 50.0)


@pytest.mark.parametrize("sample", ["ledger-1.txt", "ledger-2.txt"])
def test_earlier_ledger_formats_are_still_read(sample):
    read = read_ledger(sample)
    assert (read.total, read.rerun, read.arrival, read.sheet_digest) == (10, 2, 7, "d")
    assert (read.uid, read.created, list(read.shares), read.next_serial) == (UID, 50.0, ["p"], 5)
    share = read.shares["p"]
    assert [list(part) for part in (read.succeeded, read.failed, share.submitted)] == [[0], [1], [3, 4, 5]]
    assert (read.failures.get(2), read.interruptions.get(3), read.preemptions) == (1, 2, 2)
    assert (read.durations, read.started_at, read.verdict) == ((1, 2.0, 4.0), 100.0, StoredCause("CloudRejected", "no"))
    assert [failure.exit_code for failure in read.recent_failures] == [3, 3, 3]
    assert read.usage.earlier == {3: 5.0}
    (wave,) = share.note["waves"]
    assert (share.backend, share.note["version"]) == ("google", 1)
    assert (wave["number"], wave["seen"], wave["cancelled"]) == (4, True, True)
    assert migrations.decode(migrations.encode(read), "", 0) == read


@pytest.mark.parametrize(
    "stored",
    [{"format": 3}, {"format": 2, "uid": "../../elsewhere"}, {"format": 1, "verdict": 7}, {"format": 1, "failed": "?"}],
)
def test_a_later_or_damaged_ledger_is_refused_rather_than_misread(stored):
    with pytest.raises(ValueError):
        migrations.decode(zlib.compress(json.dumps({"uid": UID, "created": 0, "arrival": 0} | stored).encode()), UID, 0)


@pytest.mark.parametrize(
    "logs",
    [
        f"/var/lib/{OTHER}/state/jobs/{UID}",
        f"Batch job {ids.job_id(UID, OTHER, 12)}",
        f'log_id("batch_task_logs") AND labels.task_group_name:"/jobs/pk-job-{UID.replace("-", "")}-"',
    ],
)
def test_a_restored_job_with_a_ledger_of_format_1_finds_its_uid(logs):
    assert restores.original_job_uid({"logs": logs}, own_uid=OTHER) == UID


@pytest.mark.parametrize(("azure", "uid"), [({}, UID), ({"poolId": f"pk-kept-{UID}"}, OTHER)])
def test_a_restored_pool_without_original_uid_finds_it_unless_it_adopted_its_batch_pool(azure, uid):
    assert restores.original_pool_uid({"azure": azure}, {"azure": {"poolId": f"pk-kept-{UID}"}}, OTHER) == uid


def test_journal_format_1_with_an_entry_cut_short(tmp_path):
    (tmp_path / "jobs" / UID).mkdir(parents=True)
    shutil.copy(SAMPLES / "journal-1.txt", tmp_path / "jobs" / UID / "journal")
    assert list(JobFolder(tmp_path, UID).results()) == [
        Ended(0, 1, Outcome.SUCCEEDED, 0.5, 0),
        Ended(1, 1, Outcome.TIMEOUT, 2.0, None, "late"),
    ]


def test_cloud_ids_and_marks():
    pool = make_pool("azure")
    pool.name = "my.pool" + "x" * 200
    assert pool_body.pool_id(pool, pool.spec.azure) == f"pk-my-pool{'x' * 17}-{pool.uid}"
    assert marks.of_owner(pool)["poolkeeper-owner"] == pool.uid
    assert ids.job_id(UID, pool.uid, 3) == f"pk-{UID}-11111111-3"
    assert ids.task_id(42, 2) == "000042-2"
    assert google_names.job_id(pool.name, UID, 7) == f"pk-my-pool{'x' * 9}-{UID.replace('-', '')}-7"


def test_records_of_format_1_are_still_read():
    assert unpack((SAMPLES / "records-1.txt").read_text()) == [
        TryRecord(0, 7, 2, "Error", 137, 1_800_000_000, 61.5, 2048, 2**31, "pool", "node-a", "Spot", 0.25, "liver"),
        TryRecord(1, 3, 1, "Stopped"),
    ]


def test_a_journal_of_format_2_is_still_read(tmp_path):
    folder = JobFolder(tmp_path, UID)
    folder.path.mkdir(parents=True)
    (folder.path / "journal").write_bytes((SAMPLES / "journal-2.txt").read_bytes())
    place = Place("local-1", "Dedicated", Resources(1000, 8192), 1)
    assert list(folder.results()) == [Ended(0, 1, Outcome.SUCCEEDED, 0.5, 0, "", place, 4096)]


def test_a_try_spec_of_format_1_is_read_and_keeps_its_pod_name():
    try_spec = TrySpec.model_validate_json((SAMPLES / "ticket-1.json").read_text())
    assert (try_spec.job, try_spec.task, try_spec.request) == (("lab", "my.job", UID, 1, 0), 7, Resources(500, 1024, 0))
    assert try_spec.pod_name == "my-job-7-9af645a8fe"


def test_what_an_earlier_release_charged_for_a_running_wave_is_not_charged_again():
    fields = json.loads(zlib.decompress(base64.b64decode((SAMPLES / "ledger-2.txt").read_text())))
    fields["usage"] = {"spend": {"pool": 5.0}}
    usage = migrations.decode(zlib.compress(json.dumps(fields).encode()), UID, 50.0).usage
    account, pool = JobAccount(usage), make_pool("google", prices={"spot": 1, "dedicated": 3})
    account.charge_own_nodes(pool, Billed(4, 5 * 3600, on_spot=True, is_final=False), 100.0)
    assert usage.spend == {"pool": 5}
    account.charge_own_nodes(pool, Billed(4, 7 * 3600, on_spot=True, is_final=True), 200.0)
    assert (usage.spend, usage.open_bills) == ({"pool": 7}, {})


def test_a_ledger_with_an_open_bill():
    fields = {"format": 2, "uid": UID, "created": 50.0, "arrival": 7, "total": 10}
    fields["usage"] = {"spend": {"pool": 5.0}, "open_bills": {"4": 60.0}, "parts": {"pool": {"charged_until": 90.0}}}
    read = migrations.decode(zlib.compress(json.dumps(fields).encode()), UID, 50.0)
    assert (read.usage.open_bills, read.usage.parts["pool"].charged_until) == ({4: 60}, 90)
    assert json.loads(zlib.decompress(migrations.encode(read))) == fields


def test_a_ledger_with_several_pools():
    read = read_ledger("ledger-2-pools.txt")
    assert {share.pool: list(share.submitted) for share in read.shares.values()} == {"west": [3, 4, 5], "own": []}
    assert read.usage.parts == {"west": PoolUsage(2, 0, 1, 90.0, 30.0, 1)}
    assert (read.usage.earlier, read.usage.sampled) == ({3: 30.0}, {9: 45.0})
    assert migrations.decode(migrations.encode(read), "", 0) == read


def test_journal_format_3_tells_runs_of_one_number_apart(tmp_path):
    folder = JobFolder(tmp_path, UID, 1, BEGAN)
    folder.path.mkdir(parents=True)
    shutil.copy(SAMPLES / "journal-3.txt", folder.path / "journal")
    assert [result.task for result in folder.results()] == [0]
    assert [result.task for result in JobFolder(tmp_path, UID, 1).results()] == [5]
    runs = {run: list(tasks) for run, tasks in folder.runs().items()}
    assert runs == {(1, BEGAN): [0], (1, BEGAN + 90_000): [2], (1, 0): [5]}


def test_a_journal_with_a_stopped_try(tmp_path):
    folder = JobFolder(tmp_path, UID, 1, BEGAN)
    folder.path.mkdir(parents=True)
    shutil.copy(SAMPLES / "journal-3-stopped.txt", folder.path / "journal")
    assert folder.stopped_tries() == {2: (3.0, 9.5)}
    assert not list(folder.results())


def test_what_names_a_run_in_a_cloud_and_on_a_pod():
    job = TrySpec.model_validate_json((SAMPLES / "ticket-1-began.json").read_text()).job
    assert job == ("lab", "my.job", UID, 1, BEGAN)
    assert marks.of_run(job) == {"poolkeeper-run-began": "1800000000000"}
    assert [ids.run_number(ids.job_id(UID, OTHER, 3, generation)) for generation in (0, 2)] == [3, 3]
    label = google_names.DIGEST_KEY, google_names.wave_digest(RunId.of(job), 2, BitMap([0, 1, 2, 7]))
    assert label == ("poolkeeper-wave", "718b3439477bbcc9ce3b08266bd5387b")


async def test_kept_output_with_and_without_the_beginning_of_its_run():
    api = ConfigMaps()
    page = json.loads((SAMPLES / "kept-output-1.json").read_text())
    api.bodies[config_map_path("lab", f"poolkeeper-{UID}-output-0")] = page
    kept = await KeptOutput(api, "lab", UID).read_all()
    assert {run: unpacked(tries[7, 2]) for run, tries in kept.items()} == {(1, 0): b"T0 old", (1, BEGAN): b"T0 new"}


def test_a_ledger_with_redos():
    stored = base64.b64decode((SAMPLES / "ledger-2-redos.txt").read_text())
    read = read_ledger("ledger-2-redos.txt")
    assert (read.run, read.run_began, list(read.outdated), read.recipe.outputs) == (3, BEGAN, [4], "out/{item}")
    assert [(list(redo.tasks), redo.redoes_downstream) for redo in read.redos] == [([2, 3], True), ([4], False)]
    (gate,) = read.gates
    assert (list(gate.stale), list(gate.present_pairing.other_rows)) == ([0], [1])
    # No field is dropped, but for a balance of two ways to count the spend.
    fields = json.loads(zlib.decompress(stored))
    del fields["usage"]["parts"]["lab"]["nodes_over_tries"]
    assert json.loads(zlib.decompress(migrations.encode(read))) == fields


def test_what_a_task_has_published(tmp_path):
    launch = Launch(["sh"], tmp_path)
    job = f"{launch.uid}-762069bc"
    files = {
        "out/old": "",
        f".poolkeeper/published/{job}/7": f"@7.0.AbCdEf.{job}\n./out/old\n./out/\n",
        f".poolkeeper/published/claims/out/old/@7.0.AbCdEf.{job}": "",
    }
    for path, text in files.items():
        (launch.storage / path).parent.mkdir(parents=True, exist_ok=True)
        (launch.storage / path).write_text(text)
    assert launch.run('echo >"$TASK_OUTPUT/new"') == 0
    assert launch.stored == {"out/new": "\n"}


def test_usage_format_1_is_still_read():
    spec = UsageSpec.model_validate_json((SAMPLES / "usage-1.json").read_text())
    record = UsageRecord(spec, spec.days)
    assert record.days == {"2027-01-15": {("user-a", "pool", ""): (7200, 3, 6, 0)}}
    assert record.accounts.counted == {UID: {"pool": (7200, 3, 6, 0)}}
    assert record.accounts.quotas == {"team": QuotaSpend(3, {"2027-01": 3})}
    assert record.accounts.recent_use == {"user-a": (7200, BEGAN / 1000)}
