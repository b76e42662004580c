import json

import pytest
import yaml
from click.testing import CliRunner

from poolkeeper.cli.main import main
from poolkeeper.simulation import parallel
from tests.support.cluster import pool_spec
from tests.support.shared_data import REPOSITORY

MANIFEST = (REPOSITORY / "examples/deadline/blast.yaml").read_text().replace("count: 480", "count: 32")


ZONES = (REPOSITORY / "examples/deadline/zones.yaml").read_text().replace("count: 480", "count: 16")


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*options, manifest=MANIFEST, **files):
        for name, text in (files | {"manifest": manifest}).items():
            (tmp_path / name).write_text(text)
        return CliRunner().invoke(main, ["simulate", "manifest", *options])

    return invoke


def trace(*nodes, gap=300):
    return json.dumps({"metadata": {"gap_seconds": gap}, "data": nodes})


def runs(result):
    return {run["policy"]: run for run in json.loads(result.stdout)["runs"]}


def test_time_and_cost_come_out_as_worked_by_hand(simulate):
    options = ("--json", "--trace", "t", "--task-spread", "0", "--task-duration", "1h", "--boot", "10m")
    found = runs(simulate(*options, t=trace(16)))
    assert list(found) == ["Dedicated", "Never", "WhenShort", "ForDeadlines"]
    # A boot and two rounds, then five minutes' wait and a moment to leave, on 16 nodes.
    assert found["Dedicated"]["finishSeconds"] == 7800
    assert found["Dedicated"]["cost"] == pytest.approx(16 * 135 / 60, rel=0.01)
    assert found["Never"]["cost"] == pytest.approx(0.3 * found["Dedicated"]["cost"])


def test_preemption_loses_the_work_in_hand(simulate):
    options = ("--json", "--trace", "t", "--task-spread", "0", "--task-duration", "1h")
    never = runs(simulate(*options, t=trace(16, 0, *[16] * 20, gap=34 * 60)))["Never"]
    assert (never["preemptions"], never["lostTaskHours"]) == (16, 8)


def test_formula_files_are_compared_and_drawn(simulate, tmp_path):
    result = simulate("--json", "--formula", "two", "--plot", "p.png", two="\ufeff$TargetDedicatedNodes = 2;\r\n")
    assert runs(result)["two"]["finishSeconds"] == pytest.approx(16 * 26 * 60, rel=0.1)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_one_core_gives_the_same_answer_as_several(simulate, monkeypatch):
    def answer(cores):
        monkeypatch.setattr(parallel, "_usable_cores", lambda: cores)
        return list(runs(simulate("--json")).items())

    assert answer(1) == answer(3)


def test_a_formula_that_fails_says_why(simulate):
    result = simulate("--formula", "f", f="$TargetDedicatedNodes = max(16, $ActiveTasks.GetSample(TimeInterval_Hour));")
    assert "Insufficient data from data set: $ActiveTasks" in result.stdout


def test_a_seed_gives_the_same_answer_and_calls_it_a_simulation(simulate):
    assert simulate().stdout == simulate().stdout != simulate("--seed", "1").stdout
    assert "not a bill" in simulate().stdout


def test_each_pool_has_its_own_trace_and_is_compared_with_all_together(simulate, tmp_path):
    traces = ("--trace", "none", "--trace", "north=plenty")
    found = runs(
        simulate(
            "--json", *traces, "--plot", "p.svg", manifest=ZONES.replace("20h", "3h"), none=trace(0), plenty=trace(16)
        )
    )
    assert list(found)[4:] == ["west alone", "north alone", "azure alone"]
    assert found["ForDeadlines"]["pools"]["north"]["succeeded"] == 16
    assert found["ForDeadlines"]["cost"] < found["west alone"]["cost"] / 2
    assert "spot in north" in (tmp_path / "p.svg").read_text()


def test_several_runs_count_those_on_time_and_start_further_into_the_trace(simulate):
    result = simulate(
        "--runs", "2", "--trace", "t", manifest=MANIFEST.replace("20h", "3h"), t=trace(16, 0, gap=5 * 3600)
    )
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    assert "in 1 of 2" in rows["Never"] and "in 2 of 2" in rows["ForDeadlines"]
    assert result.stderr.splitlines() == ["Simulated 1 of 2 runs", "Simulated 2 of 2 runs"]


@pytest.mark.parametrize(
    "table",
    [
        "index,item,outcome,seconds\n1,b,Succeeded,7200.0\n0,a,Interrupted,9\n0,a,Succeeded,60\n2,c,Error,99999\n",
        '\ufeff\r\nIndex; Seconds ;\r\n0;"60";\r\n\r\n1;7200;\r\n',
    ],
)
def test_real_task_times_are_read_as_saved(simulate, table):
    manifest = MANIFEST.replace("count: 32", "count: 2")
    assert (
        runs(simulate("--json", "--task-times", "t", manifest=manifest, t=table))["Dedicated"]["finishSeconds"] == 7440
    )


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        (["--trace", "t"], {"t": "1,2,3"}, "t: Extra data"),
        (["--trace", "t"], {"t": trace()}, "trace.data"),
        (["--trace", "t"], {"t": trace(1, -1)}, "trace.data.1"),
        (["--formula", "f"], {"f": "x = ;"}, "f: Line 1, Col 5"),
        (["--trace", "typo=t"], {"t": trace(1)}, "no pool typo, only overnight"),
        (["--trace", "overnight=absent"], {}, "does not exist"),
        (["--task-times", "t"], {"t": "INDEX TIME"}, "no column named seconds"),
        (["--task-times", "t"], {"t": "index;seconds\n0;1,5"}, "row 2 has '1,5'"),
        (["--boot", "soon"], {}, "not a duration"),
        (["--task-duration", "0s"], {}, "must be more than 0s"),
        (["--pool", "other"], {}, "choose one of overnight"),
        ([], {"manifest": MANIFEST.replace("resources: {cpu: 8}", "resources: {cpu: 9}")}, "can never fit"),
        ([], {"manifest": MANIFEST.replace("pool: overnight", "pool: typo")}, "an ArrayJob that names it"),
    ],
)
def test_bad_input_names_its_cause(simulate, options, files, message):
    result = simulate(*options, **files)
    assert result.exit_code and message in result.stderr


def manifest_of(*objects):
    return yaml.safe_dump_all(
        {"apiVersion": "poolkeeper.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, name, spec in objects
    )


def cloud_pool(backend="azure", **fields):
    return "ElasticPool", "cloud", pool_spec(backend, **fields)


def array_job(name="job", duration="30m", cpu=4, **fields):
    spec = {"count": 2, "command": ["true"], "expectedTaskDuration": duration, "resources": {"cpu": cpu}}
    return "ArrayJob", name, spec | ({} if "pools" in fields else {"pool": "cloud"}) | fields


def on_plenty_of_spot(simulate, *objects):
    return simulate("--json", "--trace", "t", "--task-spread", "0", t=trace(2), manifest=manifest_of(*objects))


def test_a_job_waits_for_the_jobs_that_it_follows(simulate):
    later = array_job("later", after=[{"job": "job"}, {"job": "elsewhere"}])
    result = on_plenty_of_spot(simulate, cloud_pool(), array_job(), later)
    assert runs(result)["Never"]["finishSeconds"] == pytest.approx((4 + 30 + 30) * 60, abs=60)
    assert "Job later waits for elsewhere, which is taken to have finished." in result.stderr


def test_a_chain_of_jobs_goes_through_the_own_machines(simulate):
    own = "ElasticPool", "own", pool_spec("kubernetes", node={"cpu": 4}, maxNodes=2)
    middle = array_job("middle", pools=["own"], after=[{"job": "job"}])
    last = array_job("last", pools=["own"], after=[{"job": "middle"}])
    result = on_plenty_of_spot(simulate, cloud_pool(), own, array_job(), middle, last)
    assert runs(result)["Never"]["finishSeconds"] == pytest.approx((4 + 3 * 30) * 60, abs=120)


def test_a_job_that_is_left_out_is_named(simulate):
    own = "ElasticPool", "own", pool_spec("local")
    result = on_plenty_of_spot(simulate, cloud_pool(), own, array_job(), array_job("other", pools=["own"]))
    assert list(runs(result)["Never"]["jobFinishSeconds"]) == ["job"]
    assert "Job other runs in none of the simulated pools, and is left out." in result.stderr


def test_jobs_that_are_paired_by_each_task_need_as_many_tasks(simulate):
    later = array_job("later", count=3, after=[{"job": "job", "when": "EachTask"}])
    result = on_plenty_of_spot(simulate, cloud_pool(), array_job(), later)
    assert result.exit_code and "job later has 3 tasks, but job job has 2" in result.stderr


def test_tasks_that_would_time_out_get_a_warning(simulate):
    result = on_plenty_of_spot(simulate, cloud_pool(), array_job(taskTimeout="10m"))
    assert "The taskTimeout of job job would end 2 of its tasks" in result.stderr


def test_a_task_whose_last_try_timed_out_counts_with_the_time_that_it_ran(simulate):
    table = "index,outcome,seconds\n0,Timeout,9000\n0,Succeeded,60\n1,Succeeded,9\n1,Timeout,7200\n2,Error,5\n"
    result = simulate("--json", "--task-times", "t", manifest=MANIFEST.replace("count: 32", "count: 2"), t=table)
    assert runs(result)["Dedicated"]["finishSeconds"] == 7440
    assert "1 task timed out" in result.stderr
    assert "leave out 1 task that never succeeded" in result.stderr


@pytest.mark.parametrize("options", [(), ("--runs", "2")])
def test_a_job_that_stops_at_its_cap_shows_no_saving(simulate, options):
    manifest = manifest_of(cloud_pool(), array_job(count=20, maxCost=1))
    lines = simulate("--trace", "t", *options, t=trace(2), manifest=manifest).stdout.splitlines()
    (row,) = (line for line in lines if line.startswith("Never"))
    assert "never" in row and "%" not in row


def test_a_job_that_was_cancelled_in_part_and_rerun_is_simulated_whole(simulate):
    saved = array_job(cancelIndexes="1", rerun=2, rerunOptions={"rerun": 2, "indexes": "0"})
    assert runs(on_plenty_of_spot(simulate, cloud_pool(), saved)) == runs(
        on_plenty_of_spot(simulate, cloud_pool(), array_job())
    )


def test_the_report_says_that_its_first_row_has_no_cap(simulate):
    assert "ignores maxCost" in simulate(manifest=manifest_of(cloud_pool(), array_job(maxCost=50))).stdout
    assert "maxCost" not in simulate(manifest=manifest_of(cloud_pool(), array_job())).stdout


def test_spot_pods_without_prices_are_free(simulate):
    pods = cloud_pool("kubernetes", node={"cpu": 4}, kubernetes={"spot": {"nodeSelector": {"kind": "spot"}}})
    found = runs(on_plenty_of_spot(simulate, pods, array_job(maxCost=0.01)))["Never"]
    assert found["finishSeconds"] and found["cost"] == 0


def test_a_job_whose_cap_pays_only_for_spot_finishes_once_spot_is_back(simulate):
    manifest = manifest_of(cloud_pool(prices={"spot": 4, "dedicated": 12}), array_job(maxCost=5.5))
    found = runs(simulate("--json", "--trace", "t", t=trace(0, 2, 2, gap=3600), manifest=manifest))["WhenShort"]
    assert found["finishSeconds"] > 3600 and found["dedicatedNodeHours"] == 0


def test_jobs_that_wait_for_each_other_are_refused(simulate):
    jobs = (array_job("a", after=[{"job": "b"}]), array_job("b", after=[{"job": "a"}]))
    assert "these jobs wait for each other" in on_plenty_of_spot(simulate, cloud_pool(), *jobs).stderr


def test_own_machines_cost_only_the_share_that_a_try_books(simulate):
    own = "ElasticPool", "own", pool_spec("local", minNodes=2, prices={"spot": 4, "dedicated": 4})
    job = array_job(cpu=1, count=1, pools=["own", "cloud"])
    found = runs(on_plenty_of_spot(simulate, own, cloud_pool(), job))
    assert found["own alone"]["cost"] == pytest.approx(4 / 4 / 2)


def test_nodes_are_paid_for_through_a_long_scale_down_after(simulate):
    found = runs(on_plenty_of_spot(simulate, cloud_pool(scaling={"scaleDownAfter": "2h"}), array_job()))
    assert found["Dedicated"]["cost"] == pytest.approx(2 * (4 + 30 + 120) / 60, rel=0.02)


def test_a_slot_idles_no_longer_than_a_real_poll_between_short_tasks(simulate):
    found = runs(on_plenty_of_spot(simulate, cloud_pool(), array_job(duration="15s", count=20, parallelism=1)))
    assert found["Never"]["finishSeconds"] <= 4 * 60 + 20 * (15 + 10)


def test_a_google_job_that_fills_part_of_a_vm_gets_whole_waves(simulate):
    job = array_job(duration="10m", cpu=1, count=12, parallelism=1)
    found = runs(on_plenty_of_spot(simulate, cloud_pool("google"), job))
    # Twelve rounds, and a boot for each of at most three waves.
    assert found["Never"]["finishSeconds"] <= (12 * 10 + 3 * 5) * 60
