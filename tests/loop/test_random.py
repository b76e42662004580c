"""Thousands of random edits, faults, restarts and restores. RANDOM_SEEDS runs more seeds."""

import asyncio
import contextlib
import os
import random
from collections import Counter, defaultdict, deque
from datetime import UTC, datetime
from itertools import takewhile

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.controller.ledger_store import read_inline
from poolkeeper.jobs.records import unpack
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.cluster import indexes
from tests.support.random_acts import NotNowError, act_at_random
from tests.support.rig import JOB, POOL, Rig, clouds, on_virtual_time

STEPS = 1500
SEEDS = range(int(os.environ.get("RANDOM_SEEDS", "1")))
POOLS = ("north", "south")
MOST_JOBS = 6
WIDEST = 5
BACKUPS_KEPT = 3
DELETION_SECONDS = 75
NODE, SMALL_NODE = {"cpu": 4, "memory": "8Gi"}, {"cpu": 1, "memory": "8Gi"}
# The exit code of a task that fails every time, and of one that fails its first try.
BROKEN, FLAKY = 7, 3


def exit_code(index, attempt):
    return BROKEN if index == 9 else FLAKY if index % 4 == 2 and attempt == 1 else 0


QUOTA = "BatchQuota"
PRICES = {"spot": 1, "dedicated": 3}
BUDGET = {"amount": 8}


class Monkey:
    """Each `act_` method is one thing that can happen. It raises `NotNowError` if that can't happen just now."""

    def __init__(self, rig, seed):
        self.rig, self.chance = rig, random.Random(seed)
        self.happened, self.faults = Counter(), []
        # By the uid that names a job's tasks: the successes that its status has shown.
        self.recorded, self.ordered = defaultdict(set), set()
        # For a job that waits for each task of another, the uid that names that one's tasks.
        self.upstream = {}
        self.backups = deque(maxlen=BACKUPS_KEPT)
        # A restore abandons the backups that came after it. If one of those is restored later, the cloud may have
        # queued tasks that it counts as succeeded, and may start one before the operator has looked.
        self._abandoned_backups, self._unchecked_until = [], 0
        self._names = iter(range(10**6))
        self._error_rate = self._calm_at = 0
        rig.tasks.fate = self._fate
        rig.faults.append(self._maybe_fail)
        rig.late_faults.append(self._maybe_fail)

    def _fate(self, run):
        """Called as a try starts, where an exception would reach the operator and not the test."""
        siblings = [other for other in self.rig.tasks.running if other.job_uid == run.job_uid and other is not run]
        before = (self.upstream.get(run.job_uid), run.index, 0)
        is_early = run.job_uid in self.upstream and before not in (
            (other.job_uid, other.index, other.exit_code) for other in reversed(self.rig.tasks.runs)
        )
        is_checked = self.rig.clock.steady() >= self._unchecked_until
        checks = {
            "ran before its upstream task had succeeded": is_early,
            "ran twice at once": any(other.index == run.index for other in siblings),
            "ran after its success was recorded": is_checked and run.index in self.recorded[run.job_uid],
            "ran beyond the job's parallelism": len(siblings) >= (1 if run.job_uid in self.ordered else WIDEST),
        }
        self.faults += [f"{run} {fault}" for fault, found in checks.items() if found]
        return TryOutcome(self.chance.uniform(1, 90), exit_code(run.index, run.attempt))

    async def _maybe_fail(self, reason, name, args):
        if name != "close" and self._error_rate and self.chance.random() < self._error_rate:
            self.happened["calls failed"] += 1
            await asyncio.sleep(self.chance.choice([0, 0, 0, 30]))
            raise Problem(reason, f"{name} got no answer")

    def _refs(self, kind):
        objects = self.rig.cluster.objects.items()
        return [ref for ref, body in objects if ref.kind == kind and "deletionTimestamp" not in body["metadata"]]

    def _any(self, kind):
        return self.chance.choice(self._refs(kind) or [None])

    def _naming_uid(self, job):
        """From the ledger, since a job that has just been restored doesn't show its originalUid yet."""
        ledger = self.rig.status(job).get("ledger")
        return read_inline(ledger, job.uid, 0).uid if ledger else job.uid

    def _has_vanished_objects(self):
        """A kill would leave what these have to `poolkeeper orphans`."""
        objects = self.rig.cluster.objects
        present = {uid for ref in objects for uid in (ref.uid, self.rig.status(ref).get("originalUid"))}
        stripped = any(not body["metadata"].get("finalizers", True) for body in objects.values())
        return stripped or bool(self.rig.manager.owned_uids() - present)

    async def act_submit(self):
        if len(self._refs(JOB)) >= MOST_JOBS:
            raise NotNowError
        pick = self.chance.choice
        shape = pick([{"parallelism": WIDEST}] * 4 + [{"schedulingPolicy": "InOrder"}])
        shape |= pick([{}, {}, {"ttlSecondsAfterFinished": 100}, {"maxFailedTasks": 0}, {"finishWithin": "1h"}])
        count = self.chance.randint(1, 12 if "parallelism" in shape else 3)
        earlier = self._any(JOB) if self.chance.random() < 0.25 and "parallelism" in shape else None
        if earlier:
            count, when = self.rig.body(earlier)["spec"]["count"], pick(["EachTask", "EachTask", "Succeeded", "Ended"])
            shape["after"] = [{"job": earlier.name, "when": when}]
        job = self.rig.job(
            f"job-{next(self._names)}",
            **pick([{"pool": name} for name in POOLS] + [{"pools": list(POOLS)}] * 2),
            owner=pick([None, "user-a", "user-b"]),
            count=count,
            retries=1,
            resources={"cpu": pick([1, 2])},
            **shape,
        )
        if "parallelism" not in shape:
            self.ordered.add(job.uid)
        if earlier and when != "Ended":
            self.upstream[job.uid] = self._naming_uid(earlier)

    async def act_edit_job(self):
        if not (job := self._any(JOB)):
            raise NotNowError
        edits = [{"suspend": False}] * 3 + [{"suspend": True}, {"priority": self.chance.randint(0, 3)}]
        edits.append({"resources": {"cpu": self.chance.randint(1, 2)}})
        if self.chance.random() < 0.2 or self._waits_in_vain(job):
            edits = [{"cancel": True}] * 2 + edits[-1:]
        if "parallelism" in self.rig.body(job)["spec"]:
            edits.append({"parallelism": self.chance.randint(1, WIDEST)})
        self.rig.edit(job, **self.chance.choice(edits))

    def _waits_in_vain(self, job):
        return self.rig.condition(job, "Admitted").get("reason") == "UpstreamNotFound"

    def _end_is_awaited(self, job):
        """A rerun would rightly make the later job redo its successes. test_random_pipelines.py covers that."""
        wanted = {"job": job.name, "when": "Ended"}
        return any(wanted in self.rig.body(other)["spec"].get("after", []) for other in self._refs(JOB))

    async def act_see_to_an_ended_job(self):
        ended = [job for job in self._refs(JOB) if "completionTime" in self.rig.status(job)]
        if not ended:
            raise NotNowError
        job = self.chance.choice(ended)
        self.happened[f"jobs {self.rig.status(job)['phase']}"] += 1
        if self.rig.status(job)["phase"] == "Failed" and self.chance.random() < 0.4 and not self._end_is_awaited(job):
            self.rig.edit(job, rerun=self.rig.body(job)["spec"].get("rerun", 0) + 1, cancel=None)
        else:
            self.rig.delete(job)

    async def act_delete(self):
        if not (ref := self._any(self.chance.choice([JOB] * 4 + [POOL]))):
            raise NotNowError
        self.rig.delete(ref)

    async def act_force_delete(self):
        ref = self._any(self.chance.choice([JOB] * 4 + [POOL]))
        if not ref or not self.rig.cluster.secrets:
            raise NotNowError
        self.rig.force_delete(ref)

    async def act_strip_finalizer(self):
        if not (ref := self._any(self.chance.choice([JOB, POOL]))) or not self.rig.body(ref)["metadata"].get(
            "finalizers"
        ):
            raise NotNowError
        self.rig.set_metadata(ref, finalizers=[])
        await self.rig.until(lambda: not self.rig.exists(ref) or self.rig.body(ref)["metadata"]["finalizers"], every=1)

    async def act_make_pools(self):
        missing = sorted(set(POOLS) - {ref.name for ref in self.rig.cluster.objects})
        for name in missing:
            self.rig.pool(name, maxNodes=3, prices=PRICES, spot={"fallback": "WhenShort", "maxDedicatedNodes": 2})
        if not missing:
            raise NotNowError

    async def act_edit_pool(self):
        if not (pool := self._any(POOL)):
            raise NotNowError
        usual = {"node": NODE, "scaling": {"mode": "Active"}, "maxNodes": self.chance.randint(2, 5)}
        self.rig.edit(
            pool, **self.chance.choice([usual] * 10 + [{"node": SMALL_NODE}, {"scaling": {"mode": "Paused"}}])
        )

    async def act_set_quota(self):
        pick = self.chance.choice
        limits = {"maxCores": pick([None, 6, 16]), "maxPriority": pick([None, 1]), "budget": pick([None, None, BUDGET])}
        if not (quota := self._any(QUOTA)):
            selector = pick([{}, {"matchLabels": {"poolkeeper.dev/owner": "user-a"}}])
            quota = self.rig.quota(selector=selector)
        if self.chance.random() < 0.2:
            self.rig.delete(quota)
        else:
            self.rig.edit(quota, **limits)

    async def act_trouble(self):
        self._calm_at = self.rig.clock.steady() + self.chance.uniform(10, 120)
        if self.chance.random() < 0.2:
            self.rig.cluster.secrets.clear()
        else:
            self._error_rate = self.chance.choice([0.05, 0.3])

    async def act_restart(self):
        if self._has_vanished_objects():
            raise NotNowError
        await self.chance.choice([self.rig.kill, self.rig.kill, self.rig.stop])()
        await asyncio.sleep(self.chance.choice([0, 0, 60]))
        self.rig.start()

    async def act_restore(self):
        objects = self.rig.cluster.objects.values()
        if self._has_vanished_objects() or any("deletionTimestamp" in body["metadata"] for body in objects):
            raise NotNowError
        await self.rig.kill()
        backup = self.rig.wipe()
        self.rig.start()
        for ref in (await self.rig.restore(backup, gap=0.2)).values():
            if ref.kind == JOB and self.rig.exists(ref) and "parallelism" not in self.rig.body(ref)["spec"]:
                self.ordered.add(ref.uid)

    async def act_back_up(self):
        objects = self.rig.cluster.objects.values()
        if self._has_vanished_objects() or any("deletionTimestamp" in body["metadata"] for body in objects):
            raise NotNowError
        if not all("ledger" in self.rig.status(job) for job in self._refs(JOB)):
            raise NotNowError
        self.backups.append(self.rig.back_up())

    def _owners(self, objects):
        """The uids that name what the objects have in the cloud."""
        owners = set()
        for ref, body in objects.items():
            status = body.get("status", {})
            ledger = status.get("ledger")
            owners.add(read_inline(ledger, ref.uid, 0).uid if ledger else status.get("originalUid", ref.uid))
        return owners

    def _would_leave_no_orphan(self, backup):
        """What was made for a later pool or job is left to `poolkeeper orphans`."""
        missing = self._owners(self.rig.cluster.objects) - self._owners(backup.objects)
        held = " ".join(self.rig.cloud.leftovers()).replace("-", "")
        return not any(uid.replace("-", "") in held for uid in missing)

    async def act_restore_old_backup(self):
        rig = self.rig
        if not self.backups or self._has_vanished_objects():
            raise NotNowError
        backup = self.chance.choice(self.backups)
        later = self._owners(rig.cluster.objects) - self._owners(backup.objects)
        if any(ref.kind == POOL and self._owners({ref: body}) <= later for ref, body in rig.cluster.objects.items()):
            raise NotNowError
        self.calm_down()
        for job in self._refs(JOB):
            if self._naming_uid(job) in later:
                rig.delete(job)
        await asyncio.sleep(DELETION_SECONDS)
        if not self._would_leave_no_orphan(backup) or self._has_vanished_objects():
            raise NotNowError
        await rig.kill()
        if any(backup is other for other in self._abandoned_backups):
            self._unchecked_until = rig.clock.steady() + 120
        self._abandoned_backups += takewhile(lambda other: other is not backup, reversed(self.backups))
        self.recorded.clear()
        for ref, body in backup.objects.items():
            if ref.kind == JOB:
                (uid,) = self._owners({ref: body})
                self.recorded[uid] = indexes(body["status"].get("succeededIndexes", ""))
        keep_uids = self.chance.random() < 0.5
        self.happened["uids kept"] += keep_uids
        await rig.go_back_to(backup, keep_uids, gap=0.2)

    def calm_down(self):
        self._error_rate = 0
        self.rig.create_secrets()

    def check(self):
        assert not self.faults
        for job in self._refs(JOB):
            status = self.rig.status(job)
            uid, recorded = self._naming_uid(job), indexes(status.get("succeededIndexes", ""))
            if "ledger" in status and recorded != self.recorded[uid]:
                assert recorded > self.recorded[uid], f"{job} forgot a success"
                rows = [row for page in status["records"]["pages"] for row in unpack(page)]
                successes = [row for row in rows if row.outcome == "Succeeded"]
                assert sorted(row.task for row in successes) == sorted(recorded)
                self._check_evidence(job, uid, [row for row in successes if row.task not in self.recorded[uid]])
                self.recorded[uid] = recorded
            assert indexes(status.get("failedIndexes", "")) <= {9}, f"{job} failed a sound task: {status}"

    def _check_evidence(self, job, uid, rows):
        """Each new success is that of a try which ran, in that very run."""
        ledger = self.rig.ledger(job)
        tries = [run for run in self.rig.tasks.runs if run.job_uid == uid and run.exit_code == 0]
        for row in rows:
            begins = {run.run_began for run in tries if (run.rerun, run.index, run.attempt) == row[:3]}
            # A rerun may have begun since the last look, and the ledger knows only the present run's beginning.
            assert ledger.run_began in begins if row.rerun == ledger.run else begins, f"{job} made up {row}"

    async def step(self):
        weights = {
            self.act_submit: 30,
            self.act_edit_job: 20,
            self.act_see_to_an_ended_job: 30,
            self.act_edit_pool: 12,
            self.act_make_pools: 30,
            self.act_set_quota: 5,
            self.act_restart: 8,
            self.act_trouble: 3,
            self.act_strip_finalizer: 3,
            self.act_delete: 1.5,
            self.act_force_delete: 0.7,
            self.act_restore: 1,
            self.act_back_up: 6,
            self.act_restore_old_backup: 3,
        }
        act = await act_at_random(self.chance, weights)
        self.happened[act] += 1
        await asyncio.sleep(1 + self.chance.expovariate(1 / 8))
        if self.rig.clock.steady() > self._calm_at:
            self.calm_down()
        self.check()

    async def wind_down(self):
        """With everything mended, every job must end."""
        rig = self.rig
        self.calm_down()
        for quota in self._refs(QUOTA):
            rig.edit(quota, budget=None)
        for job in self._refs(JOB):
            rig.edit(job, suspend=False)
        for pool in self._refs(POOL):
            rig.edit(pool, node=NODE, scaling={"mode": "Active"})
        for ref in [ref for ref in rig.cluster.objects if ref.kind == POOL and ref not in self._refs(POOL)]:
            for job in self._refs(JOB):
                if rig.body(job)["spec"].get("pool") == ref.name:
                    rig.delete(job)
            await rig.gone(ref)
        with contextlib.suppress(NotNowError):
            await self.act_make_pools()

        def all_have_ended():
            for job in filter(self._waits_in_vain, self._refs(JOB)):
                rig.edit(job, cancel=True)
            return all("completionTime" in rig.status(job) for job in self._refs(JOB))

        await rig.until(all_have_ended)
        self.check()


@clouds
@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
@on_virtual_time
async def test_nothing_is_lost_repeated_frozen_or_leaked(backend, seed):
    spot = Trace(300, tuple(random.Random(seed).choices([9, 9, 9, 9, 4, 0], k=97)))
    async with Rig(backend, trace=spot, seed=seed, latency=0.1, boot=45) as rig:
        await rig.skip_to(datetime(2027, 1, 31, 23, tzinfo=UTC))
        monkey = Monkey(rig, seed)
        for _ in range(STEPS):
            await monkey.step()
        await monkey.wind_down()
        await rig.leaves_nothing()
    print(dict(sorted(monkey.happened.items())), len(rig.tasks.runs), "tries")
    acts = [name for name in dir(Monkey) if name.startswith("act_")]
    assert all(monkey.happened[name] for name in [*acts, "calls failed", "jobs Failed", "uids kept"])
    assert {day[:7] for day, _ in rig.usage()} == {"2027-01", "2027-02"}
    assert monkey.happened["jobs Succeeded"] > 20 and rig.report.preemptions
