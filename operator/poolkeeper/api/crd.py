"""Builds the CustomResourceDefinitions from the models."""

from typing import Any

from poolkeeper.api import names
from poolkeeper.api.job import RERUN_NEEDS_FINISHED_JOB, JobSpec
from poolkeeper.api.job_status import JobStatus
from poolkeeper.api.model import Model, Rule
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.api.quota import QuotaSpec, QuotaStatus
from poolkeeper.api.usage import UsageSpec

Schema = dict[str, Any]


def _structural(schema: Schema, definitions: Schema, defaults: bool) -> Schema:
    """Converts a JSON Schema to the subset that Kubernetes takes.

    That subset has no references, no const and no null, and its exclusiveMinimum is a boolean.
    """
    schema = dict(schema)
    if {"type": "null"} in schema.get("anyOf", ()):
        (only,) = (option for option in schema.pop("anyOf") if option != {"type": "null"})
        schema = only | schema
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").split("/")[-1]] | schema
    schema.pop("title", None)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if not defaults or schema.get("default") is None or schema["default"] == []:
        schema.pop("default", None)
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    for bound in ("Minimum", "Maximum"):
        if f"exclusive{bound}" in schema:
            schema |= {bound.lower(): schema[f"exclusive{bound}"], f"exclusive{bound}": True}
    children = _children(schema, definitions, defaults)
    if "default" in schema and (fields := children.get("properties")):
        # The API server checks a default against the rules before it fills in the fields' own.
        schema["default"] = {name: field["default"] for name, field in fields.items() if "default" in field}
    return schema | children


def _children(schema: Schema, definitions: Schema, defaults: bool) -> Schema:
    children: Schema = {}
    extra = schema.pop("additionalProperties", False)
    if extra is True:
        children["x-kubernetes-preserve-unknown-fields"] = True
    elif extra:
        children["additionalProperties"] = _structural(extra, definitions, defaults)
    if "items" in schema:
        children["items"] = _structural(schema["items"], definitions, defaults)
    if "properties" in schema:
        children["properties"] = {
            name: _structural(field, definitions, defaults) for name, field in schema["properties"].items()
        }
    return children


def schema_of(model: type[Model], description: str, defaults: bool) -> Schema:
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})
    return _structural(schema | {"description": description}, definitions, defaults)


def _column(name: str, kind: str, path: str, wide: bool = False) -> Schema:
    column: Schema = {"name": name, "type": kind, "jsonPath": path}
    if wide:
        column["priority"] = 1
    return column


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _definition(
    kind: str,
    description: str,
    short_names: list[str],
    spec: type[Model],
    status: type[Model] | None,
    columns: list[Schema],
    rules: tuple[Rule, ...] = (),
    selectable: tuple[str, ...] = (),
) -> Schema:
    plural = names.PLURALS[kind]
    root: Schema = {
        "type": "object",
        "description": description,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": schema_of(spec, "What you ask for." if status else "What the operator has recorded.", True),
        },
    }
    if status:
        root["properties"]["status"] = schema_of(status, "What the operator last saw.", defaults=False)
    if rules:
        root["x-kubernetes-validations"] = [rule.schema() for rule in rules]
    version: Schema = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} if status else {},
        "additionalPrinterColumns": [*columns, _column("Age", "date", ".metadata.creationTimestamp")],
        "schema": {"openAPIV3Schema": root},
    }
    if selectable:
        version["selectableFields"] = [{"jsonPath": path} for path in selectable]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": plural,
                "singular": kind.lower(),
                "shortNames": short_names,
                # `kubectl delete poolkeeper --all` must go on meaning pools and jobs, and not limits or accounts.
                "categories": ["poolkeeper"] if kind in (names.POOL_KIND, names.JOB_KIND) else [],
            },
            "versions": [version],
        },
    }


def definitions() -> list[Schema]:
    pool = _definition(
        names.POOL_KIND,
        "Up to maxNodes nodes of one shape from one backend, scaled to the work that waits for them.",
        ["epool"],
        PoolSpec,
        PoolStatus,
        [
            _column("Backend", "string", ".status.backend"),
            _column("Ready", "string", _condition("Ready", "status")),
            _column("Supply", "number", ".status.supply"),
            _column("Demand", "number", ".status.demand"),
            _column("Queued", "number", ".status.queuedCores"),
            _column("Allocation", "number", ".status.allocation"),
            _column("Utilisation", "number", ".status.utilisation", wide=True),
            _column("Spend", "number", ".status.cost.spend", wide=True),
            _column("Reason", "string", _condition("Ready", "reason")),
        ],
    )
    job = _definition(
        names.JOB_KIND,
        "Indexed tasks that run in an ElasticPool. Tasks run at least once, so they should be idempotent.",
        ["ajob"],
        JobSpec,
        JobStatus,
        [
            _column("Pool", "string", ".spec.pool"),
            _column("Pools", "string", ".spec.pools", wide=True),
            _column("Owner", "string", r".metadata.annotations.poolkeeper\.dev/owner", wide=True),
            _column("Phase", "string", ".status.phase"),
            _column("Total", "integer", ".status.total"),
            _column("Succeeded", "integer", ".status.succeeded"),
            _column("Failed", "integer", ".status.failed"),
            _column("Running", "integer", ".status.running"),
            _column("Preemptions", "integer", ".status.preemptions", wide=True),
            _column("Estimated finish", "string", ".status.estimatedFinish", wide=True),
            # kubectl shows the first match, and the operator lists the most telling condition first.
            _column("Reason", "string", ".status.conditions[0].reason"),
        ],
        (RERUN_NEEDS_FINISHED_JOB,),
        (".spec.pool", ".status.phase"),
    )
    quota = _definition(
        names.QUOTA_KIND,
        "Limits the cores, priority and spend of a namespace's jobs. Every quota that matches a job applies.",
        ["bquota"],
        QuotaSpec,
        QuotaStatus,
        [
            _column("Cores", "number", ".status.cores"),
            _column("Max cores", "number", ".spec.maxCores"),
            _column("Spent", "number", ".status.spent"),
            _column("Budget", "number", ".spec.budget.amount"),
            _column("Period", "string", ".spec.budget.period"),
            _column("Weight", "number", ".spec.weight"),
            _column("Reason", "string", _condition("Ready", "reason")),
        ],
    )
    usage_description = "What a namespace's jobs have used. The operator writes it, and `poolkeeper usage` reads it."
    usage = _definition(names.USAGE_KIND, usage_description, ["busage"], UsageSpec, None, [])
    return [pool, job, quota, usage]
