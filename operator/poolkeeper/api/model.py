"""The base of every API model: camelCase on the wire, and rules that the API server enforces too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel


@dataclass(frozen=True)
class Rule:
    """A CEL validation rule of a CRD.

    `holds` makes the same check in Python, for offline commands. A rule about edits has no `holds`.
    """

    cel: str
    message: str
    field: str = ""
    holds: Callable[[Any], object] | None = None

    def schema(self) -> dict[str, str]:
        schema = {"rule": self.cel, "message": self.message}
        if self.field:
            schema["fieldPath"] = f".{self.field}"
        return schema


def unchanged(field: str) -> str:
    """A CEL expression that is true if an edit leaves the field as it was."""
    # The API server runs such rules at every write, also of a status, and its time goes by the fields that they read.
    return f"has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"


def immutable(*fields: str) -> list[Rule]:
    return [
        Rule(unchanged(field), f"{field} is immutable; to change it, delete the resource and create it again", field)
        for field in fields
    ]


def exactly_one_of(*fields: str) -> Rule:
    names = [to_camel(field) for field in fields]
    return Rule(
        f"[{', '.join(f'has(self.{name})' for name in names)}].exists_one(present, present)",
        f"set exactly one of {', '.join(names)}",
        holds=lambda model: sum(getattr(model, field) is not None for field in fields) == 1,
    )


def _add_rules(schema: dict[str, Any], model: type["Model"]) -> None:
    if model.rules:
        schema["x-kubernetes-validations"] = [rule.schema() for rule in model.rules]


class Model(BaseModel):
    """The base class of every object in a spec or a status. It refuses unknown fields, and checks `rules`."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_default=True,
        extra="forbid",
        # A command uses few of the models, and building them all would take a tenth of a second.
        defer_build=True,
        json_schema_extra=_add_rules,
    )
    rules: ClassVar[list[Rule]] = []

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if rule.holds and not rule.holds(self):
                raise ValueError(rule.message)
        return self

    def wire(self) -> dict[str, Any]:
        """The model as the API server takes it: JSON values, camelCase names and no nulls."""
        return self.model_dump(mode="json", exclude_none=True)


def explain(error: ValidationError, root: str = "spec") -> str:
    """Name the fields at fault without quoting their values."""
    return "; ".join(
        f"{'.'.join(map(str, (root, *problem['loc'])))}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in error.errors()[:5]
    )


ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
# A process can't be given a NUL.
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Word = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x20]+$")]
Image = Annotated[str, Field(max_length=1024, pattern=r"^[A-Za-z0-9][A-Za-z0-9._:/@-]*$")]
Argument = Annotated[Text, Field(max_length=32768)]
