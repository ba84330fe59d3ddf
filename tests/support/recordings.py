"""Captures of real jobs: a recording of each scenario, and the bundles in sample_dumps/."""

import functools
import gzip
import json

import msgspec

import hangdoctor
from hangdoctor.analysis.pipeline import analyse
from hangdoctor.bundle import archive
from hangdoctor.report.verdict import verdict_of
from tests.support.harness import ROOT
from tests.support.thorough import sampled

FOLDER = ROOT / "tests/unit/recordings"
VERDICTS = FOLDER / "verdicts.json"
SAMPLES = ROOT / "sample_dumps"
CONTRACT = ("state", "proven", "certificate", "waits_in", "cause", "confidence", "culprit")


def path(name):
    return FOLDER / f"{name}.json.gz"


def names():
    return sorted(each.name.removesuffix(".json.gz") for each in FOLDER.glob("*.json.gz"))


def sample_names():
    return sorted(each.name for each in SAMPLES.glob("*.zip"))


@functools.cache
def load(name):
    """A scenario's recording, by a name such as locks.two_locks, or a sample, such as locks-two-locks.zip."""
    if name.endswith(".zip"):
        return archive.unpack(name, (SAMPLES / name).read_bytes())
    return archive.decode_capture(name, gzip.decompress(path(name).read_bytes()))


def write(name, capture):
    path(name).write_bytes(gzip.compress(msgspec.json.encode(capture), mtime=0))


def _gist(verdict):
    return {key: msgspec.to_builtins(getattr(verdict, key)) for key in CONTRACT}


def gist(capture):
    """The keys of its verdict that do not depend on wording."""
    return _gist(hangdoctor.diagnose(capture))


@functools.cache
def analysis_of(name):
    return analyse(load(name))


@functools.cache
def _gist_of(name):
    return json.dumps(_gist(verdict_of(analysis_of(name))))


def gist_of(name):
    """Worked out once. The caller gets a copy of its own."""
    return json.loads(_gist_of(name))


def read_verdicts():
    return json.loads(VERDICTS.read_text()) if VERDICTS.exists() else {}


def write_verdicts(verdicts):
    """One line for each, so that a diff shows which have changed."""
    lines = (f"{json.dumps(name)}: {json.dumps(verdicts[name])}" for name in sorted(verdicts))
    VERDICTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


RECORDINGS_TO_TRY = sampled(names(), 12)
