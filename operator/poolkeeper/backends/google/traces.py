"""What a try's result carries so that its output can be found later, also after a restart."""

from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from poolkeeper.backends.google.states import TaskLog


class OutputTrace(NamedTuple):
    """Where a try's output is, and when the try ended. It is stored with the try's result, as a JSON array."""

    log: TaskLog
    ended: float


_TRACE = TypeAdapter(OutputTrace)


def encode(trace: OutputTrace) -> str:
    return _TRACE.dump_json(trace).decode()


def decode(text: str) -> OutputTrace | None:
    try:
        return _TRACE.validate_json(text) if text else None
    except ValidationError:
        return None
