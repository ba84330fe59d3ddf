"""Hosts that have no hangdoctor are sent the collector, and run it from memory."""

import json
import os

import pytest

import hangdoctor
from hangdoctor.cluster import gathering
from hangdoctor.observe.recorder import Options
from tests.rigs.bare_hosts import BareHosts
from tests.support import needs
from tests.support.harness import wait_for
from tests.support.pythons import find_python

pytestmark = [needs.root, needs.programs("mmdebstrap", "nsenter")]
# A loaded machine must not run out of time; a quiet one does not wait for it.
PATIENT = ("--deadline", 80)


@pytest.fixture
def hosts(lab):
    return BareHosts(lab)


def deadlocked(hosts, name, **options):
    job = hosts.start(name, **options)

    def both_wait():
        calls = [hosts.lab.text(f"/proc/{job.pid}/task/{each.id}/wchan") for each in job.threads()]
        return len(calls) == 2 and all("futex" in call for call in calls)

    wait_for(both_wait, "the deadlock")


def assert_proven(verdict):
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", True), verdict
    assert verdict["culprit"]["file"] == "/jobs/deadlock.py"
    assert not [gap for gap in verdict["gaps"] if gap["kind"] != "unsupported"], verdict["gaps"]


def test_hosts_with_and_without_hangdoctor_sample_one_window_and_nothing_is_left(hosts, lab):
    deadlocked(hosts, "bare")
    deadlocked(hosts, "has", installed=True)
    done = lab.run(*hosts.arguments("bare", "has"), *PATIENT, "--window", 4, "--json", env={"PIP_NO_INDEX": "1"})
    assert_proven(verdict := json.loads(done.stdout))
    bare, has = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots
    assert (bare.host, has.host) == ("bare", "has") and abs(bare.started_at - has.started_at) < 4
    assert bare.machine.py_spy == has.machine.py_spy is not None and bare.driver == has.driver is not None
    assert "hangdoctor" in lab.text("launches").split() and done.stderr == ""
    wait_for(lambda: not hosts.left_on("bare"), lambda: hosts.left_on("bare"), 20)
    assert not (lab.folder / "cache").exists()


def test_a_target_remembers_what_its_hosts_need(hosts, lab, monkeypatch):
    deadlocked(hosts, "bare")
    monkeypatch.chdir(lab.folder)
    target = gathering.on_hosts(["bare"], "/jobs/", hosts.VIA, None)
    for launches in (["hangdoctor", "hangdoctor", "python3", "python3"], ["python3"]):
        assert [each.host for each in gathering.gather(target, Options(0, 80)).snapshots] == ["bare"]
        assert list(map(os.path.basename, lab.text("launches").split())) == launches
        (lab.folder / "launches").unlink()


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_wheels_for_another_python_are_announced_and_kept(hosts, lab, version):
    deadlocked(hosts, "other", python=find_python(version))
    done = lab.run(*hosts.arguments("other"), *PATIENT, "--json")
    assert_proven(json.loads(done.stdout))
    assert f"other (Python {version}," in done.stderr and "msgspec==" in done.stderr and "py-spy" not in done.stderr
    kept = sorted(path.name.partition("-")[0] for path in (lab.folder / "cache/hangdoctor/wheels").iterdir())
    assert kept == ["msgspec"]


def refusal(hosts, name, *arguments, **options):
    done = hosts.lab.run(*hosts.arguments(name), *PATIENT, *arguments, **options)
    assert done.returncode == 1 and not hosts.left_on(name), done.stdout
    return done.stderr


def test_without_an_index_the_remedy_is_a_command(hosts):
    hosts.start("other", python=find_python("3.13"))
    said = refusal(hosts, "other", env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull})
    assert "pip could not get the wheels for its Python 3.13" in said and "`pip download " in said


def test_a_python_that_is_too_old_gives_way_to_another(hosts, lab):
    deadlocked(hosts, "both", python=find_python("3.8"))
    # As `ssh {host}` does, this hands its words to a shell unquoted.
    joining = """sh -c 'eval "$*"' sh ./{host}.enter"""
    assert lab.verdict(*hosts.arguments("both"), *PATIENT, "--via", joining)["cause"] == "lock_cycle"
    hosts.start("old", python=find_python("3.8"), path="/opt/py/bin")
    assert "its Python 3.8 is older than 3.10" in refusal(hosts, "old")


def test_what_keeps_the_collector_out_is_named(hosts):
    hosts.start("none", path="/nowhere")
    assert "it has no Python on PATH. Put Python 3.10" in refusal(hosts, "none")
    hosts.start("bare")
    assert "kubectl exec -i" in refusal(hosts, "bare", "--via", """sh -c 'exec "$@" </dev/null' sh ./{host}.enter""")
    assert "--remote-command" in refusal(hosts, "bare", "--remote-command", "hangdoctor")


@pytest.mark.xfail(not os.path.exists("/proc/sys/vm/memfd_noexec"), reason="needs Linux 6.3", run=False)
@pytest.mark.parametrize("level", [1, 2])
def test_memfd_noexec(hosts, lab, level):
    # The setting belongs to the host's own PID namespace.
    deadlocked(hosts, "strict", setup=f'echo {level} >"$root/proc/sys/vm/memfd_noexec"')
    if level == 1:
        verdict = lab.verdict(*hosts.arguments("strict"), *PATIENT, "--window", 0)
        assert hangdoctor.load(lab.folder / verdict["bundle"]).snapshots[0].machine.py_spy
    else:
        assert "vm.memfd_noexec is 2). Install hangdoctor there" in refusal(hosts, "strict")
