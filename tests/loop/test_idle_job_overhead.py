"""Jobs that have ended, or that can't start, cost the operator next to nothing."""

import asyncio
import difflib

import pytest

from poolkeeper.controller.not_found import not_found
from tests.loop.test_dependencies import SHEET
from tests.loop.test_reruns import write
from tests.support.rig import Rig, on_virtual_time

HOUR = 3600


@pytest.mark.long
@on_virtual_time
async def test_a_job_that_has_ended_is_looked_at_ever_less_and_then_only_when_it_is_edited():
    async with Rig("google") as rig:
        write(rig, "sheet", csv="sample\nliver\nskin\n")
        rig.pool()
        job = rig.job(itemsFrom=SHEET)
        await rig.succeeded(job)
        rig.calls.clear()
        await asyncio.sleep(25 * HOUR)
        assert 10 < rig.calls["config_map_version"] < 200

        rig.calls.clear()
        write(rig, "sheet", csv="sample\nliver\nlung\n")
        await asyncio.sleep(HOUR)
        assert not rig.calls["config_map_version"] + rig.calls["read_config_map"]
        rig.edit(job, priority=1)
        await rig.shows(job, "SourceChanged", "SheetChanged", patience=60)


def test_a_mistyped_name_is_compared_with_few_of_the_names_that_exist(monkeypatch):
    compared, get_close_matches = [], difflib.get_close_matches

    def counting(name, candidates):
        compared.append(len(candidates))
        return get_close_matches(name, candidates)

    monkeypatch.setattr(difflib, "get_close_matches", counting)
    existing = {f"sample-{number}-trim" for number in range(400)} | {"alignment"}
    assert "did you mean alignment?" in not_found("ArrayJob", "alignmnet", existing)
    assert "did you mean alignment?" in not_found("ArrayJob", "ylignment", existing)
    assert max(compared) <= 12
