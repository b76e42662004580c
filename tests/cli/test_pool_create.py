import base64
import json

import click
import pytest
import yaml
from click.testing import CliRunner

from poolkeeper.cli import pool_spec
from poolkeeper.cli.main import main

KEY = base64.b64encode(b"k" * 64).decode()
GOOGLE = "--google my-project --region europe-west4 --storage gs://my-bucket/work/"
AZURE = "--azure Lab.westeurope.batch.azure.com --storage https://store.blob.core.windows.net/work"


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_text(f'\N{BYTE ORDER MARK}"{KEY}"\r\n')
    (tmp_path / "principal").write_text(json.dumps({"appId": "app", "password": "hunter2", "tenant": "lab"}))
    return lambda flags: CliRunner().invoke(main, ["pool", "create", "lab", "--dry-run", *flags.split()])


def test_a_cloud_pool_is_small_and_on_spot_with_a_fallback_for_deadlines(create):
    assert yaml.safe_load(create(GOOGLE).stdout)["spec"] == {
        "google": {"project": "my-project", "region": "europe-west4", "machineType": "n2-standard-4"},
        "storage": {"url": "gs://my-bucket/work"},
        "maxNodes": 4,
        "capacity": "Spot",
        "spot": {"fallback": "ForDeadlines", "maxDedicatedNodes": 4},
    }


@pytest.mark.parametrize(("file", "keys"), [("key", "accountName, accountKey"), ("principal", "tenantId, clientId")])
def test_a_dry_run_names_the_secrets_and_prints_no_key(create, file, keys):
    result = create(f"{AZURE} --key-file {file} --storage-key-file key --dedicated")
    spec = yaml.safe_load(result.stdout)["spec"]
    assert spec["azure"]["endpoint"] == "https://lab.westeurope.batch.azure.com"
    assert (spec["storage"]["credentialsSecret"], spec["capacity"]) == ("lab-storage", "Dedicated")
    assert f"Secret lab-credentials would be made too, with {keys}" in result.stderr
    assert KEY not in result.output and "hunter2" not in result.output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "choose one of"),
        ("--local --kubernetes", "choose one of"),
        ("--google my-project --region europe-west4", "add --storage gs://"),
        (GOOGLE.replace("west4", "west4-a"), "give its region, europe-west4"),
        (f"{GOOGLE} --key-file principal", "must be service_account"),
        (f"{GOOGLE} --prices 0.2,0.05", "spot price first"),
        (f"{GOOGLE} --key-file hunter2", "can't read a key file"),
        (AZURE, "az storage account keys list --account-name store"),
        (f"{AZURE}?sig=hunter2", "write --storage as"),
        (f"{AZURE} --storage-key-file principal", "neither a storage account's key"),
        ("--local --spot", "--spot is for azure and google pools"),
    ],
)
def test_mistakes_get_their_cause(create, flags, cause):
    result = create(flags)
    assert result.exit_code and cause in result.stderr and "hunter2" not in result.output


@pytest.mark.parametrize(("dedicated", "max_nodes", "expected"), [(4, 8, 8), (2, 8, None), (2, 1, 1)])
def test_the_limit_on_dedicated_nodes_follows_max_nodes_unless_it_was_lower(dedicated, max_nodes, expected):
    spec = {"google": {"project": "p", "region": "r", "machineType": "m"}, "maxNodes": 4}
    spec["spot"] = {"fallback": "WhenShort", "maxDedicatedNodes": dedicated}
    flags = {option.name: None for option in main.get_command(None, "pool").commands["set"].params}
    patch = pool_spec.changes("lab", spec, flags | {"max_nodes": max_nodes}).spec
    assert patch.get("spot", {}).get("maxDedicatedNodes") == expected


def test_a_new_machine_takes_neither_the_old_one_s_prices_nor_its_size():
    spec = {"google": {"project": "p", "region": "r", "machineType": "small"}, "maxNodes": 4}
    spec |= {"node": {"cpu": 4}, "prices": {"spot": 1, "dedicated": 2}}
    flags = {option.name: None for option in main.get_command(None, "pool").commands["set"].params}
    with pytest.raises(click.UsageError, match="old machine"):
        pool_spec.changes("lab", spec, flags | {"machine_type": "large"})
    patch = pool_spec.changes("lab", spec, flags | {"machine_type": "large", "prices": ""}).spec
    assert patch == {"google": {"machineType": "large"}, "node": None, "prices": None}
