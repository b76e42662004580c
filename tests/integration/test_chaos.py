"""Jobs on every backend while everything around them fails. `make chaos` runs it for longer."""

import asyncio
import contextlib
import itertools
import os
import random
import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from poolkeeper.api import names, usage
from tests.support.cluster import (
    JOB,
    POOL,
    QUOTA,
    SANDBOX_BACKENDS,
    USAGE,
    Refused,
    eventually,
    indexes,
    without_containers,
)
from tests.support.proxy import Proxy
from tests.support.shifted_calendar import DAYS_FILE_VARIABLE

pytestmark = pytest.mark.long

KILLS = int(os.environ.get("CHAOS_KILLS", "6"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
OWNERS = (None, "user-a", "user-b")
PRICES = {"spot": 36, "dedicated": 72}

# The lock is held by every process of a try, so a second try that finds it taken has started too soon.
SCRIPT = """
exec 9> "$RUNS.$TASK_INDEX.lock"
flock -n 9 || echo "overlap $TASK_INDEX" >> "$RUNS"
echo "start $TASK_INDEX" >> "$RUNS"
sleep 0.$((TASK_INDEX % 7 + 1))
[ $((TASK_INDEX % 5)) = 3 ] && [ "$TASK_ATTEMPT" = 1 ] && exit 1
echo "done $TASK_INDEX" >> "$RUNS"
"""


class Run:
    """One job, and what its tasks say they did."""

    def __init__(self, log, count):
        self.log, self.count = log, count
        self.starts_when_recorded = {}
        log.touch()

    def tally(self, word):
        lines = map(str.split, self.log.read_text().splitlines())
        return Counter(int(index) for kind, index in lines if kind == word)

    def note(self, status):
        recorded = indexes(status.get("succeededIndexes", ""))
        assert recorded >= self.starts_when_recorded.keys(), f"{self.log.name}: a recorded success was forgotten"
        assert recorded <= self.tally("done").keys(), f"{self.log.name}: a success was recorded that never happened"
        starts = self.tally("start")
        self.starts_when_recorded = {index: starts[index] for index in recorded} | self.starts_when_recorded

    def check(self):
        starts = self.tally("start")
        assert not self.tally("overlap"), f"{self.log.name}: two tries ran at once"
        repeats = [index for index, count in self.starts_when_recorded.items() if starts[index] != count]
        assert not repeats, f"{self.log.name}: recorded successes ran again"


class Calendar:
    """The operator's calendar, which begins at noon on the last day of next month."""

    def __init__(self, file):
        now = datetime.now(UTC)
        second_month = (now.replace(day=1, hour=12) + timedelta(days=63)).replace(day=1)
        last_day = second_month - timedelta(days=1)
        self.months = [f"{day:%Y-%m}" for day in (last_day, second_month)]
        self.env = {DAYS_FILE_VARIABLE: str(file)}
        self._file, self._days = file, (last_day - now) / timedelta(days=1)
        file.write_text(str(self._days))

    def end_month(self):
        draft = self._file.with_suffix(".draft")
        draft.write_text(str(self._days + 1))
        draft.replace(self._file)


class Chaos:
    def __init__(self, kube, operator, proxy, folder, backends):
        self.backends = backends
        self.jobs = [(backend, f"{backend}-{number}") for backend in backends for number in range(2)]
        self.kube, self.operator, self.proxy, self.folder = kube, operator, proxy, folder
        self.chance, self._numbers = random.Random(SEED), itertools.count()
        self.current, self.runs, self.happened = {}, [], Counter()
        self.winding_down = False

    async def tend(self):
        """Check every job, and replace those that have ended with namesakes."""
        pools = {body["metadata"]["name"] for body in await self.kube.list(POOL)}
        jobs = {body["metadata"]["name"]: body for body in await self.kube.list(JOB)}
        for backend in set(self.backends) - pools:
            await self.kube.pool(backend, name=backend, prices=PRICES, **without_containers(backend))
        for backend, name in self.jobs:
            if name not in jobs:
                self.current.pop(name, None)
                if not self.winding_down:
                    await self._create(backend, name)
                continue
            run, status = self.current[name], jobs[name].get("status", {})
            run.note(status)
            assert status.get("phase") != "Failed", status
            if status.get("phase") == "Succeeded" and "deletionTimestamp" not in jobs[name]["metadata"]:
                assert len(run.starts_when_recorded) == run.count
                self.happened.update({f"{backend} jobs finished": 1, "tasks finished": run.count})
                await self.kube.delete(JOB, name, wait=False)

    async def _create(self, backend, name):
        ordered = self.chance.random() < 0.15
        run = Run(self.folder / f"{name}.{next(self._numbers)}", 4 if ordered else self.chance.randint(5, 25))
        shape = {"schedulingPolicy": "InOrder"} if ordered else {"parallelism": self.chance.randint(3, 8)}
        env = [{"name": "RUNS", "value": str(run.log)}]
        owner = self.chance.choice(OWNERS)
        await self.kube.job(name, SCRIPT, owner, pool=backend, count=run.count, retries=1, env=env, **shape)
        self.current[name] = run
        self.runs.append(run)

    async def strike(self, turn):
        sandbox = self.kube.sandbox
        if turn % 12 == 3:
            fault = "API server restarts"
            await sandbox.control_plane.kill_server()
            await sandbox.control_plane.start_server()
        elif turn % 12 == 1:
            fault = "finalizers stripped"
            await self._strip_finalizers()
        elif turn % 12 == 2:
            fault = "restores from backup"
            await self.operator.kill()
            await self.kube.restore(await self.kube.take_backup())
        elif turn % 12 == 7:
            fault = "Secrets removed for a while"
            for name in ("azure-batch", "azure-principal", "azure-storage", "google-batch"):
                await self.kube.request("DELETE", "secrets", name)
            await self.carry_on(1)
            await sandbox.create_secrets(self.kube.name)
        elif turn % 12 == 5:
            fault = "jobs deleted in mid-run"
            await self.kube.delete(JOB, self.chance.choice(self.jobs)[1], wait=False)
        elif turn % 12 == 4:
            fault = "pools deleted in mid-run"
            await self.kube.delete(POOL, self.chance.choice(self.backends), wait=False)
        else:
            faults = {
                "Azure preemptions": lambda: sandbox.azure.preempt(count=1),
                "Google preemptions": lambda: sandbox.google.preempt(1),
                "connections cut": self.proxy.cut,
                "connections silenced": self.proxy.silence,
            }
            fault = self.chance.choice(list(faults))
            faults[fault]()
        self.happened[fault] += 1
        if pods := await self.kube.list("pods"):
            await self._take_away(self.chance.choice(pods)["metadata"]["name"])

    async def _take_away(self, pod):
        fault = self.chance.choice(["pods evicted", "pods deleted", "pods deleted by force"])
        with contextlib.suppress(Refused):
            if fault == "pods evicted":
                await self.kube.evict(pod)
            else:
                await self.kube.request("DELETE", "pods", pod, {"gracePeriodSeconds": 0} if "force" in fault else None)
            self.happened[fault] += 1

    async def _strip_finalizers(self):
        """Nothing is deleted until they are back, since a kill would then leave orphans."""
        for plural in (JOB, POOL):
            for meta in (body["metadata"] for body in await self.kube.list(plural)):
                if meta.get("finalizers") and "deletionTimestamp" not in meta:
                    await self.kube.patch(plural, meta["name"], {"metadata": {"finalizers": None}})

                    async def is_back(plural=plural, name=meta["name"]):
                        return (await self.kube.get(plural, name))["metadata"].get("finalizers")

                    await eventually(is_back)

    async def carry_on(self, seconds):
        for _ in range(round(seconds / 0.1)):
            await asyncio.gather(self.tend(), asyncio.sleep(0.1))

    async def has_wound_down(self):
        await self.tend()
        return not self.current


async def budget_agrees_with_usage(kube, months):
    """Each month's spend is counted once, and the budget has started again."""
    by_month, status = Counter(), {}

    async def agrees():
        by_month.clear()
        for day, packed in usage.packed_days(await kube.list(USAGE)).items():
            by_month[day[:7]] += sum(row.cost for row in usage.unpack_rows(packed))
        status.update(await kube.status(QUOTA, "budget"))
        shown = dict(zip(months, (status.get("previousPeriod"), status.get("spent")), strict=True))
        return shown == pytest.approx(dict(by_month), rel=0.001) and all(by_month.values())

    await eventually(agrees, lambda: f"the usage has {by_month}, and the budget {status}")


@pytest.fixture
def backends():
    return SANDBOX_BACKENDS


@pytest.mark.skipif(not shutil.which("flock"), reason="the tasks need flock")
@pytest.mark.timeout(300 + 30 * KILLS)
async def test_nothing_is_lost_repeated_or_leaked(kube, operator, azure, google, tmp_path, backends):
    for cloud in (azure.behaviour, google.behaviour):
        cloud.throttle_rate = cloud.error_rate = cloud.lose_reply_rate = 0.03
        cloud.hang_rate = 0.002
    limits = {"selector": {"matchLabels": {names.OWNER_ANNOTATION: "user-a"}}, "maxCores": 6}
    await kube.create(QUOTA, "quota", limits)
    await kube.create(QUOTA, "budget", {"budget": {"amount": 10**6, "period": "Month"}})
    calendar = Calendar(tmp_path / "days")
    async with Proxy(kube.sandbox.control_plane, tmp_path / "kubeconfig") as proxy:
        chaos = Chaos(kube, operator, proxy, tmp_path, backends)
        for turn in range(KILLS):
            await operator.start(KUBECONFIG=str(proxy.kubeconfig), **calendar.env)
            await chaos.carry_on(chaos.chance.uniform(0.2, 3))
            if turn == KILLS // 2:
                calendar.end_month()
            await chaos.strike(turn)
            await chaos.carry_on(chaos.chance.uniform(0, 1.5))
            await operator.kill()
            assert len(azure.pools) <= 1
    await operator.start(**calendar.env)
    chaos.winding_down = True
    await eventually(chaos.has_wound_down, lambda: f"unfinished: {list(chaos.current)}", patience=240)
    await budget_agrees_with_usage(kube, calendar.months)
    await kube.empty()
    days = usage.packed_days(await kube.list(USAGE))
    assert len({row.owner for packed in days.values() for row in usage.unpack_rows(packed)}) > 1

    for run in chaos.runs:
        run.check()
    print(f"\n{KILLS} kills, seed {SEED}: {dict(sorted(chaos.happened.items()))}")
    assert all(chaos.happened[f"{backend} jobs finished"] for backend in backends)
    assert not azure.pools and not azure.jobs and not await kube.list("pods")
    assert all(job.has_ended for job in google.jobs.values())
    assert not list((kube.sandbox.folder / "state" / "jobs").iterdir())
