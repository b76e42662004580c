"""Reads users' manifests for the offline commands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import yaml
from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.job import JobSpec
from poolkeeper.api.model import explain
from poolkeeper.api.pool import PoolSpec


@dataclass
class Manifests:
    """The pools, jobs and ConfigMaps found in manifest files, by name and in the order of the files."""

    pools: dict[str, PoolSpec] = field(default_factory=dict)
    jobs: dict[str, JobSpec] = field(default_factory=dict)
    config_maps: dict[str, dict[str, Any]] = field(default_factory=dict)


def read_text(path: Path) -> str:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            return str(file.read())
    except UnicodeDecodeError:
        raise click.ClickException(f"{path} is not UTF-8; save it as UTF-8") from None


def _documents(path: Path) -> Iterator[dict[str, Any]]:
    try:
        documents = list(yaml.safe_load_all(read_text(path)))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"Line {mark.line + 1}, Col {mark.column + 1}: " if mark else ""
        raise click.ClickException(f"{path}: {where}{error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise click.ClickException(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    for document in filter(None, documents):
        is_list = isinstance(document, dict) and document.get("kind") == "List"
        items = (document.get("items") or []) if is_list else [document]
        for item in items:
            if not isinstance(item, dict) or not isinstance(item.get("metadata"), dict):
                raise click.ClickException(f"{path}: expected Kubernetes objects, each with kind and metadata")
            yield item


def _without_nulls(value: Any) -> Any:
    """Drops keys whose value is null, as the API server does."""
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    if isinstance(value, list):
        return [_without_nulls(child) for child in value]
    return value


def read_manifests(paths: Sequence[Path]) -> Manifests:
    found = Manifests()
    for path in paths:
        for body in _documents(path):
            kind = body.get("kind")
            name = str(body["metadata"].get("name") or body["metadata"].get("generateName"))
            if (kind == names.POOL_KIND and name in found.pools) or (kind == names.JOB_KIND and name in found.jobs):
                raise click.ClickException(f"{path}: there are two of {kind} {name}")
            try:
                if kind == names.POOL_KIND:
                    found.pools[name] = PoolSpec.model_validate(_without_nulls(body.get("spec")), by_name=False)
                elif kind == names.JOB_KIND:
                    found.jobs[name] = JobSpec.model_validate(_without_nulls(body.get("spec")), by_name=False)
                elif kind == "ConfigMap":
                    found.config_maps[name] = body
            except ValidationError as error:
                raise click.ClickException(f"{path}: {kind} {name}: {explain(error)}") from None
    return found
