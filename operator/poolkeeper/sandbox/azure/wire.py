"""The formats of the service's errors, times and durations."""

from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import TypeAdapter, ValidationError

Json = dict[str, Any]

_DURATION = TypeAdapter(timedelta)


class ServiceError(Exception):
    """Ends a request with an HTTP status and one of Batch's error codes."""

    def __init__(self, status: int, code: str, message: str, retry_after: float | None = None, **values: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.values = values
        self.headers = {} if retry_after is None else {"Retry-After": f"{max(retry_after, 0.001):.3f}"}

    def body(self) -> Json:
        body: Json = {"code": self.code, "message": {"lang": "en-US", "value": str(self)}}
        if self.values:
            body["values"] = [{"key": key, "value": value} for key, value in self.values.items()]
        return body


class TaskError(Exception):
    """A task's failure, with the code and message that the task then shows in its failureInfo."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.info: Json = {"category": "UserError", "code": code, "message": message}


def invalid(name: str, reason: str) -> ServiceError:
    return ServiceError(400, "InvalidPropertyValue", f"{name} is not valid.", PropertyName=name, Reason=reason)


def wrong_state(reason: str) -> ServiceError:
    return ServiceError(409, "OperationInvalidForCurrentState", reason)


def timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def duration(seconds: float) -> str:
    return str(_DURATION.dump_python(timedelta(seconds=seconds), mode="json"))


def seconds_in(body: Json, name: str, default: float, least: float = 0, most: float = float("inf")) -> float:
    if body.get(name) is None:
        return default
    try:
        seconds = _DURATION.validate_strings(body[name]).total_seconds()
    except ValidationError:
        raise invalid(name, "It must be an ISO 8601 duration.") from None
    if not least <= seconds <= most:
        raise invalid(name, f"It must be from {least:g} to {most:g} seconds.")
    return seconds


def without_nulls(body: Json) -> Json:
    return {name: value for name, value in body.items() if value is not None}
