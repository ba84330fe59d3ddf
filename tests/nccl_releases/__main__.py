"""Runs a job on releases of NVIDIA's libnccl, and compares what hangdoctor reads with the job's calls and RAS's reply.

python -m tests.nccl_releases            each release in layouts.toml, and the newest on the package index
python -m tests.nccl_releases 2.33.1     that one; if it has no row in layouts.toml, this prints the row to add
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from hangdoctor.observe.collectives.nccl.layout import known_layout, known_layouts, release_numbers
from tests.nccl_releases import comparing, learning, running
from tests.support import real_nccl
from tests.support.harness import Lab

_PACKAGE = "nvidia-nccl-cu12"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "hangdoctor-ci/nccl")


def _pip(*arguments):
    command, variables = [sys.executable, "-m", "pip", *arguments], os.environ | {"PIP_CONSTRAINT": os.devnull}
    return subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stdout


def _every_release():
    newest = re.search(r"\d+\.\d+\.\d+", _pip("index", "versions", _PACKAGE))[0]
    return sorted({newest, *(name for layout in known_layouts() for name in layout.releases)}, key=release_numbers)


def _library(folder, release):
    """Return the release's libnccl.so.2, which is all that is kept of its wheel."""
    if not (library := folder / "libnccl.so.2").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            _pip("download", "--no-deps", "--no-cache-dir", "--dest", temporary, f"{_PACKAGE}=={release}")
            with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
                Path(wheel.extract("nvidia/nccl/lib/libnccl.so.2", temporary)).rename(library)
    return library


def _check(release, cache):
    """Return the row that agrees, and whether it is new. Raise AssertionError where anything differs."""
    python = real_nccl.build_once(cache / release, _library(cache / release, release))
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(folder)
        try:
            real_nccl.equip(lab, python)
            pids = running.start(lab)
            (library,) = running.read(pids[0]).nccl.libraries.values()
            known = library.layout and known_layout(release, library.layout.size)
            row = known or learning.learn(pids[0], release)
            if not known:
                known_layouts().append(row)
            comparing.compare(lab, pids, release)
            return row, not known
        except AssertionError as error:
            raise AssertionError(f"{error}\n{lab.text()[-1000:]}") from None
        finally:
            lab.close()


def main():
    parser = argparse.ArgumentParser("python -m tests.nccl_releases", usage=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE")
    parser.add_argument("--cache", type=Path, default=_CACHE, help="for the libraries, of up to 450 MB each")
    arguments = parser.parse_args()
    failed = []
    for release in arguments.releases or _every_release():
        try:
            row, is_new = _check(release, arguments.cache.resolve())
        except AssertionError as error:
            print(f"{release}: DIFFERS: {error}", flush=True)
            failed.append(release)
            continue
        if is_new:
            print(f"{release}: agrees once layouts.toml has this row:\n\n{learning.as_toml(row)}", flush=True)
            failed.append(release)
        else:
            print(f"{release}: agrees, by the row for {', '.join(row.releases)}", flush=True)
    if failed:
        sys.exit(f"Not read in full: {' '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job under way is ended
    main()
