"""What the manual and the examples show must work."""

import asyncio
import re
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml

from poolkeeper.api import names
from poolkeeper.api.conditions import Reason
from tests.support.cluster import POOL, Namespace

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/**/*.y*ml"))
FENCED = re.compile(r"^ *```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)
ALL_IS_WELL = {Reason.READY, Reason.OBSERVING, Reason.ADMITTED, Reason.ALL_TASKS_SUCCEEDED, Reason.RESOLVED}


def manifests(path):
    texts = [path.read_text()]
    if path.suffix == ".md":
        texts = [textwrap.dedent(block["text"]) for block in FENCED.finditer(texts[0]) if block["language"] == "yaml"]
    documents = (document for text in texts for document in yaml.safe_load_all(text))
    return [document for document in documents if isinstance(document, dict) and "kind" in document]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ +(.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


async def apply_and_remove(sandbox, path, documents):
    """In a namespace of the file's own, since pages reuse names."""
    kube = await Namespace(sandbox, re.sub(r"[^a-z0-9]+", "-", str(path.relative_to(ROOT)).lower())).open()
    for document in documents:
        document["metadata"].pop("namespace", None)
    try:
        await kube.kubectl("apply", "--validate=strict", "-f", "-", stdin=yaml.safe_dump_all(documents))
        for pool in await kube.list(POOL):
            if pool["spec"].get("azure", {}).get("poolId"):
                await kube.shows(POOL, pool["metadata"]["name"], "Ready", "CloudPoolNotFound")
            else:
                await kube.ready(pool["metadata"]["name"])
    finally:
        await kube.empty()
        # One of these may be cluster-wide, and would reach other tests.
        if others := [document for document in documents if document["kind"] not in names.PLURALS]:
            await kube.kubectl("delete", "--ignore-not-found", "--wait=false", "-f-", stdin=yaml.safe_dump_all(others))


async def test_every_manifest_applies_and_its_pools_become_ready(sandbox, kube, azure, google):
    azure.behaviour.run_commands = google.behaviour.run_commands = False
    found = {path: documents for path in PAGES + EXAMPLES if (documents := manifests(path))}
    shown = {path for path in PAGES + EXAMPLES if re.search(r"^ *kind: (ElasticPool|ArrayJob)", path.read_text(), re.M)}
    assert shown and shown <= found.keys()
    results = await asyncio.gather(
        *(apply_and_remove(sandbox, *each) for each in found.items()), return_exceptions=True
    )
    failures = [f"{path.relative_to(ROOT)}: {error!r}" for path, error in zip(found, results, strict=True) if error]
    assert not failures, "\n".join(failures)


def test_troubleshooting_has_a_row_for_every_troubling_reason_and_no_other():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert set(rows) == set(Reason) - ALL_IS_WELL


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
