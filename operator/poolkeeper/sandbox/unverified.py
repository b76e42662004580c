"""Marks the emulators' switches for behaviour that the real service doesn't document."""

from typing import get_args

from pydantic import BaseModel

# Used as `Annotated[bool, UNVERIFIED]`, or with a Literal. A client has to work with every value of such a switch.
UNVERIFIED = "unverified"


def switches(behaviour: type[BaseModel]) -> dict[str, list[object]]:
    """Return the possible values of each unverified switch, with its default first."""
    found = {}
    for name, field in behaviour.model_fields.items():
        if UNVERIFIED in field.metadata:
            values = get_args(field.annotation) or (True, False)
            found[name] = [field.default, *(value for value in values if value != field.default)]
    return found
