"""A real two-node torchrun job, reached through real Slurm and a real sshd."""

import json
import os
import re
import signal
import sys
import time

import pytest

import hangdoctor
from tests.support import needs
from tests.support.harness import HANGDOCTOR, JOBS, ROOT, marked_lines, wait_for
from tests.support.manual import blocks
from tests.support.two_nodes import PROGRAMS, TwoNodes
from tests.support.watching import SKIPS, metrics, once_its_step_is_known

pytestmark = [needs.root, needs.programs(*PROGRAMS)]
OVER_SSH = ["--hosts", "n[1-2]", "--match", "training.py"]
HOOK = """
import http.server, pathlib
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        pathlib.Path("posted").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 8099), Hook)
print("listening")
server.handle_request()
"""


@pytest.fixture
def nodes(tmp_path_factory):
    # A short path, since munge's socket is in it.
    cluster = TwoNodes(tmp_path_factory.mktemp("n"))
    try:
        cluster.boot()
        yield cluster
    finally:
        cluster.close()


def torchrun(nodes, name, ready):
    options = "--nnodes 2 --nproc-per-node 1 --node-rank $SLURM_NODEID --master-addr 10.78.0.1 --master-port 29500"
    job = nodes.submit(
        f"srun sh -c 'exec {sys.executable} -m torch.distributed.run {options} {JOBS}/training.py {name}'"
    )
    wait_for(lambda: len(list(nodes.folder.glob("ready.*"))) >= ready, nodes.text, 180)
    return job


def attach(nodes, *arguments, node="n1"):
    return nodes.verdict("attach", *arguments, "--window", 1, "--timeout", 0, before=nodes.enter(node))


def test_a_bundle_comes_before_the_timeout_of_a_rank_that_waits_on_another_host(nodes):
    """The watchdog runs on a node that has no rank, so it reads the step only at its checks."""
    nodes.write(SKIPS.format(rank=0))
    ranks = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 train.py"
    job = nodes.submit(f"srun --nodes 1 --nodelist n2 {ranks}")
    nodes.wait_until_ready(still=False)
    flags = "--slurm", job, "--timeout", 100, "--once", "--json", "--metrics", "job.prom"
    watch = nodes.start(*nodes.enter("n1"), HANGDOCTOR, "watch", *flags, log="watch.log")
    once_its_step_is_known(nodes)
    assert watch.wait(90) == 5, nodes.text("watch.log")
    verdict = nodes.verdict("analyze", *nodes.bundles())
    assert verdict["culprit"]["rank"] == 0 and verdict["collectives"][0]["timeout_in_s"] > 0


def test_a_stuck_worker_on_the_second_node(nodes):
    job = torchrun(nodes, "second_node_is_stuck", ready=3)
    nodes.wait_until_still()
    verdicts = [attach(nodes, "--slurm", job), attach(nodes, *OVER_SSH)]
    assert nodes.leftovers() == []

    alone = {}
    for node in ("n1", "n2"):
        pid = nodes.on(node, "pgrep", "--newest", "--full", "training.py").strip()
        alone[node] = attach(nodes, pid, "-o", f"{node}.zip", node=node)
    assert alone["n1"]["cause"] == "unknown" and f"attach --slurm {job}" in str(alone["n1"]["advice"])
    verdicts.append(nodes.verdict("analyze", "n1.zip", "n2.zip"))

    telling = "--metrics", "job.prom", "--webhook", "http://127.0.0.1:8099/hook"
    nodes.start(*nodes.enter("n1"), *nodes.write(HOOK, "hook.py"), log="hook.log")
    nodes.wait_for_text("listening", "hook.log")
    flags = "--timeout", 2, "--once", "--json", *telling
    watch = nodes.run("watch", "--slurm", job, *flags, before=nodes.enter("n1"), env={"no_proxy": "*"})
    verdicts += [json.loads(watch.stdout), json.loads(nodes.text("posted"))]
    assert metrics(nodes)["hangdoctor_cause", f"Slurm job {job}", "socket_wait"] == 1
    for verdict in verdicts:
        culprit = verdict["culprit"]
        assert (verdict["state"], verdict["waits_in"], verdict["cause"]) == ("hung", "collective", "socket_wait"), (
            verdict
        )
        assert (culprit["host"], culprit["rank"], culprit["function"]) == ("n2", 1, "fetch")
        assert sorted(rank for group in verdict["ranks"] for rank in group["ranks"]) == [0, 1]
        assert culprit["line"] in marked_lines(culprit["file"]) and "different jobs" not in str(verdict["evidence"])

    assert nodes.verdict("analyze", verdicts[0]["bundle"], "--anonymize")["culprit"]["host"] == "host-2"
    failed = nodes.run("attach", "--slurm", job, "--remote-command", "no-such-program", before=nodes.enter("n1"))
    assert failed.returncode == 1 and "--remote-command" in failed.stderr
    facts = nodes.on("n1", "scontrol", "--details", "show", "job", job)
    assert "JobState=RUNNING" in facts and "DerivedExitCode=0:0" in facts


def test_a_frozen_node_is_a_gap_and_the_suspect(nodes):
    job = torchrun(nodes, "healthy_on_two_nodes", ready=2)
    assert attach(nodes, "--slurm", job)["state"] == "progressing"
    for pid in nodes.names_on("n2"):
        os.kill(pid, signal.SIGSTOP)
    for engine in (["--slurm", job], OVER_SSH):
        verdict = attach(nodes, *engine, "--deadline", 12)
        assert (verdict["state"], verdict["waits_in"], verdict["culprit"]["host"]) == ("hung", "collective", "n2"), (
            verdict
        )
        assert [gap["kind"] for gap in verdict["gaps"] if gap["host"] == "n2"] == ["unreachable"]
        assert verdict["confidence"] == "low" and nodes.leftovers() == []


def test_a_cut_link_is_transport(nodes):
    job = torchrun(nodes, "healthy_on_two_nodes", ready=2)
    nodes.on("n2", "ip", "link", "set", "data", "down")
    nodes.wait_until_still()
    for engine in (["--slurm", job], OVER_SSH):
        verdict = attach(nodes, *engine)
        assert (verdict["state"], verdict["cause"]) == ("hung", "transport"), verdict


PEERS = """
import os, socket, threading, time
if socket.gethostname() == "n2":
    client, _ = socket.create_server(("10.78.0.2", 9000)).accept()
    lock = threading.Lock()
    ready()
    with lock, lock:
        client.send(b"x")
while (server := socket.socket()).connect_ex(("10.78.0.2", 9000)):
    time.sleep(0.05)
server.recv(1)
"""


def test_a_chain_crosses_hosts_through_a_socket_and_watch_ends_the_step(nodes):
    job = nodes.submit(f"srun {' '.join(nodes.write(PEERS))}; echo step ended")
    nodes.wait_until_ready()
    verdict = attach(nodes, "--slurm", job)
    assert (verdict["cause"], verdict["culprit"]["host"]) == ("lock_cycle", "n2"), verdict
    assert [link["host"] for link in verdict["chain"][:2]] == ["n1", "n2"]
    tasks = {node: nodes.on(node, "pgrep", "--newest", "--full", "train.py").strip() for node in ("n1", "n2")}
    done = nodes.run("watch", "--slurm", job, "--timeout", 2, "--kill", before=nodes.enter("n1"))
    assert done.returncode == 124 and f"scancel {job}.0\n" in done.stderr
    assert set(re.findall(r"scancel ends pid (\d+) .* on (\w+)", done.stderr)) >= {(tasks[n], n) for n in tasks}
    nodes.wait_for_text("step ended")


SAVES_ON_SIGTERM = """
import os, signal, threading, time
def save(*_):
    if os.environ["SLURM_PROCID"] == "1":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open("checkpoint", "w"):
            time.sleep(8)
        open("saved", "w").close()
        os._exit(0)
signal.signal(signal.SIGTERM, save)
ready()
threading.Event().wait()
"""


def test_a_step_that_is_still_writing_is_waited_for_and_the_rest_of_it_is_then_killed(nodes):
    job = nodes.submit(f"srun {' '.join(nodes.write(SAVES_ON_SIGTERM))}; echo step ended")
    nodes.wait_until_ready()
    done = nodes.run("watch", "--slurm", job, "--timeout", 3, "--kill", "--kill-grace", 2, before=nodes.enter("n1"))
    assert done.returncode == 124 and "still writing" in done.stderr and (nodes.folder / "saved").exists(), done.stderr
    nodes.wait_for_text("step ended")


FIRST_RUN_HANGS = f"""#!/bin/sh
echo "run ${{SLURM_RESTART_COUNT:-0}} on $(hostname)"
[ -n "$SLURM_RESTART_COUNT" ] || exec {sys.executable} {JOBS}/%s.py %s
"""


@pytest.mark.parametrize(("hang", "excluded"), [("gpus.driver_does_not_answer", "n1"), ("threads.sleeps_for_days", "")])
def test_the_manuals_batch_script_requeues_and_leaves_out_a_broken_node(nodes, standin, hang, excluded):
    (script,) = (each for each in blocks((ROOT / "docs/watchdog.md").read_text(), "sh") if "#SBATCH" in each)
    (nodes.folder / "job.sh").write_text(script.replace("--timeout auto --grace 20m", "--timeout 3"))
    (nodes.folder / "torchrun").write_text(FIRST_RUN_HANGS % tuple(hang.split(".")))
    (nodes.folder / "torchrun").chmod(0o755)
    nodes.env["PATH"] = f"{nodes.folder}:{os.path.dirname(HANGDOCTOR)}:{nodes.env['PATH']}"
    if excluded:
        nodes.use_standin(standin)
    job = nodes.on("n1", "sbatch", "--parsable", "-N1", "--gpus-per-node=1", "--output=job.log", "job.sh").strip()

    def queue(fields):
        return nodes.on("n1", "squeue", "-ho", fields, "-j", job, "-t", "all").strip()

    wait_for(lambda: queue("%T %r") == "PENDING BeginTime", nodes.text)
    assert queue("%x") == excluded and len(nodes.bundles("hangs")) == 1
    # Slurm holds a requeued job back for two minutes. A node refuses it only within the second in which it ended.
    ended_at = time.time()
    wait_for(lambda: time.time() > ended_at + 2, "the next second")
    nodes.on("n1", "scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: queue("%T") == "COMPLETED", nodes.text)
    assert re.findall(r"^run .*", nodes.text(), re.M) == ["run 0 on n1", f"run 1 on {'n2' if excluded else 'n1'}"]


def only_caller(nodes):
    """None while a child that has just been started still has its parent's name."""
    named = [pid for pid, name in nodes.names_on("n1").items() if name == "hangdoctor"]
    return named[0] if len(named) == 1 else None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_attach_leaves_nothing_running(nodes, number):
    job = nodes.submit(f"srun {' '.join(nodes.write('import time; ready(); time.sleep(1e6)'))}")
    nodes.wait_until_ready()
    for engine in (["--slurm", job], ["--hosts", "n1,n2", "--match", "train.py"]):
        nodes.start(*nodes.enter("n1"), HANGDOCTOR, "attach", *engine, "--window", 600, log="attach.log")
        wait_for(lambda: "hangdoctor-nvml" in nodes.names_on("n2").values(), lambda: nodes.text("attach.log"))
        os.kill(wait_for(lambda: only_caller(nodes), lambda: nodes.names_on("n1")), number)
        wait_for(lambda: not nodes.leftovers(), nodes.leftovers, 30)
    assert nodes.on("n1", "squeue", "-ho", "%T").strip() == "RUNNING" and "Traceback" not in nodes.text("attach.log")


def test_the_step_gets_all_the_gpus_of_its_node(nodes):
    job = nodes.submit("srun sh -c 'touch ready.0; exec sleep 1000'", "-n5", "--gpus-per-task=1")
    nodes.wait_until_ready(still=False)
    remote = f"""sh -c 'echo $CUDA_VISIBLE_DEVICES > {nodes.folder}/gpus.$(hostname); exec "$@"' sh {HANGDOCTOR}"""
    verdict = nodes.verdict(
        "attach", "--slurm", job, "--window", 0, "--remote-command", remote, before=nodes.enter("n1")
    )
    assert sorted(nodes.text(f"gpus.{node}") for node in ("n1", "n2")) == ["0,1\n", "0,1,2\n"], verdict
    assert not [gap for gap in verdict["gaps"] if gap["what"].startswith("host ")]


def test_jobs_and_hosts_that_are_not_there(nodes):
    for arguments, says in (
        (["--slurm", "999"], "no job 999"),
        (["--hosts", "n1,n2", "--match", "nothing.py"], "no process of the job"),
    ):
        done = nodes.run("attach", *arguments, before=nodes.enter("n1"))
        assert done.returncode == 1 and says in done.stderr, done.stderr


def test_ssh_carries_the_collector_to_a_node_that_lacks_it(nodes):
    job = nodes.submit(f"srun {' '.join(nodes.write(PEERS))}")
    nodes.wait_until_ready()
    # In the second node's own mounts.
    nodes.on("n2", "mount", "--bind", "/dev/null", HANGDOCTOR)
    nodes.on("n2", "mount", "-t", "tmpfs", "none", "/usr/local/bin")
    nodes.on("n2", "ln", "-s", os.path.realpath(sys.executable), "/usr/local/bin/python3")
    verdict = attach(nodes, "--hosts", "n[1-2]", "--match", "train.py", "--deadline", 80)
    assert (verdict["cause"], verdict["culprit"]["host"]) == ("lock_cycle", "n2"), verdict
    assert [link["host"] for link in verdict["chain"][:2]] == ["n1", "n2"]
    wait_for(lambda: not nodes.leftovers(), nodes.leftovers, 30)

    # Slurm sends nothing, and still finds an installation on PATH.
    (nodes.folder / "hangdoctor").write_text(f'#!/bin/sh\nexec {sys.executable} -m hangdoctor "$@"\n')
    (nodes.folder / "hangdoctor").chmod(0o755)
    nodes.env["PATH"] = f"{nodes.folder}:{nodes.env['PATH']}"
    verdict = nodes.verdict("attach", "--slurm", job, "--window", 0, "--deadline", 80, before=nodes.enter("n1"))
    assert {each.host for each in hangdoctor.load(nodes.folder / verdict["bundle"]).snapshots} == {"n1", "n2"}
    assert "DerivedExitCode=0:0" in nodes.on("n1", "scontrol", "--details", "show", "job", job)
