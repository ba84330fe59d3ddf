"""Who is asked what, and when, on simulated hosts with a simulated clock."""

import json
import time

import pytest

from hangdoctor.cluster import gathering, protocol, routes
from hangdoctor.cluster.shipping.payload import Payload, survey_script
from hangdoctor.errors import JobEndedError, TargetError
from hangdoctor.model import Snapshot
from hangdoctor.observe.recorder import Options

USUAL = routes.same_installation().words[0]
HELLO = protocol.hello_line(None, None)
NEWER = 'hangdoctor:hello {"protocol":99,"format":99,"version":"9.0"}'
NEVER = float("inf")


class Cluster:
    """Each host is a table of its programs. Any but `works` says how that one goes wrong."""

    def __init__(self, monkeypatch, download_s=0, **hosts):
        self.now, self.hosts, self.asked, self.said, self.download_s = 1000.0, hosts, [], [], download_s
        self.delays = {}
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(routes, "build", lambda python, fetch: Payload(python, fetch([]) if download_s else b""))
        monkeypatch.setattr(routes.wheels, "fetch", self._download)
        self.target = gathering.Target(list(hosts), self._launch, protocol.Request(match="x"))

    def _download(self, libraries, python, limit_s):
        assert self.said
        self.now += min(limit_s, self.download_s)
        if limit_s < self.download_s:
            raise TargetError("pip was too slow", "wait")
        return b""

    def _events(self, host, command):
        """Seconds from the launch, and a line or a status."""
        program, delay = command.words[0], self.delays.get(host, 0.2)
        kind = self.hosts[host].get(program)
        if kind is None:
            return [(delay, f"sh: {program}: not found"), (delay, 127)]
        if kind == "refuses":
            return [(delay, "error: the server is busy"), (delay, 1)]
        if kind == "ended":
            return [(delay, HELLO), (delay, protocol.error_line(protocol.NO_PROCESS))]
        if kind in ("hangs", "newer"):
            return [(NEVER, 0)] if kind == "hangs" else [(delay, NEWER)]
        if command.stdin == survey_script():
            python = {"version": [3, 12], "abi_flags": "", "machine": "x86_64", "glibc": 35, "magic": kind}
            return [(delay, f"hangdoctor:python {json.dumps(python)}")]
        if command.stdin and f"'{kind}'".encode() not in command.stdin[-40:]:
            return [(delay, "hangdoctor:error its Python has been replaced")]
        if command.words[-1] == protocol.Request(protocol=0).word():
            return [(delay, HELLO), (delay, 0)]
        return [(delay, HELLO), *((delay + 4, line) for line in protocol.snapshot_lines(Snapshot(started_at=self.now)))]

    def _launch(self, commands, listener, until):
        self.asked += [(host, command.words[0]) for host, command in commands.items()]
        events = [(self.now + at, host, what) for host in commands for at, what in self._events(host, commands[host])]
        while not (listener.done or listener.given_up) and self.now < until:
            self.now += 0.1
            for _, host, what in [event for event in events if event[0] <= self.now]:
                (listener.ended if isinstance(what, int) else listener.line)(host, what)
            events = [event for event in events if event[0] > self.now]

    def gather(self, deadline_s=None):
        began, self.asked = self.now, []
        capture = gathering.gather(self.target, Options(3, deadline_s), say=self.said.append)
        self.took_s = self.now - began
        assert len({snapshot.started_at for snapshot in capture.snapshots}) <= 1, "they sampled different windows"
        return {snapshot.host for snapshot in capture.snapshots}, {gap.host: gap for gap in capture.gaps}


HAS, ON_PATH, BARE = {USUAL: "works"}, {"hangdoctor": "works"}, {"python3": "works"}


def test_hosts_that_have_it_are_asked_once(monkeypatch):
    cluster = Cluster(monkeypatch, a=HAS, b=HAS)
    assert cluster.gather() == ({"a", "b"}, {}) and len(cluster.asked) == 2


def test_every_kind_of_host_samples_one_window_and_is_remembered(monkeypatch):
    kinds = {"a": HAS, "b": ON_PATH, "c": BARE, "d": {"python3.12": "works"}, "e": {USUAL: "newer", **BARE}, "f": {}}
    cluster = Cluster(monkeypatch, **kinds)
    captured, gaps = cluster.gather()
    assert captured == set("abcde") and "no Python" in gaps["f"].why and cluster.took_s < 10
    assert cluster.gather() == (captured, gaps)
    assert cluster.asked == list(zip("abcde", (USUAL, "hangdoctor", "python3", "python3.12", "python3"), strict=True))
    cluster.hosts["f"], cluster.now = BARE, cluster.now + 600
    assert cluster.gather() == (set(kinds), {})


@pytest.mark.parametrize("replacement", [{"python3": "another"}, {"python": "works"}, ON_PATH])
def test_a_host_whose_image_has_changed_is_searched_again(monkeypatch, replacement):
    cluster = Cluster(monkeypatch, a=HAS, b=BARE)
    cluster.gather()
    cluster.hosts["b"] = replacement
    assert cluster.gather() == ({"a", "b"}, {})


@pytest.mark.parametrize("program", [USUAL, "hangdoctor", "python3"])
def test_a_host_that_hangs_at_any_point_costs_only_itself(monkeypatch, program):
    cluster = Cluster(monkeypatch, a=HAS, b=BARE, c={program: "hangs"})
    captured, gaps = cluster.gather()
    assert (captured, set(gaps)) == ({"a", "b"}, {"c"}) and cluster.took_s < 30


@pytest.mark.parametrize("delay_s", [1, 3])
def test_a_slow_host_is_waited_for(monkeypatch, delay_s):
    cluster = Cluster(monkeypatch, a=HAS, b=BARE, c=BARE)
    cluster.delays["c"] = delay_s
    assert cluster.gather() == ({"a", "b", "c"}, {})


@pytest.mark.parametrize("known", [False, True])
def test_a_passing_fault_of_the_launcher_costs_one_capture(monkeypatch, known):
    cluster = Cluster(monkeypatch, a=HAS, b=BARE)
    if known:
        cluster.gather()
    cluster.hosts["b"] = {"python3": "refuses"}
    assert "the server is busy" in cluster.gather()[1]["b"].why
    cluster.hosts["b"] = BARE
    assert cluster.gather() == ({"a", "b"}, {})


def test_a_short_deadline_is_not_spent_on_starting_again(monkeypatch):
    cluster = Cluster(monkeypatch, a=HAS, b={})
    assert cluster.gather(12)[0] == {"a"} and cluster.asked.count(("a", USUAL)) == 1


def test_with_no_time_to_search_path_is_still_tried(monkeypatch):
    cluster = Cluster(monkeypatch, a=ON_PATH)
    cluster.delays["a"] = 8.5
    assert cluster.gather(30) == ({"a"}, {})


def test_a_download_extends_the_default_deadline_and_never_a_given_one(monkeypatch):
    cluster = Cluster(monkeypatch, download_s=50, a=HAS, b=BARE)
    assert cluster.gather() == ({"a", "b"}, {}) and "on top of the usual time" in cluster.said[0]
    cluster = Cluster(monkeypatch, download_s=50, a=HAS, b=BARE)
    captured, gaps = cluster.gather(30)
    assert captured == {"a"} and "too slow" in gaps["b"].why and cluster.took_s < 30


def test_a_remote_command_is_all_that_is_tried(monkeypatch):
    cluster = Cluster(monkeypatch, a={"mine": "works"}, b=HAS | ON_PATH | BARE)
    cluster.target = gathering.Target(["a", "b"], cluster.target.launch, cluster.target.request, "mine --quietly")
    captured, gaps = cluster.gather()
    assert captured == {"a"} and "--remote-command" in gaps["b"].remedy and len(cluster.asked) == 2


@pytest.mark.parametrize(("kind", "error"), [("ended", JobEndedError), ("refuses", TargetError)])
def test_a_job_that_has_ended_is_told_from_hosts_that_cannot_be_reached(monkeypatch, kind, error):
    with pytest.raises(TargetError, match=r"No host could be read\. a: .* Check --match") as raised:
        Cluster(monkeypatch, a={USUAL: kind}).gather()
    assert raised.type is error
