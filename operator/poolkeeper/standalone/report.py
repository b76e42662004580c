"""The file in which the supervisor tells `up` and `down` how its programs are doing."""

import hashlib
import json
import socket
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

import poolkeeper
from poolkeeper.home import Home
from poolkeeper.standalone.files import write_whole

SUPERVISOR = "supervisor"


def installed_code() -> str:
    """A digest that changes whenever poolkeeper is installed again, upgraded or edited."""
    sources = sorted(Path(poolkeeper.__file__).parent.rglob("*.py"))
    facts = [sys.prefix, *(f"{source} {source.stat().st_mtime_ns}" for source in sources)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


@dataclass
class SupervisorReport:
    """Says which programs the supervisor has started, and whether they work. It outlives the supervisor."""

    host: str = field(default_factory=socket.gethostname)
    # The `installed_code` that the supervisor was started from.
    code: str = ""
    port: int = 0
    is_ready: bool = False
    # Why a program could not be started.
    problem: str | None = None
    # The id of each process, by its name.
    processes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, home: Home) -> "SupervisorReport":
        try:
            stored = json.loads(_file(home).read_text())
        except FileNotFoundError:
            return cls()
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__ if name in stored})

    def write(self, home: Home) -> None:
        write_whole(_file(home), json.dumps(asdict(self)))

    def live_processes(self, home: Home) -> dict[str, psutil.Process]:
        found = {name: _live_process(pid, home) for name, pid in self.processes.items()}
        return {name: process for name, process in found.items() if process}

    def all_run(self, home: Home) -> bool:
        return self.is_ready and self.live_processes(home).keys() == self.processes.keys()


def _file(home: Home) -> Path:
    return home.control_plane / "report.json"


def _live_process(pid: int, home: Home) -> psutil.Process | None:
    """After a reboot another process may have the id, but it doesn't run in the control plane's folder."""
    try:
        process = psutil.Process(pid)
        return process if home.control_plane.samefile(process.cwd() or "/") else None
    except (psutil.Error, OSError):
        return None
