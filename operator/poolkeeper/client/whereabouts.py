"""Which of a job's pools a task has run in."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Problem
from poolkeeper.client.access import Access
from poolkeeper.client.history import TaskTry, all_tries, ledger_of
from poolkeeper.client.job_view import JobView
from poolkeeper.jobs.ledger import Ledger


class Whereabouts(NamedTuple):
    # None for a user who may not read it.
    ledger: Ledger | None
    # By task, in the order in which they ended.
    tries: Mapping[int, Sequence[TaskTry]]

    def pools_of(self, task: int, attempt: int | None, rerun: int) -> list[str]:
        """The one that holds it now, and then those of its records, the latest first."""
        ledger, pools = self.ledger, []
        if ledger and ledger.rerun == rerun and attempt in (None, ledger.failures.get(task) + 1):
            pools = [share.pool for share in ledger.shares.values() if task in share.submitted]
        ended = (each for each in reversed(self.tries.get(task, ())) if each.rerun == rerun)
        pools += [each.pool for each in ended if each.pool and attempt in (None, each.attempt)]
        return list(dict.fromkeys(pools))


async def whereabouts(access: Access, job: JobView) -> Whereabouts:
    ledger, tries = None, defaultdict(list)
    with contextlib.suppress(Problem):
        ledger = await ledger_of(access, job)
    for each in (await all_tries(access, job)).tries:
        tries[each.task].append(each)
    return Whereabouts(ledger, tries)
