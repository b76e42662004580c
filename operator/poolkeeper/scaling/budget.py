"""Shares a pool's VMs among its jobs, wave by wave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from pyroaring import BitMap

from poolkeeper.scaling.durations import estimate
from poolkeeper.scaling.pace import Pace
from poolkeeper.scaling.policy import Target
from poolkeeper.scheduling import waves
from poolkeeper.scheduling.job import Job
from poolkeeper.scheduling.ledger import Wave
from poolkeeper.scheduling.packing import Packing

# Towards the end waves get shorter, so that VMs finish together, but not so short that they mostly boot.
_SHORTEST_WAVE_BOOTS = 2


@dataclass
class Budget:
    packing: Packing
    pace: Pace
    wave_seconds: float
    max_wave_tasks: int
    # How many VMs a job's next wave may have, spot or dedicated, for reasons beyond the pool's own size.
    allowed: Callable[[Job, bool], int]
    fitting: Callable[[Job, BitMap], int]
    # When each job was last seen with a wave, by uid.
    served_at: dict[str, float] = field(default_factory=dict)

    def plan(self, jobs: Sequence[Job], target: Target, now: float) -> Iterator[tuple[Job, Wave]]:
        """Open the waves that may start now. `jobs` are in rank order."""
        held = held_nodes(jobs)
        if sum(held.values()) >= target.nodes:
            return
        hungry = [job for job in jobs if waves.lanes_wanted(job)]
        durations = {job.uid: duration.mean for job in hungry if (duration := estimate(job, now))}
        seconds = self._wave_seconds(hungry, durations, target.nodes)
        for job in sorted(hungry, key=partial(self._turn, now=now)):
            for dedicated, limit in ((True, target.dedicated), (False, target.spot)):
                while (room := min(limit - held[dedicated], target.nodes - sum(held.values()))) > 0:
                    if not waves.lanes_wanted(job):
                        break
                    nodes = min(room, self.allowed(job, dedicated))
                    # Stand-ins go sooner, since spot may be back.
                    length = seconds / 2 if dedicated and target.spot else seconds
                    grant = waves.Grant(nodes, dedicated, length, durations.get(job.uid), self.max_wave_tasks)
                    wave = waves.next_wave(job, self.packing, grant, partial(self.fitting, job), now)
                    if wave is None:
                        break
                    waves.open_wave(job, wave)
                    held[dedicated] += wave.nodes
                    yield job, wave

    def note_service(self, jobs: Sequence[Job], now: float) -> None:
        self.served_at = {
            job.uid: now if job.ledger.waves else self.served_at.get(job.uid, job.created) for job in jobs
        }

    def _turn(self, job: Job, now: float) -> tuple[object, ...]:
        """Older first, but among equals a job that has waited out a whole wave gets the next."""
        locked_out = now - self.served_at.get(job.uid, job.created) > self.wave_seconds
        return (*job.rank[:2], not locked_out, job.rank)

    def _wave_seconds(self, jobs: Sequence[Job], durations: dict[str, float], nodes: int) -> float:
        work = sum(
            job.unfinished * durations.get(job.uid, self.wave_seconds) / self.packing.per_node(job.base_request)
            for job in jobs
        )
        return min(self.wave_seconds, max(work / nodes, _SHORTEST_WAVE_BOOTS * self.pace.boot))


def held_nodes(jobs: Sequence[Job]) -> dict[bool, int]:
    """By whether they are dedicated. A wave holds its VMs until it ends, since Google may."""
    held = {True: 0, False: 0}
    for job in jobs:
        for wave in job.ledger.waves:
            held[wave.dedicated] += wave.nodes
    return held
