"""Records which environment variables the workflow's own Python code reads.

Searching the code's text is not enough, since the code may compute a name.
"""

import inspect
import os
import site
import sysconfig
from collections.abc import KeysView
from types import FrameType

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen ")
# These functions of the standard library read one variable for their caller.
_READ_FOR_CALLER = {"get", "getenv", "__contains__", "setdefault", "expandvars"}

_names: set[str] = set()


def names() -> set[str]:
    return _names.copy()


def start_recording() -> None:
    """Call this before the Snakefile is read. `os.environ` stays the same object, since modules already hold it."""
    os.environ.__class__ = _RecordingEnviron


class _RecordingEnviron(type(os.environ)):  # type: ignore[misc]
    """An `os.environ` that records the name of each variable that is read.

    A library's reads don't count, and nor does a copy of all variables: either would send credentials to tasks.
    """

    _copied_at: tuple[int, int] | None = None

    def keys(self) -> KeysView[str]:
        # `dict(os.environ)` calls this, and then reads each value from the same instruction.
        self._copied_at = _instruction(_caller())
        return KeysView(self)

    def __getitem__(self, name: str) -> str:
        value: str = super().__getitem__(name)
        caller = _caller()
        while _is_library(caller) and caller.f_code.co_name in _READ_FOR_CALLER and caller.f_back:
            caller = caller.f_back
        if not _is_library(caller) and _instruction(caller) != self._copied_at:
            _names.add(name)
        return value


def _caller() -> FrameType:
    """The frame that called the method which calls this function."""
    frame = inspect.currentframe()
    assert frame and frame.f_back and frame.f_back.f_back
    return frame.f_back.f_back


def _instruction(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti


def _is_library(frame: FrameType) -> bool:
    package = frame.f_globals.get("__package__") or ""
    is_ours = package.partition(".")[0] in ("poolkeeper", __package__)
    return is_ours or frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
