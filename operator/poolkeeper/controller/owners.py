"""Which pool or job owns the cloud objects that a uid names. Never more than one does."""

from collections.abc import Mapping

from poolkeeper.controller.tracked import Tracked


class Owners:
    def __init__(self, known: Mapping[str, Tracked]) -> None:
        """`known` holds the objects in the cluster, by their own uids."""
        self._known = known
        self.by_uid: dict[str, Tracked] = {}

    def take(self, uid: str, tracked: Tracked) -> bool:
        """False if another object in the cluster has it. One that has vanished hands it over, and stops cleaning up."""
        other = self.by_uid.get(uid) or self._known.get(uid)
        if other and other is not tracked:
            if not other.gone:
                return False
            other.hand_over()
        self.by_uid[uid] = tracked
        return True

    def release(self, uid: str, tracked: Tracked) -> None:
        if self.by_uid.get(uid) is tracked:
            del self.by_uid[uid]
