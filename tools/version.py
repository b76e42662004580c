"""Prints the one version of the package, the chart and the image, which is kept in pyproject.toml."""

import tomllib
from pathlib import Path

VERSION: str = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["version"]

if __name__ == "__main__":
    print(VERSION)
