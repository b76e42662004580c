"""Random lives of one pipeline, with the real launcher over a real folder. PIPELINE_SEEDS runs more seeds.

The oracle: the results of every job that is green and not Stale are those of a clean run on the present rows.
"""

import asyncio
import contextlib
import itertools
import os
import random
import shlex
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from poolkeeper.simulation.trace import Trace
from tests.loop.test_reruns import write
from tests.support.launch import files_in
from tests.support.random_acts import NotNowError, act_at_random
from tests.support.real_launcher import RealLauncher, storage_named
from tests.support.rig import JOB, POOL, Rig, clouds, on_virtual_time

STEPS = 120
SEEDS = range(int(os.environ.get("PIPELINE_SEEDS", "2")))
BUCKETS = ("work", "other")
AFTER = {
    "trim": [],
    "align": [{"job": "trim", "when": "EachTask"}],
    "call": [{"job": "align", "when": "EachTask"}],
    "report": [{"job": "call", "when": "Succeeded"}],
    "tally": [{"job": "trim", "when": "Ended"}],
}
GATHERING = ("report", "tally")
BAD = "bad"
MOST_ROWS = 5


class Row(NamedTuple):
    sample: str
    reads: str
    ref: str


def work(stage, row, inputs):
    """The files that a task makes from its row and the files of the stage before it. None if it fails."""
    if stage in GATHERING:
        return {"all.txt": " ".join(f"{path}={text}" for path, text in sorted(inputs.items()))}
    if stage == "trim":
        # Some reads give a second file, and all tasks write one with the same bytes.
        second = {f"{row.sample}/part2": row.reads} if row.reads[-1] in "13579" else {}
        return None if row.reads == BAD else {f"{row.sample}/part1": row.reads, "version": "1"} | second
    # Like many a tool, it doesn't notice that its input is missing.
    own = "+".join(text for path, text in sorted(inputs.items()) if path.startswith(f"{row.sample}/"))
    return None if (stage, row.ref) == ("align", BAD) else {f"{row.sample}/{stage}": f"{own}@{row.ref}"}


def clean_run(stage, rows):
    """None if it would fail."""
    inputs = clean_run(AFTER[stage][0]["job"], rows) if AFTER[stage] else {}
    if inputs is None:
        return None
    made = [work(stage, row, inputs) for row in ([None] if stage in GATHERING else rows)]
    if None in made:
        return None
    results = {path: text for files in made for path, text in files.items()}
    return results if all(files.items() <= results.items() for files in made) else None


def script_for(files, is_flaky, forgets_to_wait):
    """A task that finds a checkpoint resumes from it, and so gives the result of the try that saved it."""
    lines = (f"mkdir -p ./{os.path.dirname(path)}; printf %s '{text}' >{path}" for path, text in (files or {}).items())
    if files and forgets_to_wait:
        path, text = next(iter(files.items()))
        lines = (*lines, f"exec 3>{path}; (sleep 0.1; printf %s '{text}' >&3) &")
    state = shlex.quote("; ".join(lines))
    save = f'[ -f "$TASK_CHECKPOINT/state" ] || echo {state} >"$TASK_CHECKPOINT/state"; ' if files else ""
    if not files or is_flaky:
        return f"{save}exit 1"
    return f'{save}[ -z "$KILLED" ] && cd "$TASK_OUTPUT" && . "$TASK_CHECKPOINT/state"'


class User:
    """Each `act_` method is one thing that can happen. It raises `NotNowError` if that can't happen just now."""

    def __init__(self, rig, buckets, seed):
        self.rig, self.buckets, self.chance = rig, buckets, random.Random(seed)
        # The pool's bucket, and by stage the storage of its latest try.
        self._bucket, self._last_storage = BUCKETS[0], {}
        self.happened, self._numbers, self._backups = Counter(), itertools.count(1), []
        # The rows that `trim` last took.
        self.rows = [self._new_row() for _ in range(3)]
        RealLauncher(rig, buckets, self._plan)
        self._write_sheet(self.rows)
        rig.pool(maxNodes=3, storage=storage_named(rig, self._bucket))
        for name in AFTER:
            self._submit(name)

    def _submit(self, name, sheet="sheet"):
        source = {"configMapKeyRef": {"name": sheet, "key": "csv"}, "format": "CSV"}
        tasks = {} if name in GATHERING else {"itemsFrom": source}
        fields = {"after": AFTER[name], "env": [{"name": "STAGE", "value": name}], "retries": 1} | tasks
        self.rig.job(name, outputs=name, checkpointEvery="10s", **fields)

    def _plan(self, variables):
        stage = variables["STAGE"]
        row = Row(*(variables.get(f"TASK_ITEM_{column.upper()}") for column in Row._fields))
        storage = self._last_storage[stage] = Path(variables["TASK_STORAGE"])
        inputs = files_in(storage / AFTER[stage][0]["job"]) if AFTER[stage] else {}
        files, is_flaky = work(stage, row, inputs), self.chance.random() < 0.1
        if files is None and BAD in row:
            # It gets as far as a checkpoint.
            files, is_flaky = {f"{row.sample}/half": BAD}, True
        script = script_for(files, is_flaky, self.chance.random() < 0.03)
        return self.chance.uniform(5, 150), script

    def results(self, stage):
        return files_in(self._last_storage[stage] / stage)

    def _cell(self, prefix):
        return BAD if self.chance.random() < 0.07 else f"{prefix}{next(self._numbers)}"

    def _new_row(self):
        return Row(f"s{next(self._numbers)}", self._cell("r"), self._cell("hg"))

    def _write_sheet(self, rows, names=("sheet", "copy")):
        for name in names:
            write(self.rig, name, csv="".join(",".join(row) + "\n" for row in [Row._fields, *rows]))

    def _ref(self, name, kind=JOB):
        return next(ref for ref in self.rig.cluster.objects if (ref.kind, ref.name) == (kind, name))

    def _phase(self, name):
        status, generation = self.rig.status(self._ref(name)), self.rig.body(self._ref(name))["metadata"]["generation"]
        return status.get("phase") if status.get("observedGeneration") == generation else None

    def _holds(self, name, kind):
        return self.rig.condition(self._ref(name), kind).get("status") == "True"

    def _is_trusted(self, name):
        return self._phase(name) == "Succeeded" and not self._holds(name, "Stale")

    async def _rerun(self, name, **options):
        """True unless it is refused. Now and then the operator is killed while it takes the rerun up."""
        ref = self._ref(name)
        number = self.rig.body(ref)["spec"].get("rerun", 0) + 1
        self.rig.edit(ref, rerun=number, cancel=None, rerunOptions={"rerun": number, **options})
        if self.chance.random() < 0.25:
            await asyncio.sleep(self.chance.uniform(0, 0.5))
            await self.rig.restart()
        await self.rig.until(lambda: self._phase(name), every=0.1)
        return not self._holds(name, "RerunRefused")

    def _require_ended(self, name):
        if self._phase(name) not in ("Succeeded", "Failed"):
            raise NotNowError

    def _some_options(self):
        return self.chance.choice([{}] * 6 + [{"noDownstream": True}, {"fresh": True}])

    async def _reload(self, rows, **options):
        self._require_ended("trim")
        self._write_sheet(rows)
        if await self._rerun("trim", reload=True, **options, **self._some_options()):
            self.rows = rows
        else:
            self.happened["refusals"] += 1

    async def act_correct_a_row(self):
        samples = Counter(row.sample for row in self.rows)
        bad = [index for index, row in enumerate(self.rows) if BAD in row or samples[row.sample] > 1]
        index = self.chance.choice(bad or range(len(self.rows)))
        row = self._new_row()
        if self.chance.random() < 0.8 and samples[self.rows[index].sample] == 1:
            row = row._replace(sample=self.rows[index].sample)
        choice = self.chance.choice([{"indexes": str(index)}] * 3 + [{}])
        await self._reload([*self.rows[:index], row, *self.rows[index + 1 :]], **choice)

    async def act_append_a_row(self):
        if len(self.rows) >= MOST_ROWS:
            raise NotNowError
        row = self._new_row()
        if self.chance.random() < 0.2:
            row = row._replace(sample=self.chance.choice(self.rows).sample)
        await self._reload([*self.rows, row])

    async def act_shuffle_and_remove_rows(self):
        rows = self.chance.sample(self.rows, max(2, len(self.rows) - self.chance.randint(0, 2)))
        await self._reload(rows, **self.chance.choice([{"all": True}] * 3 + [{}]))

    async def act_remove_the_last_row(self):
        if len(self.rows) < 3:
            raise NotNowError
        await self._reload(self.rows[:-1])

    async def act_rerun_a_stage(self):
        name = self.chance.choice(list(AFTER))
        self._require_ended(name)
        reload = {"reload": True} if name in ("align", "call") and self.chance.random() < 0.2 else {}
        # A stage that has a sheet of its own may rightly differ from `trim`, which the oracle can't follow.
        self._write_sheet(self.rows, names=["copy"] if reload else [])
        await self._rerun(name, **self.chance.choice([{}, {"indexes": "0"}]), **reload, **self._some_options())

    async def act_mend(self):
        """Does what the first job that has failed or is stale asks for."""
        name = next((name for name in AFTER if not self._is_trusted(name)), None)
        if name is None:
            raise NotNowError
        self._write_sheet(self.rows)
        if self._storage_has_changed(name):
            await self._redo_on_the_new_storage()
            return
        self._require_ended(name)
        pairs_badly = self.rig.condition(self._ref(name), "Failed").get("reason") in ("Cancelled", "ItemsOutOfOrder")
        whole = {"all": True, "reload": name not in GATHERING} if self._holds(name, "Stale") or pairs_badly else {}
        await self._rerun(name, **whole)

    def _storage_has_changed(self, name):
        return self.rig.condition(self._ref(name), "Admitted").get("reason") == "StorageChanged"

    async def _redo_on_the_new_storage(self):
        for name in AFTER:
            self.rig.edit(self._ref(name), cancel=True)
        for name in AFTER:
            await self.rig.ended(self._ref(name))
        for name in AFTER:
            await self._rerun(name, all=True, reload=name not in GATHERING)

    async def act_cancel(self):
        running = [name for name in AFTER if self._phase(name) == "Running" or self._waits_in_vain(name)]
        if not running:
            raise NotNowError
        self.rig.edit(self._ref(self.chance.choice(running)), cancel=True)

    def _waits_in_vain(self, name):
        reason = self.rig.condition(self._ref(name), "Admitted").get("reason")
        return self._phase(name) in ("Queued", "Running") and reason in ("UnequalCounts", "ItemsOutOfOrder")

    async def _delete_with_results(self, *names):
        refs = [self._ref(name) for name in names]
        for ref in refs:
            self.rig.delete(ref)
        await self.rig.gone(*refs)
        for bucket, name in itertools.product(BUCKETS, names):
            shutil.rmtree(self.buckets / bucket / name, ignore_errors=True)
        # An older backup would bring back a job whose results have just been removed by hand.
        self._backups.clear()

    async def act_submit_trim_anew(self):
        self._require_ended("trim")
        await self._delete_with_results("trim")
        self.rows = [row._replace(reads=self._cell("r")) for row in self.rows]
        self._write_sheet(self.rows)
        self._submit("trim")

    async def act_edit_the_sheet_and_submit_later_stages(self):
        """Nobody reloads `trim`, so its rows still hold."""
        self._require_ended("trim")
        await self._delete_with_results("align", "call", "report")
        self._write_sheet([row._replace(ref=self._cell("hg")) for row in self.rows])
        for name in ("align", "call", "report"):
            self._submit(name)

    async def act_submit_all_anew_with_later_rows_in_another_order(self):
        await self._delete_with_results(*AFTER)
        self._write_sheet(self.rows, names=["sheet"])
        self._write_sheet(self.rows[::-1], names=["copy"])
        for name in AFTER:
            self._submit(name, sheet="sheet" if name == "trim" else "copy")

    async def act_edit_the_storage(self):
        self._bucket = next(bucket for bucket in BUCKETS if bucket != self._bucket)
        self.rig.edit(self._ref("pool", POOL), storage=storage_named(self.rig, self._bucket))

    async def act_kill_the_operator(self):
        await self.rig.kill()
        await asyncio.sleep(self.chance.choice([0, 200]))
        self.rig.start()

    async def act_back_up(self):
        # A job that is restored without a ledger is a new job, which leaves an earlier job's files alone.
        if not all("ledger" in self.rig.status(self._ref(name)) for name in AFTER):
            raise NotNowError
        self._backups.append((self.rig.back_up(), self.rows, self._bucket))

    async def act_restore(self):
        if not self._backups:
            raise NotNowError
        backup, self.rows, self._bucket = self.chance.choice(self._backups[-2:])
        await self.rig.go_back_to(backup, gap=0.2)
        await asyncio.sleep(120)

    def check(self):
        for name in filter(self._is_trusted, AFTER):
            # What it makes of a job that has failed depends on which tasks did.
            if name != "tally" or self._phase("trim") == "Succeeded":
                assert self.results(name) == clean_run(name, self.rows), f"{name} on {self.rows}"
                self.happened[f"{name} checked"] += 1
        self.happened["stale"] += any(self._holds(name, "Stale") for name in AFTER)

    def weights(self):
        return {
            self.act_correct_a_row: 8,
            self.act_append_a_row: 3,
            self.act_shuffle_and_remove_rows: 2,
            self.act_remove_the_last_row: 1,
            self.act_rerun_a_stage: 4,
            self.act_mend: 14,
            self.act_cancel: 2,
            self.act_submit_trim_anew: 0.5,
            self.act_edit_the_sheet_and_submit_later_stages: 0.7,
            self.act_submit_all_anew_with_later_rows_in_another_order: 0.5,
            self.act_edit_the_storage: 0.7,
            self.act_kill_the_operator: 2,
            self.act_back_up: 2,
            self.act_restore: 1,
        }

    async def step(self):
        act = await act_at_random(self.chance, self.weights())
        self.happened[act] += 1
        print(act, self.rows, {name: self._phase(name) for name in AFTER})
        for _ in range(self.chance.choice([1, 1, 5, 15, 60])):
            await asyncio.sleep(20)
            self.check()

    async def wind_down(self):
        """With the sheet mended, a user who does what the jobs ask for ends with all of them green."""
        self.rig.edit(self._ref("trim"), cancel=True)
        await self.rig.ended(self._ref("trim"))
        self.rows = [Row(f"final{number}", f"r{number}", "hg") for number in range(len(self.rows))]
        self._write_sheet(self.rows)
        assert await self._rerun("trim", reload=True, all=True)
        for _ in range(200):
            await asyncio.sleep(120)
            self.check()
            if all(map(self._is_trusted, AFTER)):
                return
            for name in filter(self._waits_in_vain, AFTER):
                self.rig.edit(self._ref(name), cancel=True)
            with contextlib.suppress(NotNowError):
                await self.act_mend()
        raise AssertionError(self.rig.describe())


@pytest.mark.long
@clouds
@pytest.mark.parametrize("seed", SEEDS)
@on_virtual_time
async def test_green_results_are_those_of_a_clean_run(backend, seed, tmp_path):
    spot = Trace(100, tuple(random.Random(seed).choices([9, 9, 9, 9, 9, 1, 0], k=97)))
    async with Rig(backend, trace=spot, seed=seed, latency=0.05, boot=30) as rig:
        user = User(rig, tmp_path, seed)
        for _ in range(STEPS):
            await user.step()
        await user.wind_down()
        await rig.leaves_nothing()
    print(dict(sorted(user.happened.items())), len(rig.tasks.runs), "tries")
    assert user.happened["align checked"] > 10 and rig.report.preemptions
