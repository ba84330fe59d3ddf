"""What the README and docs/ tell people to type works."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from hangdoctor import __version__
from tests.support import needs, scenarios
from tests.support.harness import HANGDOCTOR, ROOT
from tests.support.manual import PAGES, README, blocks
from tests.support.pythons import find_python

COMMANDS = ["attach", "analyze", "scan", "watch", "run", "check", "demo"]


def shell(lab, script, folder=None, **variables):
    options = {
        "cwd": folder or lab.folder,
        "env": lab.env | variables,
        "capture_output": True,
        "text": True,
        "timeout": 600,
    }
    return subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL, **options)


@pytest.fixture
def clone(desk):
    """The working tree, as a repository of its own."""
    copy = desk.folder / "clone"
    shutil.copytree(ROOT / "hangdoctor", copy / "hangdoctor", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "bin", copy / "bin")
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    assert (
        shell(
            desk, "git init -q; git add .; git -c user.name=t -c user.email=t@localhost commit -qm t", copy
        ).returncode
        == 0
    )
    return copy


@needs.programs("git")
def test_the_readmes_install_runs_the_demo(desk, clone):
    """On the oldest Python that is supported. pip builds a wheel, and the demo runs from that."""
    path = f"{os.path.dirname(find_python('3.10'))}:/usr/bin:/bin"
    done = shell(desk, blocks(README, "sh")[0].partition("\n")[0], clone, PATH=path)
    assert done.returncode == 0 and "DEADLOCKED" in done.stdout, done.stderr


@needs.programs("git")
def test_installed_from_a_git_url_on_the_newest_python(desk, clone):
    """conda-forge's, as a rule, which is built for an old glibc and lacks parts of `os`."""
    install = f"{find_python('3.15')} -m venv env && env/bin/pip install -q git+{clone.as_uri()}"
    done = shell(desk, f"{install} && rm -rf clone && env/bin/hangdoctor demo")
    assert done.returncode == 0 and "DEADLOCKED" in done.stdout and "Read 1 of 1" in done.stdout, done
    done = shell(desk, "env/bin/hangdoctor run --timeout 600 -- echo trained")
    assert (done.returncode, done.stdout, done.stderr) == (0, "trained\n", "")


@needs.time
def test_the_readmes_other_commands(lab):
    job = scenarios.start(lab, "locks.two_locks")
    (lab.folder / "sample_dumps").symlink_to(ROOT / "sample_dumps")
    lab.write("print('trained')")
    lines = [line for block in blocks(README, "sh") for line in block.splitlines() if line.startswith("hangdoctor")]
    statuses = {"attach": 3, "analyze": 3, "run": 0, "scan": 0}
    for line in (each for each in lines if not re.search("--slurm|--pods", each)):
        done = shell(lab, line.replace("PID", str(job.pid)), PATH=f"{os.path.dirname(HANGDOCTOR)}:/usr/bin:/bin")
        assert done.returncode == statuses[line.split()[1]] and done.stdout, (line, done.stderr)
    assert {line.split()[1] for line in lines} == statuses.keys()


def test_the_readmes_report_is_what_its_bundle_gives(desk):
    bundle = re.search(r"sample_dumps/[\w-]+\.zip", README)[0]
    assert blocks(README, "text")[0] == desk.run("analyze", ROOT / bundle).stdout


@needs.programs("systemd-analyze")
def test_systemd_accepts_the_unit_and_its_command_watches(gpu_lab):
    (unit,) = blocks((ROOT / "docs/watchdog.md").read_text(), "ini")
    unit = unit.replace("/opt/hangdoctor/bin/hangdoctor", HANGDOCTOR)
    (gpu_lab.folder / "hangdoctor.service").write_text(unit)
    done = shell(gpu_lab, "systemd-analyze verify ./hangdoctor.service")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    job = scenarios.start(gpu_lab, "gpus.endless_kernel")
    command = re.search("ExecStart=(.*)", unit)[1].replace("/var/lib/hangdoctor", "state")
    gpu_lab.start(*command.split(), log="watch.log")
    gpu_lab.wait_for_text(f"watching pid {job.pid}", "watch.log")


@needs.programs("git")
def test_installed_with_no_environment_of_its_own(desk, clone):
    """As with `pip install --user`, whose scripts do not lie beside their interpreter."""
    install = f"{sys.executable} -m pip install -q --no-deps --ignore-installed --prefix prefix ./clone"
    done = shell(desk, f"{install} && PYTHONHOME=/no/such/python prefix/bin/hangdoctor --version")
    assert done.stdout == f"hangdoctor {__version__}\n", done.stderr


def test_the_python_example(lab):
    job = scenarios.start(lab, "locks.two_locks")
    lab.start(
        sys.executable,
        "-c",
        f"pid = {job.pid}\n" + blocks((ROOT / "docs/python.md").read_text(), "python")[0],
        log="out",
    ).wait()
    assert lab.text("out").startswith("hung lock_cycle") and len(lab.bundles("hangs")) == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_the_manual_has_every_option(desk, command):
    text, manual = desk.run(command, "--help").stdout, "".join(page.read_text() for page in PAGES)
    assert re.search(rf"Example: (sudo )?hangdoctor {command}", text)
    options = set(re.findall(r"--[a-z-]+", text.partition("Options:")[2]))
    assert [each for each in options - {"--help", "--output"} if each not in manual] == []
    typed = "".join(blocks(manual, "(?:sh|ini)")).replace("\\\n", "")
    for line in re.findall(rf"(?m)hangdoctor {command} ([^`#\n]*)", typed):
        assert {
            word
            for word in shlex.split(line.partition(" -- ")[0] if command == "run" else line)
            if word.startswith("--")
        } <= options


def test_version_and_completion(desk):
    assert desk.run("--version").stdout == f"hangdoctor {__version__}\n"
    asking = {"_HANGDOCTOR_COMPLETE": "complete_bash", "COMP_WORDS": "hangdoctor attach --wi", "COMP_CWORD": "2"}
    assert desk.run(env=asking).stdout.split() == ["--window"]
