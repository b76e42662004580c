import pytest

from poolkeeper.api import crd
from tests.support.shared_data import REPOSITORY
from tools.generate import generated_files


@pytest.mark.parametrize("name", generated_files())
def test_generated_file_is_current(name):
    assert (REPOSITORY / name).read_text() == generated_files()[name], "run: make generate"


def undescribed(schema, path):
    for name, field in schema.get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field.get("items", field), f"{path}.{name}")


@pytest.mark.parametrize("definition", crd.definitions(), ids=lambda definition: definition["metadata"]["name"])
def test_every_field_is_described(definition):
    parts = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    for part in ("spec", *parts.keys() & {"status"}):
        assert list(undescribed(parts[part], part)) == []
