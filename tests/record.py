"""Runs scenarios of tests/jobs under the real command, and keeps their captures for the unit tests to replay.

python -m tests.record                      those that have no recording yet
python -m tests.record locks.two_locks      that one again; 'locks.*' and '*' work too
python -m tests.record --verdicts           runs nothing: accepts the verdicts that the recordings now give
python -m tests.record --sample NAME        adds a default bundle to sample_dumps/, of a stall of two minutes
"""

import argparse
import atexit
import fnmatch
import functools
import json
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

import hangdoctor
from hangdoctor.redact.texts import rewritten
from tests.support import cuda_torch, real_nccl, recordings, scenarios
from tests.support.harness import JOBS, ROOT, Lab, build_standin, members

SAMPLE_AGE_S = 120


def without_this_machine(capture, folder):
    """Plain folders in place of this machine's. Hosts, users and addresses are left to `anonymize`."""
    plain = {JOBS: "/srv/job", folder: "/srv/run", sys.prefix: "/opt/venv", sys.base_prefix: "/usr/local"}
    plain |= {Path(cuda_torch.PYTHON).parents[1]: "/opt/venv"} if cuda_torch.PYTHON else {}
    plain |= {Path(scenarios.FRAMEWORKS_PYTHON).parents[1]: "/opt/venv"} if scenarios.FRAMEWORKS_PYTHON else {}
    plain = {ROOT: "/srv/hangdoctor", Path.home(): "/home/user"} | plain
    plain = {str(own): new for own, new in plain.items() if str(own) not in ("/", "/usr")}
    own = re.compile(rf"(?<![\w.-])(?:{'|'.join(map(re.escape, sorted(plain, key=len, reverse=True)))})(?![\w.-])")
    # `anonymize` leaves a short or common host name alone where it stands in a text.
    host = re.compile(rf"(?<![\w.-]){re.escape(socket.gethostname())}(?=:\d+:\d+|$)")
    snapshots = tuple(replace(each, machine=replace(each.machine, addresses=())) for each in capture.snapshots)
    return rewritten(
        replace(capture, snapshots=snapshots),
        lambda text: host.sub("host-1", own.sub(lambda found: plain[found[0]], text)),
    )


def attach_as_a_user_does(lab, name):
    process = scenarios.start(lab, name)
    time.sleep(SAMPLE_AGE_S)
    return lab.verdict("attach", process.pid, "--full", "-o", "bundle.zip")


@functools.cache
def _libnccl_cache():
    """Return a folder for the run's one build, which takes longer than a scenario."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def record(name, as_sample):
    """Raises AssertionError, and keeps nothing, unless what would be kept gives the scenario's verdict."""
    assert scenarios.can_run(name), "it needs TEST_FRAMEWORKS_PYTHON: see tests/jobs/install.sh"
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(folder)
        if scenarios.needs_gpu(name):
            lab.use_standin(build_standin(lab.folder))
        elif scenarios.needs_standin_nccl(name):
            assert not cuda_torch.missing(), cuda_torch.missing()
            cuda_torch.equip(lab, cuda_torch.build_once(lab.folder), build_standin(lab.folder))
        elif scenarios.needs_libnccl(name):
            assert not real_nccl.missing(), real_nccl.missing()
            python = real_nccl.build_once(_libnccl_cache(), with_torch=scenarios.needs_torch(name))
            real_nccl.equip(lab, python, build_standin(lab.folder))
        try:
            live = attach_as_a_user_does(lab, name) if as_sample else scenarios.attach(lab, name)
        finally:
            lab.close()
        capture = without_this_machine(hangdoctor.load(lab.folder / live["bundle"]), folder)
        bundle = hangdoctor.save(capture, lab.folder / "anonymous.zip", anonymize=True, full=True)
        capture, inside = hangdoctor.load(bundle), members(bundle)
        # The checks need the source's comments, which a sample, as a default bundle, does not have.
        kept = hangdoctor.save(capture, lab.folder / "default.zip") if as_sample else bundle
        kept_verdict, data = json.loads(members(kept)["verdict.json"]), kept.read_bytes()

    verdict = json.loads(inside["verdict.json"])
    scenarios.check(name, capture, verdict, inside["report.md"])
    changed = [key for key in recordings.CONTRACT if key != "culprit" and kept_verdict[key] != live[key]]
    assert not changed, f"making it anonymous changed {changed}"
    if as_sample:
        # One that a release has shipped is never replaced, since it proves that old bundles still open.
        stem = (
            name.replace("gpus.", "standin-gpu.").replace("ddp.", "standin-nccl.").replace(".", "-").replace("_", "-")
        )
        with open(recordings.SAMPLES / f"{stem}-after-{SAMPLE_AGE_S}-s.zip", "xb") as file:
            file.write(data)
    else:
        recordings.write(name, capture)
    return recordings.gist(capture)


def record_all(names, as_sample, workers):
    """Returns the names that were refused."""
    verdicts, refused = recordings.read_verdicts(), []
    pool = ThreadPoolExecutor(workers)
    try:
        for name, result in [(name, pool.submit(record, name, as_sample)) for name in names]:
            try:
                verdicts[name] = result.result()
            except (AssertionError, FileExistsError) as error:
                refused.append(name)
                print(f"{name}: REFUSED: {str(error).partition('<details>')[0]}", flush=True)
                continue
            print(f"{name}: {verdicts[name]['state']}, {verdicts[name]['cause']}", flush=True)
            if not as_sample:
                recordings.write_verdicts(verdicts)
    finally:
        pool.shutdown(cancel_futures=True)
    return refused


def main():
    parser = argparse.ArgumentParser("python -m tests.record", usage=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("-n", "--workers", type=int, default=1, help="how many jobs run at once")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sample", action="store_true")
    mode.add_argument("--verdicts", action="store_true")
    arguments = parser.parse_args()

    if arguments.verdicts:
        recordings.write_verdicts({name: recordings.gist_of(name) for name in recordings.names()})
        return
    if arguments.sample and not arguments.names:
        parser.error("--sample needs a name")
    names = [] if arguments.names else [name for name in scenarios.EXPECTED if not recordings.path(name).exists()]
    for pattern in arguments.names:
        names += fnmatch.filter(scenarios.EXPECTED, pattern) or parser.error(f"no scenario is called {pattern}")
    if refused := record_all(dict.fromkeys(names), arguments.sample, arguments.workers):
        sys.exit(f"Not recorded: {' '.join(refused)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs under way are ended
    main()
