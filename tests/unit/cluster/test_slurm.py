"""The step that joins a Slurm job asks for all of each node's GPUs."""

import subprocess
import time
from unittest.mock import Mock

import pytest

from hangdoctor.cluster import launchers, slurm, slurm_steps
from hangdoctor.cluster.protocol import hello_line
from hangdoctor.cluster.replies import Replies
from hangdoctor.cluster.watched_job import WatchedSlurmJob
from hangdoctor.errors import TargetError


def described(request, *rows, number=7):
    nodes = "".join(f"     Nodes={names} CPU_IDs=0-7 Mem=0 GRES={gres}\n" for names, gres in rows)
    return f"JobId={number} JobName=train\n   NumNodes=3 NumCPUs=24\n{nodes}   {request}\n\n"


UNEVEN = ("n[1-2]", "gpu:h100:4(IDX:0-3)"), ("n3", "gpu:h100:2(IDX:0,2)")
ALL = {"n1": 4, "n2": 4, "n3": 2}


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (described("TresPerTask=gres:gpu:1", *UNEVEN), ALL),
        (described("TresPerTask=cpu=8,gres/gpu=1", *UNEVEN), ALL),
        (described("TresPerJob=gres/gpu:10", *UNEVEN), ALL),
        (described("TresPerSocket=gres/gpu:2", ("n1", "nic:1(IDX:0),gpu:4(IDX:0-3)")), {"n1": 4}),
        (described("TresPerJob=gres/gpu:2", ("n1", "gpu:t4:1(IDX:0),gpu:l4:1(IDX:1)")), {"n1": 2}),
        (described("TresPerTask=gres/gpu=1", ("n1", "gpu:1g.10gb:2(IDX:0-1)")), {"n1": 2}),
        (described("TresPerNode=gres/gpu:4", UNEVEN[0]), {}),
        (described("TresPerTask=cpu=8", ("n1", "")), {}),
        (described("TresPerTask=gres/gpu=1", *UNEVEN, number=71), {}),
        ("", {}),
    ],
)
def test_gpus_by_node(text, gpus):
    assert slurm_steps.gpus_by_node(text, "7") == gpus


def steps_started(monkeypatch, ask, refuses=False):
    started, listener = [], Mock(done=False)

    def run(commands, steps, until, environment):
        for source, (command, _) in commands.items():
            gres = [word for word in command if word.startswith(("--gres", "--gpus"))]
            started.append((command[command.index("--nodelist") + 1], *gres))
            steps.ended(source, int(refuses and bool(gres)))

    monkeypatch.setattr(slurm, "ask", ask)
    monkeypatch.setattr(launchers, "run_commands", run)
    job = slurm.SlurmJob("7", "RUNNING", list(ALL))
    slurm_steps.launch_in(job)(
        dict.fromkeys(job.nodes, launchers.Command(("hangdoctor",))), listener, time.monotonic() + 30
    )
    assert sorted(call.args for call in listener.ended.call_args_list) == [(node, 0) for node in ALL]
    return started


def test_larger_nodes_get_their_own_steps_and_a_refusal_a_plain_one(monkeypatch):
    ask = Mock(return_value=subprocess.CompletedProcess([], 0, described("TresPerTask=gres:gpu:1", *UNEVEN)))
    steps = [("n1", "--gpus=4"), ("n2", "--gpus=4"), ("n3", "--gres=gpu:2")]
    assert steps_started(monkeypatch, ask) == steps
    assert steps_started(monkeypatch, ask, refuses=True) == [*steps, ("n1,n2,n3",)]


def test_a_plain_step_without_scontrol(monkeypatch):
    assert steps_started(monkeypatch, Mock(side_effect=TargetError("No scontrol.", ""))) == [("n1,n2,n3",)]


def test_like_nodes_share_one_step(monkeypatch):
    text = described("TresPerTask=gres:gpu:1", ("n[1-3]", "gpu:h100:4(IDX:0-3)"))
    ask = Mock(return_value=subprocess.CompletedProcess([], 0, text))
    assert steps_started(monkeypatch, ask) == [("n1,n2,n3", "--gres=gpu:4")]


def test_a_node_that_lacks_the_program_hears_the_shell_and_no_other_nodes_lines():
    replies = Replies(["n1", "n2"], 60)
    lines = slurm_steps._LinesByNode(replies, {"n1": slurm_steps._Step(["n1", "n2"])})
    missing = "sh: 1: /opt/bin/hangdoctor: not found"
    for text in (f"0: {hello_line('n1', '3')}", f"1: {missing}", "0: ", "0: hangdoctor:data AAAA", "srun: a notice"):
        lines.line("n1", text)
    assert [reply.other_lines for reply in replies.by_host.values()] == [[], [missing, "srun: a notice"]]


@pytest.mark.parametrize(
    ("state", "is_alive"),
    [
        *((state, True) for state in ("RUNNING", "PENDING", "SUSPENDED", "SIGNALING", "RESIZING", "REQUEUE_HOLD")),
        *((state, False) for state in ("COMPLETING", "COMPLETED", "FAILED", "TIMEOUT")),
    ],
)
def test_a_watch_outlasts_the_states_that_pass(monkeypatch, state, is_alive):
    monkeypatch.setattr(slurm, "ask", Mock(return_value=subprocess.CompletedProcess([], 0, f"7|{state}|n1|maria\n")))
    job = WatchedSlurmJob("7", None, 60, 30)
    assert (job.is_alive(), job.is_suspended()) == (is_alive, state != "RUNNING")
