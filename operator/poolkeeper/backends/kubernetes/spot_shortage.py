"""Tells a shortage of spot from the time that the cluster's autoscaler takes to add a node."""

from collections.abc import Iterable

from poolkeeper.backends.kubernetes.pods import Pod

# A pod may wait this many times as long as a node takes to come.
_MARGIN = 1.25
# A pod that waited this many times the assumed boot has sat out a shortage, and says nothing of how long a node takes.
_LONGEST_BOOTS = 2


class SpotShortage:
    """Follows one pool's spot pods. A pod shows a shortage once it has waited longer than a node takes to come."""

    def __init__(self, assumed_boot: float) -> None:
        # When a pod last showed a shortage. None once one has found a node since.
        self.seen_at: float | None = None
        # The seconds that a pod may wait. In a shortage it is zero, until a pod has shown that waiting helps.
        self.usual_wait = _MARGIN * assumed_boot
        self._longest_boot = _LONGEST_BOOTS * assumed_boot
        # By uid: when each pod that finds no node was created.
        self._waiting: dict[str, float] = {}
        self._with_node: set[str] = set()

    def record(self, pods: Iterable[Pod], may_wait: bool, now: float) -> None:
        """Without `may_wait`, every pod that finds no node shows a shortage."""
        waited_before = self._waiting
        self._waiting = {}
        with_node = set()
        for pod in pods:
            if pod.node:
                with_node.add(pod.uid)
            elif pod.finds_no_node:
                self._waiting[pod.uid] = pod.created
        placed = with_node - self._with_node
        self._with_node = with_node
        for uid in placed & waited_before.keys():
            waited = now - waited_before[uid]
            if waited < self._longest_boot:
                self.usual_wait = max(self.usual_wait, _MARGIN * waited)
        if not may_wait:
            self.usual_wait = 0.0
        if self._waiting and max(0.0, now - min(self._waiting.values())) >= self.usual_wait:
            self.seen_at = now
            self.usual_wait = 0.0
        elif placed:
            self.seen_at = None
