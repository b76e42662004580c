"""How long the launcher takes to publish a task's results into a folder, beside the launcher of another commit.

python -m benchmarks.publishing --against COMMIT
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from poolkeeper.jobs import launcher

# Folders, files in each, bytes in each file, and repeats.
SHAPES = {
    "1 small file": (1, 1, 1000, 101),
    "10 small files": (1, 10, 1000, 41),
    "1,000 files in one folder": (1, 1000, 1000, 5),
    "300 folders of one file": (300, 1, 1000, 5),
    "1 file of 512 MiB": (1, 1, 512 << 20, 10),
}


def script_of(commit, folder):
    archive = subprocess.run(["git", "archive", commit, "operator"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    code = "from poolkeeper.jobs.launcher import SCRIPT; print(SCRIPT)"
    return subprocess.check_output([sys.executable, "-c", code], cwd=Path(folder, "operator"), text=True)


def make_results(folder, folders, files, size):
    for number in range(folders):
        parent = folder / str(number) if folders > 1 else folder
        parent.mkdir(parents=True)
        for name in range(files):
            (parent / f"{name}.out").write_bytes(bytes(size))


def publish(script, results, storage):
    """Seconds for the whole launcher, around a command that does nothing."""
    env = {"PATH": os.environ["PATH"], "TASK_INDEX": "0", "TASK_COUNT": "1", "TASK_OUTPUT": str(results)}
    env |= {f"POOLKEEPER_{name}": "1" for name in ("OUTPUTS", "STAGE", "OWN_OUTPUT", "SUPERVISED")}
    env["POOLKEEPER_STORAGE"] = str(storage)
    began = time.perf_counter()
    subprocess.run(["sh", "-c", script, "poolkeeper", "true"], env=env, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", required=True)
    with tempfile.TemporaryDirectory() as folder:
        scripts = (script_of(parser.parse_args().against, folder), launcher.SCRIPT)
        print("| Results | First publish: then, now, ratio | Redone: then, now, ratio |\n|---|---|---|")
        for title, (*shape, repeats) in SHAPES.items():
            results, storage = Path(folder, "results"), Path(folder, "storage")
            make_results(results, *shape)
            times = {(is_redone, script): [] for is_redone in (False, True) for script in scripts}
            for repeat in range(repeats):
                for script in scripts[:: 1 if repeat % 2 else -1]:
                    storage.mkdir()
                    for is_redone in (False, True):
                        times[is_redone, script].append(publish(script, results, storage))
                    shutil.rmtree(storage)
            shutil.rmtree(results)
            pairs = ([statistics.median(times[is_redone, each]) for each in scripts] for is_redone in (False, True))
            cells = (f"{then * 1000:.0f} ms, {now * 1000:.0f} ms, {now / then:.2f}" for then, now in pairs)
            print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
