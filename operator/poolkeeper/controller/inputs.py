"""Reads and checks a job's inputs: its variables, items and files, which may come from Secrets and ConfigMaps."""

import json
from dataclasses import replace
from functools import partial

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import OptionalKeyRef
from poolkeeper.controller import pins
from poolkeeper.controller.cluster import Cluster, Data, Ref
from poolkeeper.jobs import mistakes, output_folders
from poolkeeper.jobs.items import listed_items
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.task import Inputs

# The limit on variables and command together. Every backend can pass this much to a process.
MAX_ENV_BYTES = 64 * 1024
# The status has to fit beside the items, in the 1.5 MB that an object may take.
MAX_ITEMS_BYTES = 2**20
# The job table reconciles 200 jobs in one turn of the event loop, and an item can take 10 microseconds.
_MAX_ITEMS_INLINE = 100


def require_task_label(name: str, secret: Data) -> None:
    if secret.labels.get(names.TASK_ENV_LABEL) != "true":
        raise Problem(
            Reason.SECRET_NOT_ALLOWED,
            f"tasks may not see Secret {name}; allow it with: kubectl label secret {name} {names.TASK_ENV_LABEL}=true",
        )


def are_slow_to_read(job: Job) -> bool:
    """Whether the job's inputs come from other objects, or are too many to check on the event loop."""
    if job.spec.items_from or job.spec.files or _has_many_items(job):
        return True
    return any(variable.value_from for variable in job.spec.env)


def _has_many_items(job: Job) -> bool:
    return len(job.spec.items or ()) > _MAX_ITEMS_INLINE


def inline_inputs(job: Job, now: float) -> Inputs:
    """The inputs of a job that has them all in its spec, and few enough to check at once."""
    env = {variable.name: variable.value or "" for variable in job.spec.env}
    return _checked(job, env, (), now)


async def read_inputs(cluster: Cluster, ref: Ref, job: Job, now: float) -> Inputs:
    env: dict[str, str] = {}
    hidden = []
    secrets = []
    secret_keys = {}
    for variable in job.spec.env:
        source = variable.value_from
        if source is None:
            env[variable.name] = variable.value or ""
        elif key := source.secret_key_ref or source.config_map_key_ref:
            value = await _read_value(cluster, ref.namespace, key, secret=source.secret_key_ref is not None)
            if value is not None:
                env[variable.name] = value
                hidden += [value, value.strip()]
                if source.secret_key_ref:
                    secrets += [value, value.strip()]
                    secret_keys[variable.name] = key
    check = partial(_checked, job, env, tuple(hidden), now)
    if _has_many_items(job):
        inputs = await pins.aside(check)
    else:
        inputs = check()
    inputs = replace(inputs, secrets=tuple(secrets), secret_keys=secret_keys)
    from_others = (variable.name for variable in job.spec.env if variable.value_from)
    job.record_variables({name: env[name] for name in from_others if name in env and name not in secret_keys})
    if job.spec.files:
        inputs = replace(inputs, files=await pins.pin_files(cluster, ref, job, job.spec.files.config_map))
    if job.spec.items_from:
        inputs = replace(inputs, items=await pins.pin_sheet(cluster, ref, job, job.spec.items_from))
    return inputs


def _checked(job: Job, env: dict[str, str], hidden: tuple[str, ...], now: float) -> Inputs:
    size = sum(len(text.encode()) for text in [*env, *env.values(), *job.spec.command])
    if size > MAX_ENV_BYTES:
        raise Problem(
            Reason.INVALID_ENV,
            f"command and env come to {size} bytes; the limit is {MAX_ENV_BYTES}, so move long text to files",
        )
    size = len(json.dumps(list(job.spec.items or ()), ensure_ascii=False).encode())
    if size > MAX_ITEMS_BYTES:
        raise Problem(
            Reason.INVALID_ITEMS,
            f"items come to {size} bytes; the limit is {MAX_ITEMS_BYTES}, so use fewer or shorter items",
        )
    # A job that has begun is not checked again, since an earlier release may have accepted it. A rerun can change the
    # job's outputs, but not its matrix.
    has_begun = bool(job.ledger.shares or job.ledger.usage)
    if not has_begun:
        mistakes.check_matrix(job.spec)
    if not has_begun or job.ledger.run_began:
        mistakes.check_outputs(job.spec)
    if items := listed_items(job.spec):
        output_folders.check(job.spec, items)
    return Inputs(env, items, hidden, read_at=round(now * 1000))


async def _read_value(cluster: Cluster, namespace: str, key: OptionalKeyRef, secret: bool) -> str | None:
    if secret:
        kind = "Secret"
        data = await cluster.read_secret(namespace, key.name)
    else:
        kind = "ConfigMap"
        data = await cluster.read_config_map(namespace, key.name)
    if data and secret:
        require_task_label(key.name, data)
    if data is None or key.key not in data.values:
        if key.optional:
            return None
        raise pins.missing(kind, key.name, key.key, data)
    not_text = Problem(Reason.INVALID_ENV, f"key {key.key} of {kind} {key.name} is not text, so it can't be a variable")
    if b"\0" in data.values[key.key]:
        raise not_text
    try:
        return data.values[key.key].decode()
    except UnicodeDecodeError:
        raise not_text from None
