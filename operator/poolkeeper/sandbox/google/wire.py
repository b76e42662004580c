"""The Batch API's states, messages and errors. Messages are raw protobuf, since the SDK's wrappers are far slower."""

from enum import IntEnum
from typing import Any, TypeAlias

import grpc
from google.cloud import batch_v1

Message: TypeAlias = Any


# The SDK's enums are copied here, since a type checker sees them as plain ints and they compare in slow Python code.
class JobState(IntEnum):
    """The values of `JobStatus.State` in the Batch API."""

    QUEUED = 1
    SCHEDULED = 2
    RUNNING = 3
    SUCCEEDED = 4
    FAILED = 5
    DELETION_IN_PROGRESS = 6
    CANCELLATION_IN_PROGRESS = 7
    CANCELLED = 8


class TaskPhase(IntEnum):
    """The values of `TaskStatus.State` in the Batch API."""

    PENDING = 1
    ASSIGNED = 2
    RUNNING = 3
    FAILED = 4
    SUCCEEDED = 5
    UNEXECUTED = 6


def new(name: str, /, **fields: object) -> Message:
    return message_class(name)(**fields)


def message_class(name: str) -> Any:
    return getattr(batch_v1, name).pb()


def copy_of(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


class RpcError(Exception):
    """Ends a call with a gRPC status."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code = grpc.StatusCode[code]


def require(condition: object, text: str) -> None:
    if not condition:
        raise RpcError("INVALID_ARGUMENT", text)
