"""Cloud Logging's entries:list."""

import asyncio

import aiohttp

from tests.emulators.google_support import cloud_fixture, shared_cloud_fixture  # noqa: F401

LOGGED = {"job": {"logs_policy": {"destination": "CLOUD_LOGGING"}}}


async def list_entries(cloud, **request):
    url, body = f"{cloud.emulator.logging_endpoint}/v2/entries:list", {"resourceNames": ["projects/demo"], **request}
    cloud.credentials.before_request(None, "POST", url, headers := {})
    async with (
        aiohttp.ClientSession() as session,
        session.post(url, json=body, headers=headers, ssl=cloud.certificate.client_context()) as response,
    ):
        return await response.json()


def texts(page):
    return [entry.get("textPayload", entry.get("jsonPayload")) for entry in page.get("entries", [])]


async def test_lines_come_in_pages_of_which_some_are_empty(cloud):
    job = await cloud.run("""seq 49; echo '{"a": 1}'; echo; printf bad >&2""", task_count=2, **LOGGED)
    cloud.set(empty_log_pages=1)
    query = f'log_id("batch_task_logs") AND labels.task_id="{job.uid}-group0-1"'
    lines = [*map(str, range(1, 50)), {"a": 1}, "", "bad"]
    for order, expected in (("timestamp asc", lines), ("timestamp desc", lines[::-1])):
        pages = [await list_entries(cloud, filter=query, orderBy=order)]
        while token := pages[-1].get("nextPageToken"):
            pages.append(await list_entries(cloud, filter=query, orderBy=order, pageToken=token))
        assert list(map(texts, pages)) == [[], expected[:50], expected[50:]]
    assert [entry["severity"] for entry in pages[1]["entries"][:2]] == ["ERROR", "INFO"]
    for mistake in ({"pageToken": pages[0]["nextPageToken"]}, {"pageSize": 1001}, {"filter": "labels.task_id=("}):
        assert (await list_entries(cloud, **mistake))["error"]["code"] == 400


async def test_lines_lag_and_only_jobs_that_ask_for_it_have_any(cloud):
    await asyncio.gather(cloud.run("echo kept", **LOGGED), cloud.run("echo lost", id="unlogged"))
    assert texts(await list_entries(cloud)) == ["kept"]
    cloud.set(log_lag_seconds=1e8)
    assert await list_entries(cloud) == {}


async def test_a_project_has_sixty_calls_a_minute(cloud, monkeypatch):
    monkeypatch.setattr(cloud.emulator._emulator_state, "speedup", 1)
    answers = [await list_entries(cloud) for _ in range(61)]
    assert [answer.get("error", {}).get("code") for answer in answers] == [None] * 60 + [429]
    assert await list_entries(cloud, resourceNames=["projects/other"]) == {}
