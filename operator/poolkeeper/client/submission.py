"""Builds a job's manifest, and the ConfigMaps of its sheet and files. No I/O."""

import base64
import gzip
import io
import re
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.api.model import explain
from poolkeeper.client.disk import SHEET_KEY, checked_size
from poolkeeper.client.job_view import JobView
from poolkeeper.client.sheet_file import SheetFile
from poolkeeper.controller.cluster import Body
from poolkeeper.jobs import mistakes, notices, output_folders
from poolkeeper.jobs.files import ARCHIVE_KEY, read_files
from poolkeeper.jobs.items import Items, listed_items
from poolkeeper.jobs.sheets import SheetOptions, read_sheet, refuse_ambiguity

# 240 characters leave room for the suffix of a ConfigMap's name.
_JOB_NAME = r"(?=.{1,240}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_KEY = r"[-._a-zA-Z0-9]{1,253}"


@dataclass(frozen=True)
class Submission:
    """A validated job with its ConfigMaps, ready to be created in the cluster or printed for a dry run."""

    job: Body
    config_maps: list[Body]
    # The number of tasks, or 0 if the job names a sheet that is already in the cluster.
    tasks: int
    notices: list[Cause]
    # None if the job has no items, or names a sheet that is already in the cluster.
    items: Items | None = None

    def with_labels(self, labels: Mapping[str, str] | None) -> "Submission":
        if not labels:
            return self
        metadata = self.job["metadata"] | {"labels": {**self.job["metadata"].get("labels", {}), **labels}}
        return replace(self, job=self.job | {"metadata": metadata})

    def with_owner(self, user_name: str) -> "Submission":
        annotations = {**self.job["metadata"].get("annotations", {}), names.OWNER_ANNOTATION: user_name}
        return replace(self, job=self.job | {"metadata": self.job["metadata"] | {"annotations": annotations}})


def prepare(
    name: str, spec: Mapping[str, Any], sheet: SheetFile | None = None, files: Mapping[str, bytes] | None = None
) -> Submission:
    """Builds and validates a submission. `files` holds contents by path.

    Raises `Problem` for every mistake that can be found without a cluster.
    """
    if not (isinstance(name, str) and re.fullmatch(_JOB_NAME, name)):
        raise Problem(Reason.INVALID_SPEC, f"a job's name takes lower-case letters, digits and dashes, unlike {name!r}")
    spec = dict(spec)
    config_maps = []
    if sheet:
        config_maps.append(_config_map(f"{name}-sheet", {SHEET_KEY: checked_size(sheet.as_bytes)}))
        stated = {"format": sheet.format, "header": sheet.header, "keepAllRows": sheet.keep_all_rows or None}
        spec["itemsFrom"] = {"configMapKeyRef": {"name": f"{name}-sheet", "key": SHEET_KEY}}
        spec["itemsFrom"] |= {field: value for field, value in stated.items() if value is not None}
    if files is not None:
        config_maps.append(_config_map(f"{name}-files", config_map_values(files)))
        spec["files"] = {"configMap": f"{name}-files"}
    try:
        checked = JobSpec.model_validate(spec, by_name=False)
    except ValidationError as error:
        raise Problem(Reason.INVALID_SPEC, explain(error)) from None
    if too_small := mistakes.size_too_small(checked):
        raise Problem(*too_small)
    mistakes.check_matrix(checked)
    mistakes.check_outputs(checked)
    items = listed_items(checked)
    if sheet and checked.items_from:
        items = read_sheet(sheet.as_bytes, SheetOptions.of(checked.items_from))
        refuse_ambiguity(items)
    if items:
        output_folders.check(checked, items)
    job = {"apiVersion": names.API_VERSION, "kind": names.JOB_KIND, "metadata": {"name": name}, "spec": spec}
    task_count = len(items.items) if items else checked.stated_count
    all_notices = list(notices.of_job(checked))
    if items:
        all_notices += items.notices
    return Submission(job, config_maps, task_count, all_notices, items)


def spec_after(job: JobView, changes: Mapping[str, Any]) -> JobSpec:
    """Returns the job's spec with the changes. Raises `Problem` if a new job with that spec would be refused."""
    try:
        spec = JobSpec.model_validate(_merged(job.spec, changes), by_name=False, extra="ignore")
    except ValidationError as error:
        raise Problem(Reason.INVALID_SPEC, explain(error)) from None
    if "resources" in changes and (too_small := mistakes.size_too_small(spec)):
        raise Problem(*too_small)
    if "outputs" in changes:
        mistakes.check_outputs(spec)
    return spec


def _merged(fields: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """Applies a JSON merge patch, as the API server will."""
    merged = dict(fields)
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, Mapping):
            merged[name] = _merged(fields.get(name, {}), value)
        else:
            merged[name] = value
    return merged


def config_map_values(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files by ConfigMap key. Files whose paths can't be written as keys go into one archive."""
    keys = {}
    archived = {}
    for path, content in sorted(files.items()):
        key = path.replace("/", "..")
        is_valid_key = re.fullmatch(_KEY, key) and not key.startswith("..")
        if is_valid_key and key.replace("..", "/") == path and key != ARCHIVE_KEY:
            keys[key] = content
        else:
            archived[path] = content
    if archived:
        keys[ARCHIVE_KEY] = _archive(archived)
    # Raises for files that the operator would refuse.
    read_files(keys)
    return keys


def _archive(files: Mapping[str, bytes]) -> bytes:
    """A tar.gz without timestamps, so that the same files give the same bytes."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), mtime=0)


def data_fields(values: Mapping[str, bytes]) -> Body:
    """A ConfigMap's `data` and `binaryData`. Text goes into `data`, so that it stays readable in a manifest."""
    fields: Body = {}
    for key, content in values.items():
        try:
            fields.setdefault("data", {})[key] = content.decode()
        except UnicodeDecodeError:
            fields.setdefault("binaryData", {})[key] = base64.b64encode(content).decode()
    return {name: field for name, field in fields.items() if field}


def _config_map(name: str, values: Mapping[str, bytes]) -> Body:
    metadata = {"name": name, "labels": {names.SUBMITTED_LABEL: "true"}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **data_fields(values)}
