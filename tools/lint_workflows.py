"""Checks the GitHub workflows with actionlint, which it fetches once."""

import asyncio
import subprocess
import sys
from pathlib import Path

from poolkeeper.sandbox import programs

WORKFLOWS = Path(__file__).parents[1] / ".github/workflows"

if __name__ == "__main__":
    actionlint = asyncio.run(programs.install(("actionlint",), print)) / "actionlint"
    sys.exit(subprocess.run([actionlint, *WORKFLOWS.glob("*.yaml")], check=False).returncode)
