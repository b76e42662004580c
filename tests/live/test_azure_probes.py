"""Each probe tells the values of its switches apart, on the emulator."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from poolkeeper.sandbox.azure import AzureBehaviour, AzureEmulator
from poolkeeper.sandbox.unverified import switches
from poolkeeper.settings import Settings
from tests.emulators.azure_support import FOREVER, until
from tests.live import azure_probes
from tests.live.accounts import CloudAccount
from tests.live.probe import Undecided

SWITCHES = switches(AzureBehaviour)
SPEEDUP = 1000
# Without an engine no task runs in its image.
NEEDS_CONTAINERS = "admin_containers_run_as"


async def preempt_one_of_two(emulator):
    def has_listed_nodes_since(calls):
        return emulator.calls["list_nodes"] > calls

    await until(lambda: any(len(job.running) == 2 for job in emulator.jobs.values()))
    # The probe is watching the nodes once it lists them again.
    await until(partial(has_listed_nodes_since, emulator.calls["list_nodes"]))
    # A passing state is held until the probe has had a look, which on Azure it has time for.
    emulator.behaviour.transition_seconds = FOREVER
    emulator.preempt(count=1)
    if emulator.behaviour.preempts_through_unusable:
        await until(partial(has_listed_nodes_since, emulator.calls["list_nodes"] + 1))
    emulator.behaviour.transition_seconds = 15


async def ask(probe, folder, certificate, values, **extras):
    async with AzureEmulator(folder, certificate, SPEEDUP) as emulator:
        emulator.behaviour = AzureBehaviour(spot_core_quota=4, **values)
        settings = Settings(
            azure_batch_endpoint=emulator.endpoint, cloud_ca_file=certificate.cert_file, cloud_speedup=SPEEDUP
        )
        place = {"endpoint": "https://sandbox.westeurope.batch.azure.com", "vmSize": "Standard_D2ds_v5"}
        secret = {"accountName": emulator.account_name, "accountKey": emulator.account_key}
        account = CloudAccount("azure", place, secret, "Spot", **extras)
        async with asyncio.TaskGroup() as group:
            if probe is azure_probes.what_a_preemption_does and extras:
                group.create_task(preempt_one_of_two(emulator))
            found = await probe(SimpleNamespace(account=account, settings=settings, name="live-test", patience=60))
        assert not emulator.pools and not emulator.jobs
        return found


def test_every_switch_has_one_probe():
    assert sorted(switch for probe in azure_probes.PROBES for switch in probe.switches) == sorted(SWITCHES)


@pytest.mark.long
@pytest.mark.parametrize(
    ("probe", "turn"),
    [
        (probe, turn)
        for probe in azure_probes.PROBES
        for turn in range(max(len(SWITCHES[switch]) for switch in probe.switches))
    ],
)
async def test_a_probe_reports_what_the_service_does(tmp_path, certificate, probe, turn):
    values = {switch: SWITCHES[switch][turn] for switch in probe.switches}
    undecided = {NEEDS_CONTAINERS: Undecided("the task did not run in its image")} if NEEDS_CONTAINERS in values else {}
    assert await ask(probe, tmp_path, certificate, values, spot_vms=2, preemption_minutes=1) == values | undecided


@pytest.mark.parametrize(
    ("probe", "variable"),
    [
        (azure_probes.what_follows_a_quota_error, "LIVE_AZURE_SPOT_VMS"),
        (azure_probes.what_a_preemption_does, "LIVE_PREEMPTION_MINUTES"),
    ],
)
async def test_a_costly_probe_runs_only_when_asked_to(tmp_path, certificate, probe, variable):
    found = await ask(probe, tmp_path, certificate, {})
    assert all(variable in found[switch].why for switch in probe.switches)
