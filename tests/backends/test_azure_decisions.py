"""The Azure backend's deciding code, with no cloud."""

import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from poolkeeper.api.azure import Containers
from poolkeeper.api.pool_status import AzureStatus, NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure import container, launcher, sizes, sizing
from poolkeeper.backends.azure.boot_failures import BootFailures
from poolkeeper.backends.azure.sampling import Sampling
from poolkeeper.planning.pace import Pace
from tests.support.builders import make_pool, make_task

GIB = 2**30
NODE = Resources(4000, 8 * GIB)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Standard_D8ds_v5", (8, 32, 0)),
        ("standard_d16als_v6", (16, 32, 0)),
        ("Standard_D8as_v7", (8, 32, 0)),
        ("Standard_F8als_v7", (8, 16, 0)),
        ("STANDARD_E20s_v3", (20, 160, 0)),
        ("Standard_E8-4ds_v5", (4, 64, 0)),
        ("Standard_F72s_v2", (72, 144, 0)),
        ("Standard_NC96ads_A100_v4", (96, 880, 4)),
        # In these the number is not the cores, or the memory is not in proportion.
        ("Standard_D4_v2", None),
        ("Standard_DS13_v2", None),
        ("Standard_E64_v3", None),
        ("Standard_D64ps_v5", None),
        ("Mix", None),
    ],
)
def test_a_size_is_told_only_where_its_name_is_sure(name, size):
    assert sizes.named(name) == (size and Resources(size[0] * 1000, size[1] * GIB, size[2]))


def test_old_vms_with_no_record_hold_no_more_than_they_have():
    pool, status = make_pool("azure", azure={"vmSize": "Standard_D16ds_v5"}, node={"cpu": 16}), AzureStatus()
    sizing.record_vm_size(pool, status, "standard_d4ds_v5")
    assert (pool.node, pool.next_node.cores) == (Resources(4000, 16 * GIB), 16)
    sizing.record_vm_size(pool, status, "standard_d16ds_v5")
    assert (pool.node.cores, pool.next_node) == (16, None)


@given(st.text(st.sampled_from("$\\{}04cnA%'\"`\n é"), max_size=12))
@example("$PATH\\c\n\n")
def test_no_value_that_the_node_could_expand_is_sent_and_each_arrives_whole(value):
    task = make_task({"TEXT": value}, command=["/usr/bin/printenv", "TEXT"])
    sent = {setting["name"]: setting["value"] for setting in launcher.settings(task.inputs.env)}
    assert not any(map(launcher.may_be_expanded, sent.values()))
    arguments = launcher.arguments(task, NODE, {}, in_container=True)
    assert subprocess.run(arguments, env=sent, capture_output=True, check=True).stdout.decode() == value + "\n"


def test_a_plain_job_needs_no_shell():
    assert launcher.arguments(make_task(command=["tool", "$5"]), NODE, {"TASK_ITEM": "5$"}, True) == ["tool", "$5"]


def test_a_batch_job_from_the_earlier_release_keeps_its_unescaped_value():
    task = make_task({"TEXT": "a\\n$b"}, command=["/usr/bin/printenv", "TEXT"])
    done = subprocess.run(launcher.arguments(task, NODE, {}, True), env=task.inputs.env, capture_output=True)
    assert done.stdout == b"a\\n$b\n"


def test_run_options_are_spaced_except_switches():
    containers = Containers(run_options=["--shm-size=8g", "--env=A=b c", "--privileged=true", "--init=false", "-t"])
    options = container.run_options(containers, make_task(), NODE, "my tool", memory_limit=0, mounts=container.Mounts())
    assert options == "--rm --shm-size 8g --env 'A=b c' --privileged --init=false -t --entrypoint 'my tool'"


def nodes(usable=0, broken=0):
    return PoolNodes(spot=NodeCounts(usable=usable, unusable=broken))


def test_pauses_grow_to_an_hour_while_trial_nodes_fail_and_end_when_one_works():
    failures, spec, now, pauses = BootFailures(Pace()), make_pool("azure").spec, 0, []
    for _ in range(8):
        failures.record(spec, nodes(broken=1), now)
        failures.removed(now)
        pauses.append(next(minutes for minutes in range(100) if failures.most_nodes(now + minutes * 60) == 1))
        now += pauses[-1] * 60
    assert pauses == [0, 4, 8, 16, 32, 60, 60, 60]
    failures.record(spec, nodes(usable=1), now)
    assert failures.most_nodes(now) is None


def test_working_nodes_are_kept_and_a_trial_that_gets_no_node_ends():
    failures, spec = BootFailures(Pace()), make_pool("azure").spec
    failures.record(spec, nodes(5, broken=1), 0)
    failures.removed(0)
    assert failures.most_nodes(0) is None
    failures.removed(600)
    assert [failures.most_nodes(now) for now in (600, 900, 1900)] == [5, 6, None]


def test_one_odd_reading_of_the_samples_is_not_believed():
    sampling, excess, stopped = Sampling(Pace()), [], []
    readings = [(80, 9), (80, 2), (0, 2), (80, 7), (80, 7), (80, 2), (0, 2), (0, 2)]
    for turn, (coverage, tasks) in enumerate(readings):
        sampling.record_tasks(2, turn * 300)
        sampling.record_reading(f"$TargetDedicatedNodes=0;coverage={coverage};tasks={tasks}", turn * 300)
        excess.append(sampling.excess)
        stopped.append(sampling.stopped)
    assert (excess, stopped) == ([0, 0, 0, 0, 5, 0, 0, 0], [False] * 7 + [True])
