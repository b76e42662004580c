"""The reference page: fields, settings and metrics."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from poolkeeper import metrics
from poolkeeper.api import crd
from poolkeeper.settings import Settings


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _type(field: dict[str, Any]) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("type") == "array":
        return f"list of {_type(field['items'])}" + (f", up to {field['maxItems']}" if "maxItems" in field else "")
    return field.get("type", "number or string") + _bounds(field)


def _bounds(field: dict[str, Any]) -> str:
    if not {"minimum", "maximum"} <= field.keys():
        return ""
    lowest = f"above {field['minimum']}" if field.get("exclusiveMinimum") else field["minimum"]
    highest = f"below {field['maximum']}" if field.get("exclusiveMaximum") else field["maximum"]
    return f", {lowest} to {highest}"


def _fields(schema: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for name, field in schema.get("properties", {}).items():
        default = "required" if name in schema.get("required", []) else ""
        if "default" in field and field.get("type") != "object":
            default = "`" + json.dumps(field["default"]).strip('"') + "`"
        yield [f"`{prefix}{name}`", _type(field), default, field["description"]]
        yield from _fields(field.get("items", field), f"{prefix}{name}{'[]' * ('items' in field)}.")


def reference() -> str:
    parts = ["# Reference\n", "`kubectl explain` shows the fields too. Durations read `90s`, `10m`, `1h30m`.\n"]
    for definition in crd.definitions():
        kind, schema = definition["spec"]["names"]["kind"], definition["spec"]["versions"][0]["schema"]
        properties = schema["openAPIV3Schema"]["properties"]
        parts += [f"## {kind} spec\n", _table(["Field", "Type", "Default", "Meaning"], _fields(properties["spec"]))]
        if "status" in properties:
            rows = ([name, kind, meaning] for name, kind, _, meaning in _fields(properties["status"]))
            parts += [f"## {kind} status\n", _table(["Field", "Type", "Meaning"], rows)]
    settings = (
        [
            f"`--{name.replace('_', '-')}`",
            f"`{field.default}`" if field.default else "",
            " ".join(field.description.split()),
        ]
        for name, field in Settings.model_fields.items()
    )
    parts += ["## Operator settings\n", "Flags of `poolkeeper run`. `--state-dir` is also `POOLKEEPER_STATE_DIR`.\n"]
    parts += [_table(["Flag", "Default", "Meaning"], settings), "## Metrics\n"]
    series = (
        [
            f"`{each._name}{'_total' * (each._type == 'counter')}`",
            each._type,
            ", ".join(each._labelnames),
            each._documentation,
        ]
        for each in metrics.ALL
    )
    return "\n".join([*parts, _table(["Metric", "Type", "Labels", "Meaning"], series)])
