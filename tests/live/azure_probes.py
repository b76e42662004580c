"""Finds out what Azure Batch does where its documentation is silent."""

import shlex
from functools import partial

from azure.batch import models
from azure.core.exceptions import HttpResponseError

from poolkeeper.api.azure import Containers
from poolkeeper.backends.azure import container
from poolkeeper.backends.azure.wire import epoch
from tests.live.azure_session import Session, fixed_size
from tests.live.probe import NotShown, Undecided, probe_in
from tests.support.builders import make_task

azure_probe = partial(probe_in, Session)

ENDLESS = "sleep 86400"
# Long enough for a scheduled evaluation, and for samples to catch up.
OVER_AN_INTERVAL = 420
# More than can gather again between two calls.
SAMPLES_TO_MISS = 30
# Its user is not root.
NON_ROOT_IMAGE, ITS_USER = "curlimages/curl:8.10.1", "curl_user"
SAMPLE_COUNT, NEWEST_SAMPLE = "$PendingTasks.Count()", "max(0, $PendingTasks.GetSample(1))"
BEFORE_THE_POOL = "$PendingTasks.GetSample(TimeInterval_Day, TimeInterval_Day + TimeInterval_Hour, 0)"


def _shell(script):
    return shlex.join(["/bin/sh", "-c", script])


def _quota_error(pool):
    return next((error["code"] for error in pool.get("resizeErrors") or [] if "Quota" in error["code"]), None)


async def _is_accepted(request):
    try:
        await request
    except HttpResponseError as error:
        if error.status_code not in (400, 409):
            raise
        return False
    return True


@azure_probe("trims_formula", "capitalises_enums", "filters_by_transition_time", "filters_by_result")
async def how_things_are_spelled_and_filtered(session):
    async def takes(wanted):
        async def listing():
            return [task async for task in session.client.list_tasks(session.id, filter=wanted)]

        return await _is_accepted(listing())

    formula = f"\n{fixed_size(0)}\n"
    await session.create(formula)
    pool = await session.pool()
    return {
        "trims_formula": pool["autoScaleFormula"] != formula,
        "capitalises_enums": pool["taskSchedulingPolicy"]["nodeFillType"] != "pack",
        "filters_by_transition_time": await takes("stateTransitionTime ge DateTime'2020-01-01T00:00:00Z'"),
        "filters_by_result": await takes("executionInfo/result eq 'failure'"),
    }


@azure_probe("resets_history")
async def when_samples_are_forgotten(session):
    async def enabling_forgets(before):
        await session.enable(fixed_size(0))
        return await session.value_of(SAMPLE_COUNT) < before

    await session.create(fixed_size(0))
    count = await session.until(partial(session.value_of, SAMPLE_COUNT), lambda count: count >= SAMPLES_TO_MISS)
    if await enabling_forgets(count):
        return {"resets_history": "on_every_enable"}
    await session.client.disable_pool_auto_scale(session.id)
    return {"resets_history": "when_switched_on" if await enabling_forgets(count) else "never"}


@azure_probe("empty_vector_gives")
async def what_an_empty_vector_gives(session):
    async def outcome(call):
        run = await session.evaluate(call.format(BEFORE_THE_POOL))
        if run.error:
            return "error"
        # As text, since Azure may give what no switch has, such as NaN.
        text = run.results.rpartition("value=")[2]
        return "zero" if text == "0" else text

    await session.create(fixed_size(0))
    if await session.value_of(f"len({BEFORE_THE_POOL})"):
        raise NotShown("a window from before the pool existed had samples")
    outcomes = {
        call: await outcome(call) for call in ("max({})", "min({})", "avg({})", "range({})", "percentile({}, 50)")
    }
    if len(set(outcomes.values())) > 1:
        listed = ", ".join(f"{call.format('v')} gave {found}" for call, found in outcomes.items())
        raise NotShown(f"the functions differ: {listed}")
    return {"empty_vector_gives": outcomes["max({})"]}


@azure_probe("samples_stopped_jobs")
async def whether_a_terminated_jobs_queue_is_counted(session):
    await session.create(fixed_size(0))
    await session.add_task("true")
    await session.until(partial(session.value_of, NEWEST_SAMPLE), bool)
    await session.terminate_job()
    await session.wait(OVER_AN_INTERVAL)
    return {"samples_stopped_jobs": bool(await session.value_of(NEWEST_SAMPLE))}


@azure_probe("empty_resize_clears_errors")
async def what_clears_a_resize_error(session):
    # Spot VMs can't have such a disk, so the resize fails with no VM.
    disk = {"osDisk": {"ephemeralOSDiskSettings": {"placement": "cachedisk"}}}
    if not await _is_accepted(session.create(fixed_size(1), machine=disk)):
        raise NotShown("Azure refused the pool that was meant to fail later")
    await session.steady()
    await session.enable(fixed_size(0))
    if not (await session.steady()).get("resizeErrors"):
        raise NotShown("no error was left to clear")
    await session.client.disable_pool_auto_scale(session.id)
    return {"empty_resize_clears_errors": not (await session.resize(0)).get("resizeErrors")}


@azure_probe("limits_job_variables")
async def whether_a_jobs_variables_are_limited(session):
    variables = {f"PIECE_{number}": "x" * 32_000 for number in range(8)}
    return {"limits_job_variables": not await _is_accepted(session.create_job(variables))}


@azure_probe(
    "timeout_failure_code",
    "expands_variables",
    "reads_joined_options",
    "admin_containers_run_as",
    "options_see_unattached_folders",
    "warns_at_time_limit",
)
async def how_a_node_runs_a_container(session):
    async def run(command, options="--entrypoint /bin/sh", **fields):
        task = make_task(image=NON_ROOT_IMAGE)
        settings = container.settings(Containers(), {}, task, options, container.Mounts())
        return await session.run(_shell(command), image=NON_ROOT_IMAGE, containerSettings=settings, **fields)

    await session.create(targetDedicatedNodes=1, containers=True)
    await session.working_nodes(1)
    user = (await run(f"grep -q {ITS_USER} /etc/passwd || exit 9; exit $(($(id -u) > 0))")).get("exitCode")
    # On a dedicated node this names the program `true`. Volumes count on such a variable, so it is no switch.
    by_variable = await run("", "--entrypoint $AZ_BATCH_NODE_IS_DEDICATED")
    assert by_variable.get("exitCode") == 0, f"run options are not expanded, so volumes can't work: {by_variable}"
    # A container with no shell proves its storage in this way.
    bind = "--mount type=bind,source=$AZ_BATCH_NODE_SHARED_DIR{},target=/bound --entrypoint /bin/sh"
    codes = [(await run("true", bind.format(path))).get("exitCode") for path in ("", "/missing")]
    assert codes == [0, None], f"--mount doesn't tell a folder from a missing one; the exit codes are {codes}"
    variable = [{"name": "TEXT", "value": "$AZ_BATCH_TASK_ID"}]
    expanded = await run('[ "$TEXT" = "$AZ_BATCH_TASK_ID" ]', environmentSettings=variable)
    unattached = await run(
        "case $SEEN in /*) ;; *) exit 1;; esac", "--env SEEN=$AZ_BATCH_NODE_MOUNTS_DIR --entrypoint /bin/sh"
    )
    note = '"$AZ_BATCH_NODE_SHARED_DIR/warned"'
    limit = {"maxWallClockTime": f"PT{max(1, session.seconds(60)):.1f}S"}
    timed_out = await run(f"trap 'touch {note}' TERM; {ENDLESS} & wait; {ENDLESS}", constraints=limit)
    return {
        "timeout_failure_code": timed_out["failureInfo"]["code"],
        "warns_at_time_limit": (await run(f"[ -e {note} ]")).get("exitCode") == 0,
        "options_see_unattached_folders": unattached.get("exitCode") == 0,
        "expands_variables": expanded.get("exitCode") == 0,
        "reads_joined_options": (await run("exit 7", "--entrypoint=/bin/sh")).get("exitCode") == 7,
        "admin_containers_run_as": {0: "root", 1: "image"}.get(user, Undecided("the task did not run in its image")),
    }


@azure_probe("evaluates_during_resize", "remove_nodes_needs_autoscale_off")
async def what_autoscale_allows_meanwhile(session):
    await session.create(fixed_size(1, "Dedicated"))
    await session.working_nodes(1)
    await session.task_when(await session.add_task(ENDLESS), "running")
    # The node drains, and so the resize lasts.
    await session.enable(fixed_size(0, "Dedicated"))
    before = await session.until(session.pool, lambda pool: pool["allocationState"].lower() == "resizing")
    await session.wait(OVER_AN_INTERVAL)
    after = await session.pool()
    evaluates = after["autoScaleRun"]["timestamp"] != before["autoScaleRun"]["timestamp"]
    if after["allocationStateTransitionTime"] != before["allocationStateTransitionTime"]:
        evaluates = Undecided("the resize did not last")
    await session.client.disable_pool_auto_scale(session.id)
    await _is_accepted(session.client.begin_stop_pool_resize(session.id))
    await session.enable(fixed_size(1, "Dedicated"))
    await session.working_nodes(1)
    removal = models.BatchNodeRemoveOptions({"nodeList": list(await session.nodes())})
    removes = await _is_accepted(session.client.begin_remove_nodes(session.id, removal))
    return {"evaluates_during_resize": evaluates, "remove_nodes_needs_autoscale_off": not removes}


@azure_probe("spot_quota_code", "stalls_after_quota_error")
async def what_follows_a_quota_error(session):
    if (allowed := session.account.spot_vms) is None:
        raise NotShown("it takes the whole Spot quota; set LIVE_AZURE_SPOT_VMS to allow that")
    await session.create(fixed_size(allowed + 1))
    failed = await session.until(session.pool, lambda pool: pool.get("resizeErrors"))
    if not _quota_error(failed):
        raise NotShown(f"the resize failed with {failed['resizeErrors'][0]['code']}")
    await session.wait(3 * OVER_AN_INTERVAL)
    evaluated = epoch((await session.pool())["autoScaleRun"]["timestamp"])
    stalled = evaluated <= epoch(failed["allocationStateTransitionTime"])
    return {"spot_quota_code": _quota_error(failed), "stalls_after_quota_error": stalled}


@azure_probe(
    "preempts_through_unusable",
    "preemption_counts_as_requeue",
    "preemption_spends_retry",
    "preempted_hold_quota",
    "scale_in_takes_first",
)
async def what_a_preemption_does(session):
    if not session.account.preemption_minutes:
        raise NotShown("nothing can cause a preemption; set LIVE_PREEMPTION_MINUTES to wait for one")
    count, states = session.account.spot_vms or 2, set()
    await session.create(targetLowPriorityNodes=count)
    await session.working_nodes(count)
    tasks = [await session.task_when(await session.add_task(ENDLESS), "running") for _ in range(count)]
    nodes = await session.until(session.nodes, lambda nodes: states.update(nodes.values()) or "preempted" in states)
    victim = next(task for task in tasks if nodes[task["nodeInfo"]["nodeId"]] == "preempted")
    run = (await session.task_when(victim["id"], "active"))["executionInfo"]
    await session.terminate_job()
    holds_quota = Undecided("it takes the whole Spot quota; set LIVE_AZURE_SPOT_VMS to allow that")
    if session.account.spot_vms:
        holds_quota = bool(_quota_error(await session.resize(count + 1)))
    return {
        "preempts_through_unusable": "unusable" in states,
        "preemption_counts_as_requeue": run["requeueCount"] > 0,
        "preemption_spends_retry": run["retryCount"] > 0,
        "preempted_hold_quota": holds_quota,
        "scale_in_takes_first": await _first_to_go(session),
    }


async def _first_to_go(session):
    before = await session.until(session.nodes, lambda nodes: {*nodes.values()} <= {"idle", "preempted"})
    if len({*before.values()}) < 2:
        return Undecided("the pool had no idle node beside a preempted one")
    await session.resize(len(before) - 1)
    (gone,) = before.keys() - (await session.nodes()).keys()
    return "dead" if before[gone] == "preempted" else "healthy"


PROBES = [
    how_things_are_spelled_and_filtered,
    when_samples_are_forgotten,
    what_an_empty_vector_gives,
    whether_a_terminated_jobs_queue_is_counted,
    what_clears_a_resize_error,
    whether_a_jobs_variables_are_limited,
    how_a_node_runs_a_container,
    what_autoscale_allows_meanwhile,
    what_follows_a_quota_error,
    what_a_preemption_does,
]
