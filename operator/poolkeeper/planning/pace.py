"""How fast the clouds move."""

from dataclasses import astuple, dataclass

from poolkeeper.api.pool import CLOUD_SCALE_DOWN_AFTER
from poolkeeper.api.pool_status import PoolStatus


@dataclass(frozen=True)
class Pace:
    """The intervals and delays that the operator assumes of a cloud, all in seconds."""

    poll: float = 10
    call_timeout: float = 30
    boot: float = 240
    # A shortage shorter than this may be only the cloud catching up with a request.
    reaction: float = 60
    # How long the plan for a deadline stands, if little changes.
    replanning: float = 120
    # Azure takes one new formula a pool in 30 s.
    formula_spacing: float = 32
    # A resize that lasts longer is waiting for something, and is stopped if it blocks a change.
    resize_patience: float = 180
    # The time between two evaluations of an Azure formula.
    evaluation: float = 300
    sample_lag: float = 120
    dead_node_grace: float = 600
    wave: float = 3600
    # The scaleDownAfter of pools that don't set their own.
    scale_down_after: float = CLOUD_SCALE_DOWN_AFTER
    # A simulated cloud wakes a pool's loop when its nodes change, so the loop may sleep this long and skip polls.
    quiet_poll: float = 0

    def boot_in(self, status: PoolStatus) -> float:
        """Return the boot time that the pool has measured, or the assumed one until it has."""
        return status.boot_seconds or self.boot

    def faster(self, times: float) -> "Pace":
        poll, call_timeout, *others = (seconds / times for seconds in astuple(self))
        # A call takes real time, however fast the cloud behind it.
        return Pace(max(poll, 0.2), max(call_timeout, 8), *others)
