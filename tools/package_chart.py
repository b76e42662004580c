"""Packages the Helm chart into the given folder, with the Helm that the tests use."""

import asyncio
import subprocess
import sys
from pathlib import Path

from poolkeeper.sandbox import programs

CHART = Path(__file__).parents[1] / "charts/poolkeeper"

if __name__ == "__main__":
    helm = asyncio.run(programs.install(programs.CONTROL_PLANE, print)) / "helm"
    subprocess.run([helm, "package", CHART, "--destination", sys.argv[1]], check=True)
