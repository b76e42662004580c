"""Tracks which pool or job owns the cloud objects that a uid names. There is never more than one owner."""

from collections.abc import Mapping

from poolkeeper.controller.tracked import Tracked


class UidRegistry:
    """Records the one pool or job that owns each uid. A restored copy takes over the uid of its original."""

    def __init__(self, known: Mapping[str, Tracked]) -> None:
        """`known` holds the objects in the cluster, by their own uids."""
        self._known = known
        self.by_uid: dict[str, Tracked] = {}

    def find(self, uid: str) -> Tracked | None:
        return self.by_uid.get(uid) or self._known.get(uid)

    def take(self, uid: str, tracked: Tracked) -> bool:
        """Make `tracked` the owner of the uid. Returns False if another object in the cluster owns it.

        An owner that has vanished hands the uid over, and stops cleaning up.
        """
        other = self.find(uid)
        if other and other is not tracked:
            if not other.gone:
                return False
            other.hand_over()
        self.by_uid[uid] = tracked
        return True

    def release(self, uid: str, tracked: Tracked) -> None:
        if self.by_uid.get(uid) is tracked:
            del self.by_uid[uid]
