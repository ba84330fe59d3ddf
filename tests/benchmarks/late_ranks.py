"""Whether a plain attach names the late rank and its line: `python -m tests.benchmarks.late_ranks [NAME...]`.

The jobs on NCCL run on the stand-in GPU, and need TEST_CUDA_PYTHON. Exits with 1 if any wrong rank is named.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.benchmarks import late_jobs
from tests.benchmarks.measuring import scratch_lab
from tests.support import cuda_torch
from tests.support.harness import build_standin, wait_for

SOURCE = Path(late_jobs.__file__)


def grade(wanted, verdict):
    culprit, lateness = verdict["culprit"], verdict["lateness"]
    named = {*(lateness["ranks"] if lateness else ()), culprit["rank"]} - {None}
    if named - set(wanted.late):
        return "wrong rank"
    if named != set(wanted.late) or verdict["state"] != ("slow" if wanted.late else "progressing"):
        return "missed"
    lines = SOURCE.read_text().splitlines()
    is_on_the_line = culprit["line"] and lines[culprit["line"] - 1].endswith("# late")
    return "right" if is_on_the_line or not wanted.late else "right rank, other line"


def judge(name, standins, keep):
    wanted = late_jobs.WANTED[name]
    with scratch_lab() as lab:
        python = sys.executable
        if wanted.backend == "nccl":
            python, driver = cuda_torch.PYTHON, standins / "driver"
            if not driver.exists():
                driver.mkdir()
                build_standin(driver)
            cuda_torch.equip(lab, cuda_torch.build_once(standins), driver)
        job = lab.start(python, shutil.copy(SOURCE, lab.folder), name)
        wait_for(lambda: len(list(lab.folder.glob("ready.*"))) == wanted.size, lab.text, limit_s=300)
        verdict = lab.verdict("attach", job.pid, "--output", "bundle.zip")
        if keep:
            shutil.copy(lab.folder / "bundle.zip", keep / f"{name}.zip")
    result = grade(wanted, verdict)
    print(f"{result:22} {wanted.backend} {name}: {verdict['state']}: {verdict['summary']}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these jobs")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each bundle here")
    options = parser.parse_args()
    runnable = [name for name, job in late_jobs.WANTED.items() if job.backend == "gloo" or not cuda_torch.missing()]
    with tempfile.TemporaryDirectory() as standins:
        results = Counter(judge(name, Path(standins), options.keep) for name in options.names or runnable)
    print(dict(results))
    return int(results["wrong rank"] > 0)


if __name__ == "__main__":
    sys.exit(main())
