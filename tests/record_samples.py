"""Adds bundles of real jobs to sample_dumps/: `python -m tests.record_samples locks.two_locks ...`.

A sample that a release has shipped is never recorded again, since it proves that old bundles still open.
"""

import json
import sys
import tempfile
from pathlib import Path

import hangdoctor
from hangdoctor.redact.texts import rewritten
from tests.support import scenarios
from tests.support.harness import JOBS, ROOT, Lab, build_standin

SAMPLES = ROOT / "sample_dumps"


def with_plain_folders(capture, folder):
    folders = {str(JOBS): "/srv/job", folder: "/srv/run", sys.prefix: "/opt/venv", sys.base_prefix: "/usr/local"}

    def rewrite(text):
        for own, plain in folders.items():
            text = text.replace(own, plain)
        return text

    return rewritten(capture, rewrite)


def record(name, into):
    module, _, function = name.partition(".")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(folder)
        if module == "gpus":
            lab.use_standin(build_standin(Path(folder)))
        try:
            verdict = lab.attach(scenarios.start(lab, name), window=3)
            capture = with_plain_folders(hangdoctor.load(lab.folder / verdict["bundle"]), folder)
        finally:
            lab.close()
    stem = f"{'standin-gpu' if module == 'gpus' else module}-{function}".replace("_", "-")
    path = hangdoctor.save(capture, into / f"{stem}.zip", anonymize=True)
    path.chmod(0o644)
    print(path.name, json.dumps([verdict["state"], verdict["cause"]]))


if __name__ == "__main__":
    for each in sys.argv[1:]:
        record(each, SAMPLES)
