"""The real loops and backends on virtual time, over a cluster and a cloud in memory."""

import asyncio
import contextlib
import functools
import inspect
import json
import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest

from poolkeeper.api import names, usage
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.provider import Context
from poolkeeper.controller.cluster import Data
from poolkeeper.controller.ledger_store import read_inline
from poolkeeper.controller.manager import Manager
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.cluster import MemoryCluster
from poolkeeper.simulation.scenario import TICK, Assumptions, Report
from poolkeeper.simulation.trace import Trace
from poolkeeper.simulation.virtual_time import VirtualClock, run_on_virtual_time
from tests.support.cluster import condition, pool_spec
from tests.support.memory_host import MemoryHost
from tests.support.memory_pods import MemoryPods

POOL, JOB = names.POOL_KIND, names.JOB_KIND
NAMESPACE = "default"
SECRETS = ("azure-batch", "google-batch")
PLENTY = Trace(300, (10_000,))
# For tests of many hours of long tasks. They run faster with a third of the polls, and are no easier.
SLOW_POLLS = Pace(poll=TICK)
clouds = pytest.mark.parametrize("backend", ["azure", "google"])
all_backends = pytest.mark.parametrize("backend", ["azure", "google", "kubernetes", "local"])


def on_virtual_time(test):
    """Makes an async test run on virtual time. It fails if the operator logs an exception."""

    @functools.wraps(test)
    def run(*args, caplog, **fixtures):
        wanted = {"caplog": caplog} if "caplog" in signature.parameters else {}
        run_on_virtual_time(test(*args, **fixtures, **wanted))
        assert not [record.getMessage() for record in caplog.records if record.exc_info], caplog.text

    signature = inspect.signature(test)
    others = [parameter for parameter in signature.parameters.values() if parameter.name != "caplog"]
    run.__signature__ = signature.replace(
        parameters=[*others, inspect.Parameter("caplog", inspect.Parameter.KEYWORD_ONLY)]
    )
    return run


class Line:
    """One operator's connection to the cluster or the cloud. Calls take a moment, and `faults` may break them.

    A fault is an async function of the line's reason for failing and the call's name and arguments, which may raise
    or wait. One in `late_faults` runs after the call has taken effect.
    """

    def __init__(self, target, rig, unavailable):
        self._target, self._rig, self._unavailable = target, rig, unavailable
        self.is_cut = False

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if not inspect.iscoroutinefunction(found):
            return found

        async def call(*args, **options):
            await self._pass(self._rig.faults, name, args)
            self._rig.calls[name] += 1
            answer = await found(*args, **options)
            await self._pass(self._rig.late_faults, name, args)
            return answer

        return call

    async def _pass(self, faults, name, args):
        if self._rig.latency:
            await asyncio.sleep(self._rig.chance.random() * self._rig.latency)
        for fault in list(faults):
            await fault(self._unavailable, name, args)
        if self.is_cut and name != "close":
            raise Problem(self._unavailable, "the operator was killed")


def failing(wanted, hang=0, cloud_only=False):
    """A fault for the calls that `wanted(name, args)` picks. With `hang`, they take that long to fail."""

    async def fault(reason, name, args):
        if (reason is Reason.CLOUD_UNAVAILABLE or not cloud_only) and name != "close" and wanted(name, args):
            await asyncio.sleep(hang)
            raise Problem(reason, f"{name} got no answer")

    return fault


def about(job):
    """Picks the calls that name one job."""
    return lambda _, args: any(
        isinstance(each, str) and job.uid.replace("-", "") in each.replace("-", "") for each in args
    )


@dataclass
class Run:
    job_uid: str
    index: int
    attempt: int
    # The run of the job.
    rerun: int
    run_began: int
    vm: str
    began: float
    ended: float | None = None
    # None if it was killed.
    exit_code: int | None = None


class Backup(NamedTuple):
    objects: dict
    config_maps: dict


class Tasks:
    """Records every try. `fate(run)` says how long one takes and how it ends."""

    def __init__(self):
        self.fate = lambda run: TryOutcome(60)
        self.runs, self._running = [], {}

    def begin(self, run, vm, now):
        self.runs.append(Run(*run, vm.name, now))
        self._running.setdefault(run, []).append(self.runs[-1])
        return self.fate(self.runs[-1])

    def end(self, run, exit_code, now):
        record = self._running[run].pop(0)
        record.ended, record.exit_code = now, exit_code

    @property
    def running(self):
        return [run for runs in self._running.values() for run in runs]

    @property
    def successes(self):
        return sorted(run.index for run in self.runs if run.exit_code == 0)


class Rig:
    """Use it with `async with`. `cloud` is a class of in-memory cloud, by default the backend's own."""

    def __init__(self, backend, cloud=None, trace=PLENTY, seed=0, latency=0.02, boot=120, **context):
        if cloud is None:
            from poolkeeper.simulation.run import CLOUDS

            cloud = (CLOUDS | {"kubernetes": MemoryPods, "local": MemoryHost})[backend]
        self.backend, self.clock, self.tasks, self.report = backend, VirtualClock(), Tasks(), Report()
        self.cluster = MemoryCluster(self.clock)
        self.cloud = cloud(self.clock, self.tasks, trace, Assumptions(boot=boot), self.report)
        self.chance, self.latency = random.Random(seed), latency
        self.faults, self.late_faults, self.calls = [], [], Counter()
        self._client, self._context, self._lines = self.cloud.client, context, []
        self.manager = None
        self.create_secrets()

    async def __aenter__(self):
        self._stack = contextlib.ExitStack()
        if isinstance(self.cloud, contextlib.AbstractContextManager):
            self._stack.enter_context(self.cloud)
        self._ticks = asyncio.create_task(self._tick_forever())
        self.start()
        return self

    async def __aexit__(self, *_):
        with self._stack:
            await self.kill()
        assert not self._ticks.done(), self._ticks.exception()
        self._ticks.cancel()

    async def _tick_forever(self):
        while True:
            self.cloud.tick()
            await asyncio.sleep(TICK)

    @property
    def is_cloud(self):
        return self.backend in ("azure", "google")

    def start(self):
        cluster = Line(self.cluster, self, Reason.KUBERNETES_UNAVAILABLE)
        unavailable = Reason.CLOUD_UNAVAILABLE if self.is_cloud else Reason.KUBERNETES_UNAVAILABLE
        self.cloud.client = Line(self._client, self, unavailable)
        self._lines = [cluster, self.cloud.client]
        context = replace(Context(Settings.model_construct(), Pace(), self.clock), **self._context)
        self.manager = Manager(cluster, context, {self.backend: self.cloud.provider()})
        self.cluster.watch(self.manager)

    async def stop(self):
        manager, self.manager, self.cluster.watcher = self.manager, None, None
        if manager:
            await manager.stop()

    async def kill(self):
        for line in self._lines:
            line.is_cut = True
        await self.stop()

    async def restart(self):
        await self.kill()
        self.start()

    async def skip_to(self, moment):
        """Lets weeks pass at once, while the cloud has nothing."""
        await self.stop()
        self._ticks.cancel()
        await asyncio.sleep(moment.timestamp() - self.clock.now())
        self._ticks = asyncio.create_task(self._tick_forever())
        self.start()

    def create_secrets(self, namespace=NAMESPACE):
        for name in SECRETS:
            self.cluster.secrets[namespace, name] = Data({}, {"key": b"value"})

    def pool(self, name="pool", namespace=NAMESPACE, **fields):
        return self.cluster.create(POOL, namespace, name, pool_spec(self.backend, **fields))

    def job(self, name="job", namespace=NAMESPACE, owner=None, labels=None, **fields):
        tasks = {} if {"items", "itemsFrom"} & fields.keys() else {"count": 1}
        image = {"image": "busybox"} if self.backend == "kubernetes" else {}
        spec = ({} if "pools" in fields else {"pool": "pool"}) | {"command": ["true"]} | image | tasks | fields
        metadata = {"labels": labels} if labels else {}
        if owner:
            metadata["annotations"] = {names.OWNER_ANNOTATION: owner}
        return self.cluster.create(JOB, namespace, name, spec, **metadata)

    def quota(self, name="quota", namespace=NAMESPACE, **spec):
        return self.cluster.create(names.QUOTA_KIND, namespace, name, spec)

    def usage(self, namespace=NAMESPACE):
        """Every stored row, each with its day."""
        bodies = [body for (in_namespace, _), body in self.cluster.usages.items() if in_namespace == namespace]
        return [(day, row) for day, packed in usage.packed_days(bodies).items() for row in usage.unpack_rows(packed)]

    def exists(self, ref):
        return ref in self.cluster.objects

    def body(self, ref):
        return self.cluster.objects[ref]

    def status(self, ref):
        return self.body(ref).get("status", {})

    def condition(self, ref, kind):
        return condition(self.status(ref), kind)

    def edit(self, ref, **spec):
        """Top-level fields are replaced, and None removes one."""
        body = self.body(ref)
        spec = {name: value for name, value in (body["spec"] | spec).items() if value is not None}
        metadata = body["metadata"] | {"generation": body["metadata"]["generation"] + 1}
        self.cluster.store(ref, body | {"spec": spec, "metadata": metadata})

    def set_metadata(self, ref, **fields):
        self.cluster.store(ref, self.body(ref) | {"metadata": self.body(ref)["metadata"] | fields})

    def set_status(self, ref, status):
        self.cluster.store(ref, self.body(ref) | {"status": status})

    def delete(self, ref):
        self.cluster.begin_deletion(ref)

    def force_delete(self, ref):
        self.set_metadata(ref, finalizers=[], deletionTimestamp="2027-01-01T00:00:00Z")

    def wipe(self):
        """Loses the cluster, with no watch to see it. Returns a backup."""
        backup, self.cluster.objects = self.cluster.objects, {}
        return backup

    def back_up(self):
        return Backup(dict(self.cluster.objects), dict(self.cluster.config_maps))

    async def go_back_to(self, backup, keep_uids=False, gap=1):
        """Loses the cluster, and restores it as Velero does, or with `keep_uids` as etcd does. Returns refs by name."""
        await self.kill()
        self.cluster.objects = dict(backup.objects) if keep_uids else {}
        self.cluster.config_maps = dict(backup.config_maps)
        self.start()
        return {ref.name: ref for ref in backup.objects} if keep_uids else await self.restore(backup.objects, gap)

    def ledger(self, job):
        return read_inline(self.status(job)["ledger"], job.uid, 0)

    async def restore(self, backup, gap=1, namespace=None):
        """As Velero does: jobs before pools, each created and given its status later. Returns them by name."""
        restored = {}
        for old, body in sorted(backup.items()):
            kept = {name: body["metadata"][name] for name in ("finalizers", "annotations") if name in body["metadata"]}
            ref = restored[old.name] = self.cluster.create(
                old.kind, namespace or old.namespace, old.name, body["spec"], **kept
            )
            await asyncio.sleep(gap)
            if self.exists(ref):
                self.set_status(ref, body.get("status", {}))
        return restored

    def events(self, reason):
        return [posted.cause.message for posted in self.cluster.events if posted.cause.reason == reason]

    async def until(self, holds, patience=6 * 3600, every=5):
        give_up = self.clock.steady() + patience
        while not holds():
            assert self.clock.steady() < give_up, f"gave up waiting: {self.describe()}"
            await asyncio.sleep(every)

    def describe(self):
        statuses = {ref.name: self.status(ref) | {"ledger": "", "azure": ""} for ref in self.cluster.objects}
        return json.dumps(statuses)[:6000]

    async def shows(self, ref, kind, reason, patience=3600):
        """Returns the message, once the condition has this reason."""
        await self.until(lambda: self.condition(ref, kind).get("reason") == reason, patience)
        return self.condition(ref, kind)["message"]

    async def running(self, job, count):
        await self.until(lambda: self.status(job).get("running") == count)

    async def ended(self, job, patience=6 * 3600):
        def has_ended():
            status = self.status(job)
            return (
                "completionTime" in status and status["observedGeneration"] == self.body(job)["metadata"]["generation"]
            )

        await self.until(has_ended, patience)
        return self.status(job)

    async def succeeded(self, job, patience=6 * 3600):
        status = await self.ended(job, patience)
        assert status["phase"] == "Succeeded", status
        return status

    async def gone(self, *refs):
        await self.until(lambda: not any(map(self.exists, refs)))

    async def leaves_nothing(self):
        """Deletes every object, and checks that the cloud is empty."""
        for ref in list(self.cluster.objects):
            self.delete(ref)
        await self.until(lambda: not self.cluster.objects)
        await self.until(lambda: not self.cloud.leftovers() and not self.cloud.vms, patience=900)


@contextlib.asynccontextmanager
async def busy_rig(backend, **pool_fields):
    """A rig with a pool, and a job whose eight long tasks all run."""
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(10_000)
        pool, job = rig.pool(**pool_fields), rig.job(count=8)
        await rig.running(job, 8)
        yield rig, pool, job
