"""Reading the clouds' price lists, with real rows where the checkout has them beside it."""

import json
from datetime import UTC, datetime

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.azure import prices as azure
from poolkeeper.backends.google import machines, skus
from poolkeeper.backends.google.skus import Sku
from tests.support.shared_data import shared_data

NOW = datetime(2022, 1, 1, tzinfo=UTC).timestamp()
GIB = 2**30


@pytest.fixture
def azure_rows():
    return json.loads(shared_data("prices/azure-retail-francecentral.json").read_text())


def google_skus(region):
    listed = json.loads(shared_data("prices/google-skus.json").read_text())
    return [sku for row in listed["skus"] if (sku := Sku.of(row, region))]


@pytest.mark.parametrize(
    ("size", "is_windows", "expected"),
    [
        ("Standard_D8ds_v5", False, (0.2112, 0.528)),
        ("standard_d8ds_v5", False, (0.2112, 0.528)),
        ("Standard_D8s_v4", False, (0.076429, 0.448)),
        ("Standard_F8s_v2", True, (0.24318, 0.772)),
        ("Standard_H100", False, None),
    ],
)
def test_azure_s_price_is_that_of_the_one_right_row(azure_rows, size, is_windows, expected):
    assert azure.node_prices(azure_rows, size, is_windows, NOW) == expected


def test_azure_s_free_hours_and_future_prices_are_not_taken(azure_rows):
    spot, dedicated = azure.node_prices(azure_rows, "Standard_B1s", False, NOW)
    assert spot is None and dedicated > 0
    later = [row | {"effectiveStartDate": "2030-01-01T00:00:00Z", "retailPrice": 9} for row in azure_rows]
    assert azure.node_prices(azure_rows + later, "Standard_D8ds_v5", False, NOW) == (0.2112, 0.528)


def google_prices(listed, machine_type, gpu_type=None):
    machine = machines.named(machine_type) or machines.named("n2-standard-4")
    return skus.node_prices(listed, machine_type, machine._replace(gpu=2) if gpu_type else machine, gpu_type)


def test_google_s_machine_is_its_cores_memory_and_gpus():
    spot, dedicated = google_prices(google_skus("us-central1"), "a2-highgpu-1g")
    assert spot is None and dedicated == pytest.approx(3.673385)
    with pytest.raises(Problem, match="lists no price"):
        google_prices(google_skus("europe-west4"), "a2-highgpu-1g")


def made_up(words, core, gib):
    parts = ((f"{words} Core running in Here", core), (f"{words} Ram running in Here", gib / GIB))
    spot = [Sku(f"Spot Preemptible {description}", True, price / 4) for description, price in parts]
    return [Sku(description, False, price) for description, price in parts] + spot


LISTED = [
    *made_up("N2 Instance", 1, 0.5),
    *made_up("N2D AMD Instance", 2, 0.5),
    *made_up("N2 Custom Instance", 3, 0.5),
    *made_up("N2 Sole Tenancy Instance", 90, 90),
    *made_up("N1 Predefined Instance", 4, 4),
    *made_up("Compute optimized", 5, 0.5),
    *made_up("C3 Instance", 6, 0.5),
    Sku("E2 Instance Core running in Here", False, 1),
    Sku("Nvidia Tesla T4 GPU running in Here", False, 100),
    Sku("Nvidia Tesla T4 GPU attached to Spot Preemptible VMs running in Here", True, 25),
]


@pytest.mark.parametrize(
    ("machine_type", "gpu_type", "dedicated"),
    [
        ("n2-standard-4", None, 12),
        ("n2d-standard-4", None, 16),
        ("n2-custom-4-8192", None, 16),
        ("c2-standard-4", None, 28),
        ("n1-standard-4", "nvidia-tesla-t4", 276),
    ],
)
def test_google_s_families_are_told_apart(machine_type, gpu_type, dedicated):
    assert google_prices(LISTED, machine_type, gpu_type) == pytest.approx((dedicated / 4, dedicated))


@pytest.mark.parametrize(
    ("machine_type", "gpu_type"),
    [("e2-standard-4", None), ("c3-standard-4-lssd", None), ("n1-standard-4", "nvidia-tesla-v100")],
)
def test_a_part_without_a_price_is_never_free(machine_type, gpu_type):
    with pytest.raises(Problem):
        google_prices(LISTED, machine_type, gpu_type)
