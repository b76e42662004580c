"""A small ledger lives in its job's status. A large one lives in a ConfigMap, which the status names."""

import base64

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job_status import RecordPages
from poolkeeper.controller.cluster import Cluster, Ref
from poolkeeper.jobs.ledger import Ledger
from poolkeeper.jobs.migrations import decode, encode

_INLINE_LIMIT = 32 * 1024
_POINTER = "configmap:"
_KEY = "ledger"
# The status is written after the ConfigMap. The records of tries go in both, so that a kill between the two writes
# loses none.
_RECORDS_KEY = "records"


def config_map_name(text: str) -> str | None:
    return text.removeprefix(_POINTER) if text.startswith(_POINTER) else None


def _unreadable(where: str) -> Problem:
    message = f"{where} is missing, damaged or from a later release; restore it, or delete the job and create it again"
    return Problem(Reason.LEDGER_UNREADABLE, message)


def read_inline(text: str, uid: str, created: float) -> Ledger:
    try:
        return decode(base64.b64decode(text), uid, created)
    except ValueError:
        raise _unreadable("status.ledger") from None


def _is_later(encoded: bytes, ours: Ledger) -> bool:
    try:
        theirs = decode(encoded, ours.uid, ours.created)
    except ValueError:
        return False
    return theirs.uid == ours.uid and theirs.revision > ours.revision


class LaterLedger(Exception):
    """The ConfigMap holds a later revision than ours, so another replica has taken the job further."""


class LedgerStore:
    """Reads and writes one job's ledger, inline in the status or in a ConfigMap."""

    __slots__ = ("_cluster", "_ref", "_revision", "_version", "records", "text")

    def __init__(self, cluster: Cluster, ref: Ref, text: str) -> None:
        self._cluster = cluster
        self._ref = ref
        # What status.ledger should hold.
        self.text = text
        # The records that `load` found beside the ledger, as JSON.
        self.records: bytes | None = None
        # The revision of the ledger that `text` stands for, and the resource version of its ConfigMap.
        self._revision = -1
        self._version = -1

    @property
    def config_map(self) -> str | None:
        return config_map_name(self.text)

    def load_inline(self, uid: str, created: float) -> Ledger:
        """`uid` and `created` are used if the ledger has format 1, which lacks them."""
        ledger = read_inline(self.text, uid, created)
        self._revision = ledger.revision
        return ledger

    async def load(self, uid: str, created: float) -> Ledger:
        if (name := self.config_map) is None:
            return self.load_inline(uid, created)
        data = await self._cluster.read_config_map(self._ref.namespace, name)
        try:
            ledger = decode(data.values.get(_KEY, b"") if data else b"", uid, created)
        except ValueError:
            raise _unreadable(f"ConfigMap {name}") from None
        # A restored ConfigMap is left to count as changed, so that it is written again with its new owner.
        if data and ledger.uid == self._ref.uid:
            self._version = data.version
        self._revision = ledger.revision
        self.records = data.values.get(_RECORDS_KEY) if data else None
        return ledger

    async def store(self, ledger: Ledger, records: RecordPages | None = None) -> str:
        """Write the ledger if it has changed. Returns what `status.ledger` should hold."""
        if (revision := ledger.revision) != self._revision:
            encoded = encode(ledger)
            if len(encoded) <= _INLINE_LIMIT and not self.config_map:
                self.text = base64.b64encode(encoded).decode()
            else:
                name = f"poolkeeper-{ledger.uid}-ledger"
                values = {_KEY: encoded}
                if records:
                    values[_RECORDS_KEY] = records.model_dump_json().encode()
                await self._write(name, values, ledger)
                self.text = _POINTER + name
            self._revision = revision
        return self.text

    async def _write(self, name: str, values: dict[str, bytes], ledger: Ledger) -> None:
        """Each write names a version, so that one which arrives late can't undo a later one."""
        known = None if self._version < 0 else self._version
        written = await self._cluster.replace_config_map(self._ref, name, values, known)
        if written is None:
            # The answer to an earlier write was lost, or someone else has written or deleted the ConfigMap.
            found = await self._cluster.read_config_map(self._ref.namespace, name)
            # Until the status names the ConfigMap, nothing was done on the strength of what it holds.
            if found and self.config_map and _is_later(found.values.get(_KEY, b""), ledger):
                raise LaterLedger
            written = await self._cluster.replace_config_map(self._ref, name, values, found.version if found else None)
        if written is None:
            raise Problem(Reason.KUBERNETES_UNAVAILABLE, f"ConfigMap {name} keeps changing while it is written")
        self._version = written

    async def is_damaged(self) -> bool:
        """Whether someone deleted or changed the ConfigMap. If so, the next `store` writes it again."""
        name = self.config_map
        known = self._version
        if name is None or await self._cluster.config_map_version(self._ref.namespace, name) in (known, self._version):
            return False
        self._revision = -1
        return True
