"""What a maintainer still gets of each kind of text."""

import pytest

from hangdoctor.model import CAPTURE_FORMAT, UNTRACEABLE, Capture, Gap, Log, Process, Snapshot
from tests.support.posting import posted

TIMEOUT = (
    "[rank1]: [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=1,"
    " NumelOut=1, Timeout(ms)=600000) ran for 600012 milliseconds before timing out."
)


def kept(**fields):
    return posted(Capture(CAPTURE_FORMAT, (Snapshot(**fields),))).snapshots[0]


@pytest.mark.parametrize(
    ("line", "left"),
    [
        (TIMEOUT, TIMEOUT),
        ('  File "/src/train.py", line 31, in main', '  File "/src/train.py", line 31, in main'),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", None),
        ("step 12 | loss 0.513 | lr 3e-4 | 812 tokens/s", None),
        ("KeyError: 'the first of the line'", "KeyError: '_cut1_'"),
        ("ValueError: card 4012 8888 8888 1881 is invalid", "ValueError: _cut1_ is invalid"),
        ("step 3: the user is waiting for 904417", "step 3: _cut1_ waiting _cut_"),
        ("recruiter: 904417", "_cut1_"),
        ("202 555 0143", "(0)"),
    ],
)
def test_a_log_line(line, left):
    assert kept(logs=(Log("out", (line,)),)).logs[0].lines == (left or line,)


@pytest.mark.parametrize(
    ("command", "left"),
    [
        ("python -u train.py --lr 3e-4 --batch-size=32 --dtype bf16 --port 29517", None),
        ("python -m torch.distributed.run --nnodes 1:4 --nproc-per-node 8 /src/train.py", None),
        ("/venv/bin/python /venv/bin/accelerate launch train.py --fp16", None),
        ("mpirun -np 4 python train.py", None),
        ("python train.py --pin 4821 --passport 904417 ann.py", "python train.py --pin _cut_ --passport _cut_ _cut_"),
        ("python train.py model.name=ann c2VjcmV0==", "python train.py model.name=_cut_ _cut_"),
    ],
)
def test_a_command(command, left):
    (process,) = kept(processes=(Process(1, command=tuple(command.split())),)).processes
    assert " ".join(process.command) == (left or command)


def test_known_settings_stay():
    settings = {
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "^docker0,lo",
        "NCCL_IB_HCA": "mlx5_0:1,mlx5_3:1",
        "NCCL_BUFFSIZE": "4194304",
        "NCCL_PROTO": "LL128",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:512",
        "MASTER_ADDR": "gpu01",
        "SLURM_JOB_ID": "4821907",
    }
    (process,) = kept(processes=(Process(1, environment=settings | {"TORCH_USER_ID": "904417"}),)).processes
    assert process.environment == settings | {"TORCH_USER_ID": "_cut_"}


@pytest.mark.parametrize(
    "gap",
    [
        Gap("stalled", "Python stacks", "it did not return, and was abandoned"),
        Gap("failed", UNTRACEABLE, "it is built for 64-bit RISC-V, unlike this machine"),
        Gap("failed", "Python stacks", "Error: Failed to find a python interpreter in the .data section"),
        Gap("unreachable", "host gpu01", "ssh: connect to host gpu01 port 22: Connection refused", "gpu01"),
    ],
    ids=lambda gap: gap.why[:20],
)
def test_a_common_reason_for_a_gap_stays_whole(gap):
    assert kept(gaps=(gap,)).gaps == (gap,)
