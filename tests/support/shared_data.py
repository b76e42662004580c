"""Other people's data, read in place where a checkout has it beside it."""

from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
DATA = REPOSITORY.parent / "shared" / "data"


def shared_data(name):
    path = DATA / name
    if not path.exists():
        pytest.skip(f"third-party data {name} is not beside this checkout", allow_module_level=True)
    return path
