"""How attach starts: its arguments are parsed in a child, and its workers are forked after the imports."""

import json
import os
import signal
import sys

import psutil
import pytest

from hangdoctor.system import procfs
from tests.support.harness import HANGDOCTOR, wait_for

_BOTH_PARSERS = """import json, sys
from hangdoctor.cli.early_parser import EarlyParser
early = EarlyParser(sys.argv[1:]).request()
assert "typer" not in sys.modules
from hangdoctor.cli.commands import app
app(["attach", *sys.argv[1:]], obj=lambda usual: print(json.dumps([early._asdict(), usual._asdict()])))
"""
_EVERY_OPTION = (
    "7 8 --timeout=5m --window 2 --deadline 9 -o out --json --markdown --all --explain --locals --rules a --rules b "
    "--pause --ask-nccl --full --anonymize --no-logs --no-source --slurm 3 --hosts h --hostfile f --match m --via v "
    "--pods p --namespace n --container c --context x --debug-image i --remote-command r"
)


@pytest.fixture
def sleeper(lab):
    return lab.script("import threading\nready()\nthreading.Event().wait()")


def test_the_early_parser_gives_what_the_usual_one_does(desk):
    """Nothing is carried out: the requests are only printed."""
    parsers = desk.start(sys.executable, "-c", _BOTH_PARSERS, *_EVERY_OPTION.split())
    assert parsers.wait() == 0, desk.text()
    early, usual = json.loads(desk.text())
    assert early == usual
    assert all(early.values())
    assert (early["pids"], early["window"], early["rules"], early["context"]) == ([7, 8], 2.0, ["a", "b"], "x")


def test_help_and_usage_errors_are_printed_once(desk):
    asked, wrong = desk.run("attach", "-h"), desk.run("attach", "--no-such-option")
    assert (asked.returncode, asked.stdout.count("Usage: hangdoctor attach"), asked.stderr) == (0, 1, "")
    assert (wrong.returncode, wrong.stderr.count("--no-such-option"), wrong.stdout) == (2, 1, "")


def test_a_worker_keeps_nothing_of_the_caller(lab, sleeper):
    """A worker may outlive hangdoctor in the kernel, and ssh or srun would then wait for a pipe that it holds."""
    unused, inherited = os.pipe()
    attach = lab.start(HANGDOCTOR, "attach", sleeper.pid, "--window", 60, log="attach.log", pass_fds=[inherited])
    callers = {os.readlink(f"/proc/{attach.pid}/fd/{fd}") for fd in (0, 1, inherited)}
    os.close(unused)
    os.close(inherited)

    def worker(name):
        children = (stat for stat in procfs.Table().stats.values() if stat.parent == attach.pid)
        return next((psutil.Process(child.pid) for child in children if child.name == name), None)

    writer = wait_for(lambda: worker("hangdoctor-save"), "the writer")
    reader = wait_for(lambda: worker("hangdoctor-read"), "a reader")
    assert callers.isdisjoint([*procfs.open_paths(writer.pid), *procfs.open_paths(reader.pid)])
    assert procfs.read(f"/proc/{reader.pid}/oom_score_adj") == procfs.read(f"/proc/{attach.pid}/oom_score_adj")
    assert (os.getsid(reader.pid), reader.cwd(), writer.cwd()) == (reader.pid, "/", str(lab.folder.resolve()))


def test_attach_works_where_sigchld_is_ignored(lab, sleeper):
    """The kernel then collects each child itself. Some supervisors leave that setting to what they start."""
    verdict = lab.attach(sleeper, window=0, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
    assert [link["line"] for link in verdict["chain"]] == [4]
    assert os.path.exists(lab.folder / verdict["bundle"])
