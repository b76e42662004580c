"""Runs the commands of docs/sharing.md on an empty API server, with the chart's own roles and policies."""

import csv
import re

import pytest

from poolkeeper.sandbox.sandbox import open_sandbox
from tests.integration.test_manual import ROOT, blocks
from tests.support.chart import Release
from tests.support.cluster import JOB, QUOTA, Namespace, eventually
from tests.support.users import add_user


@pytest.mark.long
async def test_an_admin_gets_from_an_empty_cluster_to_three_teams_with_budgets(tmp_path, guard_report):
    install, make_teams, apply, submit, report = (text for language, text in blocks("sharing") if language == "sh")
    team, _ = (text for language, text in blocks("sharing") if language == "yaml")
    async with open_sandbox(tmp_path / "sandbox", crds=False) as sandbox:
        (tmp_path / "charts").symlink_to(ROOT / "charts")
        (tmp_path / "team.yaml").write_text(team)
        (tmp_path / "key.json").write_text(sandbox.google.key_json)
        genomics = Namespace(sandbox, "genomics")
        helm_folders = {f"HELM_{kind}_HOME": str(tmp_path / "helm") for kind in ("CACHE", "CONFIG", "DATA")}

        async def run(script, **env):
            env |= helm_folders | {"PATH": f"{ROOT}/.venv/bin:{genomics.env['PATH']}"}
            code, output = await genomics.run("sh", "-ec", f"cd {tmp_path}\n{script}", env=env)
            assert code == 0, output
            return output

        await run(install)
        release = Release(sandbox, Namespace(sandbox, "poolkeeper"))
        await eventually(release.serves_every_kind)
        await release.start_replica()
        try:
            await run(make_teams)
            await run(apply)
            # No sign-in here has groups, so the team's role goes to an account too.
            member = await add_user(genomics, "member", tmp_path)
            await run(f"kubectl set subject rolebinding run-jobs -n genomics --user {member.name}")
            await eventually(lambda: release.may(member.name, "create", JOB, "genomics"))
            output = await run(submit, KUBECONFIG=str(member.kubeconfig))
            assert "5000" in output
            cost = (await genomics.status(JOB, "hello"))["usage"]["cost"]
            await genomics.until(QUOTA, "team", lambda status: status["spent"] == pytest.approx(cost, rel=0.01))

            async def reported():
                output = await run(report)
                rows = list(csv.DictReader((tmp_path / "usage.csv").read_text().splitlines()))
                return member.name in output and [float(row["cost"]) for row in rows] == [pytest.approx(cost, abs=1e-3)]

            await eventually(reported)
            assert cost > 0
        finally:
            log = await release.stop_replicas()
        assert "Traceback" not in log
        # A bare 403 would also match the milliseconds of a line's time.
        assert not re.search(r"(?i)forbidden|(?<![\w,.:-])403\b", log)
