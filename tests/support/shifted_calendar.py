"""Runs a poolkeeper command whose calendar is ahead by the days in a file, so that a month can end at any moment.

Only the dates of usage and budgets move. The clock stays true, since it is compared with the API server's.
"""

import os
import runpy
from datetime import datetime, timedelta
from pathlib import Path

from poolkeeper.planning import usage_record

DAYS_FILE_VARIABLE = "CALENDAR_DAYS_FILE"


class _Shifted(datetime):
    @classmethod
    def fromtimestamp(cls, seconds, zone):
        days = float(Path(os.environ[DAYS_FILE_VARIABLE]).read_text())
        return datetime.fromtimestamp(seconds, zone) + timedelta(days=days)


if __name__ == "__main__":
    usage_record.datetime = _Shifted
    runpy.run_module("poolkeeper", run_name="__main__")
