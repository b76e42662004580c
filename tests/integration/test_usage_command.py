"""`poolkeeper usage` and `Client.usage`, on BatchUsages that the tests write."""

import asyncio
import csv
import io
import json
import os
import uuid
from datetime import date, datetime

import pytest
import yaml
from click.testing import CliRunner

from poolkeeper.api import names, usage
from poolkeeper.cli.main import main
from poolkeeper.client import Problem, UsageSum, connect, usage_sums
from poolkeeper.kube.cluster import collection_path
from tests.support.cluster import Namespace
from tests.support.users import add_user, allow

USAGES = names.PLURALS[names.USAGE_KIND]
ONE_ROW = usage.pack([("user-a", "spot", 1, 1, 1)])


@pytest.fixture
async def new_namespace(sandbox):
    paths = []

    async def new(prefix="usage"):
        kube = await Namespace(sandbox, f"{prefix}-{uuid.uuid4().hex[:8]}").open()
        paths.append(collection_path(names.USAGE_KIND, kube.name))
        return kube

    yield new
    # A damaged day would fail every later reading of all namespaces.
    for path in paths:
        async with sandbox.control_plane.session.delete(path) as response:
            assert response.ok


async def store(kube, name, days):
    packed = {day: rows if isinstance(rows, str) else usage.pack(rows) for day, rows in days.items()}
    body = {"apiVersion": names.API_VERSION, "kind": names.USAGE_KIND, "metadata": {"name": name}}
    path = collection_path(names.USAGE_KIND, kube.name)
    await kube.sandbox.control_plane.create(path, body | {"spec": {"days": packed}})


@pytest.fixture
async def kube(new_namespace):
    kube = await new_namespace()
    january = {
        "2027-01-14": [("user-b", "spot", 10, 0.1, 3), ("user-a", "spot", 20, 2, 6)],
        "2027-01-15": [("user-b", "spot", 1, 0.2, 0), (usage.NO_OWNER, "site", 4, 0, -123.5)],
    }
    await store(kube, "2027-01", january)
    # This day is in both objects, as it is for a moment when it is moved.
    await store(kube, "2027-02", {"2027-02-01": [("user-a", "site", 99, 99, 99)]})
    await store(kube, usage.CURRENT, {"2027-02-01": [("user-a", "site", 100, 8, 0)]})
    return kube


async def run(kube, *flags, user=None):
    """In a thread of this process, which saves the time of starting Python."""
    kubeconfig = user.kubeconfig if user else kube.env["KUBECONFIG"]
    arguments = ["usage", "-n", kube.name, "--kubeconfig", str(kubeconfig), *flags]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


async def rows(kube, *flags):
    return [tuple(row.values()) for row in json.loads((await run(kube, "--json", *flags)).stdout)]


async def test_the_table_has_a_row_for_each_owner_and_a_total(kube):
    assert await kube.poolkeeper("usage") == (
        0,
        "OWNER   CORE-HOURS  COST   SAVING\n"
        "(none)  4.00        0      -123.50\n"
        "user-a  120.00      10.00  6.00\n"
        "user-b  11.00       0.30   3.00\n"
        "TOTAL   135.00      10.30  -114.50\n",
    )


async def test_json_has_the_chosen_keys(kube):
    nobody, *_ = json.loads((await run(kube, "--json")).stdout)
    assert nobody == {"owner": None, "coreHours": 4, "cost": 0, "saving": -123.5}
    assert await rows(kube, "--by", "pool") == [("site", 104, 8, -123.5), ("spot", 31, 2.3, 9)]
    expected = [
        ("2027-01", None, 4, 0, -123.5),
        ("2027-01", "user-a", 20, 2, 6),
        ("2027-01", "user-b", 11, 0.3, 3),
        ("2027-02", "user-a", 100, 8, 0),
    ]
    assert await rows(kube, "--by", "month,owner") == expected
    assert await rows(kube, "--by", "month", "--by", "owner,month") == expected


async def test_since_takes_a_day_or_a_month(kube):
    for since, core_hours in {"2027-01": 135, "2027-01-15": 105, "2027-01-16": 100, "2027-02": 100}.items():
        assert sum(row[1] for row in await rows(kube, "--since", since)) == core_hours
    assert await rows(kube, "--since", "2028-01") == []
    result = await run(kube, "--since", "2028-01")
    assert (result.exit_code, result.stdout) == (0, "")
    assert result.stderr == f"No usage is recorded in namespace {kube.name} since 2028-01-01\n"


async def test_wrong_flags_are_refused(kube):
    for since in ("", "yesterday", "2027", "2027-13", "2027-02-30", "20270115", "2027-W02-1", "2027-01-15T10:00"):
        result = await run(kube, "--since", since)
        assert result.exit_code == 2 and f"'--since': {since!r} is not a day such as 2027-01-15" in result.stderr
    for flags, message in {"--by=owner,team": "run or month, not by 'team'", "--json --csv": "choose --csv"}.items():
        result = await run(kube, *flags.split())
        assert result.exit_code == 2 and message in result.stderr


async def test_the_client_takes_pythons_values(kube):
    async with kube.client() as client:
        report = await client.usage(since=date(2027, 2, 1), by=["pool", "owner"])
        assert report == (("pool", "owner"), [UsageSum(100, 8, 0, owner="user-a", pool="site")], None)
        report = await client.usage(since=datetime.fromisoformat("2027-01-16T01:00+02:00"), by=())
        assert report.rows == [UsageSum(105, 8.2, -123.5)]


async def test_an_owners_name_stays_text(new_namespace):
    kube = await new_namespace()
    owners = ["", "\tx\n\x1b[2J", " +1+1", "=cmd|' /C calc'!A0", "@SUM(1,2)"]
    await store(kube, usage.CURRENT, {"2027-01-01": [(owner, "spot", 1, 2, -3) for owner in owners]})
    header, *found = csv.reader(io.StringIO((await run(kube, "--csv")).stdout))
    assert header == ["owner", "coreHours", "cost", "saving"]
    cells = ["", r"\tx\n\x1b[2J", "' +1+1", "'=cmd|' /C calc'!A0", "'@SUM(1,2)"]
    assert found == [[cell, "1.0", "2.0", "-3.0"] for cell in cells]
    assert (await run(kube)).stdout.splitlines()[2].startswith(r"\tx\n\x1b[2J ")
    assert [row[0] or "" for row in await rows(kube)] == owners


@pytest.mark.parametrize(
    ("day", "text"),
    [
        ("2026-12-31", ONE_ROW[:-8]),
        ("2026-12-31", ""),
        ("2026-12-31", usage.pack(None)),
        ("2026-12-31", usage.pack([("user-a", "spot", 1)])),
        ("2026-12-31", usage.pack([(None, "spot", 1, 1, 1)])),
        ("2026-12-31", usage.pack([("user-a", "spot", "1", "1", "1")])),
        ("2026-12-31", usage.pack([("user-a", "spot", 1, float("nan"), 1)])),
        ("20261231", ONE_ROW),
    ],
    ids=["cut", "empty", "no list", "short row", "no owner", "text", "nan", "no date"],
)
async def test_a_damaged_day_is_an_error(kube, day, text):
    await store(kube, "2026-12", {day: text})
    result = await run(kube, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"day '{day}' of BatchUsage 2026-12 in namespace {kube.name} is damaged" in result.stderr
    if day == "2026-12-31":
        assert len(await rows(kube, "--since", "2027-01")) == 3


def test_a_later_format_is_an_error():
    # Only a later release's CRD is sure to admit this object.
    body = {"metadata": {"name": "2027-01"}, "spec": {"format": 2, "hours": {}}}
    with pytest.raises(Problem, match=r"BatchUsage 2027-01 in namespace lab has format 2.*upgrade poolkeeper"):
        usage_sums.sum_usage({"lab": [body]}, ["owner"], date.min)


async def test_a_missing_crd_is_named(kube, monkeypatch):
    # Other tests need the CRD, so this one asks for a resource that has none.
    monkeypatch.setitem(names.PLURALS, names.USAGE_KIND, "absentusages")
    for flags in ((), ("-A",)):
        result = await run(kube, *flags)
        assert result.exit_code == 1 and "lacks the CRD" in result.stderr and "Helm chart" in result.stderr


async def test_all_namespaces_are_those_that_the_user_may_read(new_namespace, tmp_path, monkeypatch):
    own, in_context, unknown, closed = teams = [await new_namespace(f"team-{letter}") for letter in "abcd"]
    for team in teams:
        await store(team, usage.CURRENT, {"2027-01-01": ONE_ROW})
    user = await add_user(own, "user-a", tmp_path)
    config = yaml.safe_load(user.kubeconfig.read_text())
    context = config["contexts"][0]["context"]
    contexts = [{"name": team.name, "context": context | {"namespace": team.name}} for team in (in_context, closed)]
    (tmp_path / "more").write_text(yaml.safe_dump({"contexts": contexts}))

    for flags in ((), ("-A",)):
        result = await run(own, *flags, user=user)
        assert result.exit_code == 1 and "the RBAC verb list on batchusages.poolkeeper.dev" in result.stderr

    for team in (own, in_context, unknown):
        await allow(team, user, ["list"], USAGES)
    result = await run(own, "-A", "--json", user=user)
    only_row = {"namespace": own.name, "owner": "user-a", "coreHours": 1, "cost": 1, "saving": 1}
    assert json.loads(result.stdout) == [only_row]
    assert f"covers only namespace {own.name}." in result.stderr and "may not list namespaces" in result.stderr

    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("user-a", "absent", "more")))
    async with connect(own.name) as client:
        report = await client.usage(all_namespaces=True)
        assert [row.namespace for row in report.rows] == [own.name, in_context.name]
        assert f"may not read usage in namespaces default, {closed.name}." in report.gap

        await allow(own, user, ["list"], "namespaces", group="", cluster_wide=True)
        report = await client.usage(all_namespaces=True)
        assert [row.namespace for row in report.rows] == [own.name, in_context.name, unknown.name]
        assert report.gap.startswith(f"This covers only namespaces {own.name}, {in_context.name}, {unknown.name}.")

        await allow(closed, user, ["list"], USAGES, cluster_wide=True)
        report = await client.usage(all_namespaces=True)
        assert {team.name for team in teams} <= {row.namespace for row in report.rows} and report.gap is None
