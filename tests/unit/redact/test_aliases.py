"""--anonymize learns a name in one place, and hides it in all."""

import pytest

from hangdoctor.api.saving import diagnose_redacted
from hangdoctor.model import CAPTURE_FORMAT, Capture, Frame, Log, Process, Snapshot, SourceLine
from hangdoctor.redact import Privacy, redacted
from tests.support import recordings
from tests.support.secret_forms import ORDINARY
from tests.support.thorough import sampled


def anonymous(*lines, **more):
    capture = Capture(CAPTURE_FORMAT, (Snapshot(logs=(Log("out", lines),), **more),))
    once = redacted(capture, Privacy(anonymize=True))
    assert redacted(once, Privacy(anonymize=True)).snapshots == once.snapshots
    return once.snapshots[0].logs[0].lines


@pytest.mark.parametrize(
    "form",
    [
        "srun: error: {}: task 3: Exited with exit code 1",
        "slurmstepd: error: *** STEP 12.0 ON {} CANCELLED AT 2025-01-02T10:00:01 ***",
        "slurmstepd-{}: error: out of memory",
        "srun: error: Node failure on {}",
        "SLURM_JOB_NODELIST={}",
        "  host      : {}",
        "The node '{}_4122_0' has failed to send a keep-alive heartbeat",
        "The client socket has failed to connect to [{}]:29500",
        "timed out while trying to connect to ({}, 29500).",
        "torchrun --rdzv-endpoint={}:29400 train.py",
        "WORLD INFO DICT: {{'{}': [0, 1, 2, 3]}}",
        "[rank1]: {}:51:77 [1] NCCL INFO Bootstrap",
        "NCCL WARN Connection closed by remote peer {}<41234>",
        "#  Rank  0 Group  0 Pid  12 on {} device  0",
        "[{}:04122] *** Process received signal ***",
        "mpirun noticed that process rank 1 with PID 0 on node {} exited on signal 9",
        "  Local host:   {}",
        "{} slots=8",
        "(raylet) node_id=1, hostname={}",
        "ssh: connect to host {} port 22: No route to host",
        "Warning: Permanently added '{}' (ED25519) to the list of known hosts.",
        "[root@{} runs]# ls",
        "{}: Traceback (most recent call last):",
        "Jan  2 10:00:01 {} kernel: NVRM: Xid",
        "Running on nodes: {}",
        "Rank 3 ({}) is ready",
        "[{}][[1234,1],0][btl_tcp.c:1] connect failed",
        "{}:/export on /mnt type nfs",
        "Linux {} 5.15.0-91-generic",
        "events.out.tfevents.1735812001.{}.4122.0",
    ],
)
def test_a_host_that_only_the_log_names(form):
    elsewhere = "wrote slurm-{}_3.out"
    lines = anonymous(form.format("alder-gpu-019"), elsewhere.format("alder-gpu-019"))
    assert lines == (form.format("host-1"), elsewhere.format("host-1"))


@pytest.mark.parametrize(
    "form",
    [
        "/gpfs/scratch/{}/shared",
        "/lustre/fsw/users/{}/runs",
        "/fsx/{}/runs",
        "~{}/runs",
        "/global/homes/m/{}",
        "/work2/01234/{}/runs",
        "/tmp/torchinductor_{}/ab",
        "C:\\Users\\{}\\runs",
        "SLURM_JOB_USER={}",
        "UserId={}(1234) GroupId=1",
        "uid=1234({}) gid=1",
        "wandb: Currently logged in as: {}. Use `wandb login --relogin`",
        "{}@localhost:~$ ls",
    ],
)
@pytest.mark.parametrize("user", ["mgarcia", "maria.garcia", "user7731"])
def test_a_user_that_only_the_log_names(form, user):
    elsewhere = "run {}_bert of /mnt/x/{}"
    lines = anonymous(form.format(user), elsewhere.format(user, user))
    assert lines == (form.format("user-1"), elsewhere.format("user-1", "user-1"))


def test_a_range_its_members_their_domain_and_their_neighbours():
    assert anonymous(
        "nodes: alder-[018-020,025]", "alder-019.hpc.example.edu and alder-019", "alder-777, login.hpc.example.edu"
    ) == ("nodes: host-[1-4]", "host-2 and host-2", "host-5, host-6")


def test_a_huge_range_is_hidden_without_being_listed():
    assert anonymous("NODELIST=alder[000000001-999999999]") == ("NODELIST=hosts-1",)


def test_captured_hosts_that_differ_only_in_their_domain_stay_apart():
    capture = Capture(CAPTURE_FORMAT, (Snapshot("alder.a.example"), Snapshot("alder.b.example")))
    assert [snapshot.host for snapshot in redacted(capture, Privacy(anonymize=True)).snapshots] == ["host-1", "host-2"]


def test_arguments_and_variables_name_hosts_but_code_does_not():
    process = Process(1, command=("mpirun", "-H", "alder1:8,birch2:8"), environment={"MASTER_ADDR": "cedar"})
    source = SourceLine("a.py", 1, "connect(hostname=peer, user=name)")
    lines = anonymous("alder1 birch2 cedar peer name", processes=(process,), sources=(source,))
    assert sorted(lines[0].split()) == ["host-1", "host-2", "host-3", "name", "peer"]


def test_a_guessed_name_is_none_that_a_librarys_frames_hold():
    stack = (Frame("get", "/usr/lib/python3.11/multiprocessing/queues.py", 1),)
    assert anonymous("/scratch/multiprocessing/x", stacks=(stack,)) == ("/scratch/multiprocessing/x",)


@pytest.mark.parametrize(
    "text",
    [
        *(line for line in sampled(ORDINARY, 6) if not any(name in line for name in ("10.0.0.1", "/work/lab"))),
        "Expected all tensors on cuda0, from rank3 on mlx5_0, node 1, x[10-12], on ProcessGroupNCCL.cpp:1234",
        "/scratch/datasets/c4 loaded from checkpoint-500 with user: None",
    ],
)
def test_what_names_nobody_stays(text):
    assert "\n".join(anonymous(*text.split("\n"))) == text


def test_nor_one_of_the_words_that_a_log_line_is_known_by():
    lines = ("ls /scratch/store/x", "Timed out initializing process group in store based barrier on rank: 3")
    capture = Capture(CAPTURE_FORMAT, (Snapshot(logs=(Log("out", lines),)),))
    assert diagnose_redacted(capture, Privacy(anonymize=True)).capture == capture


def test_aliases_change_no_verdict():
    for name in sampled(recordings.names()[::12], 10):
        capture = redacted(recordings.load(name), Privacy(anonymize=True))
        assert recordings.gist(capture) == recordings.gist_of(name), name
