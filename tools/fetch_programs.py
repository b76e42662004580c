"""Downloads the programs that the tests run."""

import asyncio
import sys

from poolkeeper.sandbox import programs

if __name__ == "__main__":
    try:
        for packages in (programs.CONTROL_PLANE, programs.PROMETHEUS):
            asyncio.run(programs.install(packages, print))
    except programs.SandboxError as error:
        sys.exit(str(error))
