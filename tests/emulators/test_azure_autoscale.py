import time
from datetime import UTC, datetime

import pytest
from azure.batch import models

from poolkeeper.sandbox.azure import AzureEmulator
from tests.emulators.azure_support import FOREVER, Batch, batch_fixture, refused, task_body, until  # noqa: F401

NOTHING = "$TargetLowPriorityNodes = 0"
FOLLOW_TASKS = "$TargetLowPriorityNodes = max(0, $PendingTasks.GetSample(1)); $NodeDeallocationOption = taskcompletion"


async def value_of(batch, expression):
    return float((await batch.evaluate(f"x = {expression}")).results.rpartition("=")[2])


async def value_reaches(batch, expression, least):
    async def reached():
        return await value_of(batch, expression) >= least

    await until(reached)


@pytest.mark.parametrize(
    ("formula", "fields", "code"),
    [
        ("x = = 1", {}, "AutoScalingFormulaSyntaxError"),
        ("x = y", {}, "InvalidAutoScalingSettings"),
        ("x = 1" + " " * 8192, {}, "AutoScalingFormulaTooLong"),
        (NOTHING, {"interval": "PT4M"}, "InvalidPropertyValue"),
        (NOTHING, {"interval": "PT169H"}, "InvalidPropertyValue"),
        (NOTHING, {"targetDedicatedNodes": 0}, "InvalidAutoScalingSettings"),
    ],
    ids=["syntax", "unknown name", "too long", "too often", "too seldom", "with a target"],
)
async def test_invalid_settings_are_refused(batch, formula, fields, code):
    with refused(400, code):
        await batch.add_scaling_pool(formula, **fields)


async def test_a_formula_grows_and_drains_a_pool_unattended(batch):
    await batch.add_scaling_pool(FOLLOW_TASKS)
    await batch.add_job()
    gate = await batch.start_gated()
    gate.touch()
    await batch.nodes_become([])
    pool = await batch.steady()
    assert pool.auto_scale_run.results.startswith("$TargetDedicatedNodes=0;$TargetLowPriorityNodes=0;")
    assert pool["autoScaleEvaluationInterval"] == "PT5M"


async def test_a_failed_run_is_reported_and_changes_nothing(batch):
    batch.behaviour.missing_sample_rate = 1
    await batch.start()
    formula = "$TargetLowPriorityNodes = avg($PendingTasks.GetSample(TimeInterval_Minute * 5))"
    await batch.enable(formula)
    pool = await batch.client.get_pool("pool")
    assert (pool.auto_scale_run.error.code, pool.target_low_priority_nodes) == ("InsufficientSampleData", 1)
    run = await batch.evaluate("x = y")
    assert run.error.code == "AutoScalingFormulaEvaluationError"
    assert "Undefined symbol: y" in run.error["values"][0]["value"]
    assert "$TargetLowPriorityNodes=1" in run.results


async def test_samples_lag_and_stay_complete_when_the_loop_is_late(batch):
    await batch.add_scaling_pool(NOTHING)
    time.sleep(0.1)  # noqa: ASYNC251 - blocks the emulator's loop for ten sample periods
    coverage = "$PendingTasks.GetSamplePercent(TimeInterval_Minute * 3)"
    assert await value_of(batch, coverage) == pytest.approx(100 * 4 / 6, abs=1)
    batch.behaviour.sample_lag_seconds = 0
    assert await value_of(batch, coverage) == 100


@pytest.mark.parametrize(("samples_stopped_jobs", "expected"), [(False, 1), (True, 3)])
async def test_active_tasks_counts_only_tasks_that_could_start(batch, samples_stopped_jobs, expected):
    batch.behaviour.samples_stopped_jobs = samples_stopped_jobs
    await batch.add_job(usesTaskDependencies=True)
    await batch.add_tasks(task_body("a", requiredSlots=4), task_body("b", dependsOn={"taskIds": ["a"]}))
    await batch.add_job("ended")
    await batch.add_tasks(task_body("a"), task_body("b"), job_id="ended")
    await batch.client.begin_terminate_job("ended")
    await batch.add_scaling_pool(NOTHING)
    await value_reaches(batch, "$ActiveTasks.Count()", 1)
    assert await value_of(batch, "max(0, $ActiveTasks.GetSample(1))") == expected


@pytest.mark.parametrize(
    ("resets", "switch_off", "kept"),
    [
        ("never", True, True),
        ("when_switched_on", True, False),
        ("when_switched_on", False, True),
        ("on_every_enable", False, False),
    ],
)
async def test_enabling_may_reset_the_history(batch, resets, switch_off, kept):
    batch.behaviour.resets_history = resets
    await batch.add_scaling_pool(NOTHING)
    await value_reaches(batch, "$PendingTasks.Count()", 1)
    newest = batch.emulator.pools["pool"].samples[-1]
    if switch_off:
        await batch.client.disable_pool_auto_scale("pool")
    await batch.enable(NOTHING)
    assert (newest in batch.emulator.pools["pool"].samples) == kept


async def test_the_clock_of_a_formula_can_be_moved(batch):
    await batch.add_scaling_pool(NOTHING)
    expired = f'time() > time("{datetime.fromtimestamp(time.time() + 3600, UTC):%Y-%m-%dT%H:%M:%SZ}")'
    assert await value_of(batch, expired) == 0
    batch.behaviour.clock_offset_seconds = 7200
    assert await value_of(batch, expired) == 1


async def test_enable_is_limited_to_one_call_in_thirty_seconds(tmp_path, certificate):
    async with AzureEmulator(tmp_path, certificate, speedup=0.1) as emulator:
        batch = Batch(emulator, tmp_path, certificate)
        async with batch.client:
            await batch.add_scaling_pool(NOTHING)
            await batch.enable(NOTHING)
            with refused(503, "TooManyEnableAutoScaleRequests"):
                await batch.enable(NOTHING)


async def test_autoscale_and_manual_sizing_exclude_each_other(batch):
    await batch.start()
    with refused(409, "OperationInvalidForCurrentState"):
        await batch.evaluate(NOTHING)
    await batch.enable("x = 1")
    with refused(409, "OperationInvalidForCurrentState"):
        await batch.resize(2)
    removal = models.BatchNodeRemoveOptions(node_ids=list(batch.emulator.pools["pool"].nodes))
    with refused(409, "OperationInvalidForCurrentState"):
        await batch.client.begin_remove_nodes("pool", removal)
    batch.behaviour.remove_nodes_needs_autoscale_off = False
    await batch.client.begin_remove_nodes("pool", removal)
    assert (await batch.steady()).current_low_priority_nodes == 0


async def test_a_drain_blocks_enable_until_it_is_stopped(batch):
    await batch.start()
    await batch.start_gated()
    await batch.enable(NOTHING + "; $NodeDeallocationOption = taskcompletion")
    with refused(409, "PoolBeingResized"):
        await batch.enable("x = 1")
    batch.behaviour.transition_seconds = FOREVER
    await batch.client.begin_stop_pool_resize("pool")
    assert (await batch.client.get_pool("pool")).allocation_state == "stopping"
    await batch.nodes_become(["running"])


@pytest.mark.parametrize("evaluates", [True, False])
async def test_scheduled_runs_may_pause_during_a_resize(batch, evaluates):
    batch.behaviour.evaluates_during_resize, batch.behaviour.boot_seconds = evaluates, FOREVER
    await batch.add_scaling_pool("$TargetLowPriorityNodes = $TargetLowPriorityNodes + 1")
    await value_reaches(batch, "$PendingTasks.Count()", 11)
    pool = await batch.client.get_pool("pool")
    assert (pool.allocation_state, pool.target_low_priority_nodes > 1) == ("resizing", evaluates)
