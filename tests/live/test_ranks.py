"""Ranks under each launcher's conventions. The jobs wait on the stand-in GPU, but for one that polls."""

import sys

import pytest

RANKS = """
import ctypes, math, os, subprocess, sys, time
if len(sys.argv) == 1:
    variables = [dict(os.environ, **{{k: str(v) for k, v in ({before}).items()}}) for n in range(3)]
    children = [subprocess.Popen([sys.executable, __file__, str(n)], env=variables[n]) for n in range(3)]
    children[0].wait()
n = int(sys.argv[1])
os.environ.update({{k: str(v) for k, v in ({after}).items()}})
{more}
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuCtxSetFlags(4)
cuda.standinLaunch(ctypes.c_double(math.inf))
open(f"ready.{{n}}", "w").close()
while n == 2 and not os.path.exists("shard"):
    time.sleep(0.2)
cuda.cuStreamSynchronize(None)
"""


@pytest.mark.parametrize(
    ("before", "after", "more", "rank"),
    [
        pytest.param(
            "dict(RANK=n + 8, LOCAL_RANK=n, WORLD_SIZE=16, SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=2)",
            "{}",
            "",
            10,
            id="torchrun under srun",
        ),
        pytest.param("dict(RANK=n, LOCAL_RANK=n, WORLD_SIZE=3, CROSS_RANK=0)", "{}", "", 2, id="deepspeed"),
        pytest.param("dict(SLURM_PROCID=n, SLURM_STEP_NUM_TASKS=3)", "{}", "", 2, id="slurm"),
        pytest.param("dict(OMPI_COMM_WORLD_RANK=n, OMPI_COMM_WORLD_SIZE=3)", "{}", "", 2, id="open mpi"),
        pytest.param("dict(PMI_RANK=n, PMI_SIZE=3)", "{}", "", 2, id="mpich"),
        pytest.param("dict(LOCAL_RANK=n, NODE_RANK=1, WORLD_SIZE=6)", "{}", "", 5, id="lightning's second node"),
        pytest.param(
            "{}",
            "dict(RANK=n, WORLD_SIZE=3)",
            "import setproctitle; setproctitle.setproctitle('ray::Worker')",
            2,
            id="ray, set after start",
        ),
        pytest.param("{}", "{}", "import setproctitle; setproctitle.setproctitle(f'VLLM::Worker_TP{n}')", 2, id="vllm"),
        pytest.param(
            "{}",
            "{}",
            "import setproctitle; setproctitle.setproctitle(f'sglang::scheduler_DP{n // 2}_TP{n % 2}')",
            2,
            id="sglang",
        ),
    ],
)
def test_rank_is_found(gpu_lab, before, after, more, rank):
    gpu_lab.write(RANKS.format(before=before, after=after, more=more))
    job = gpu_lab.start(sys.executable, "train.py")
    gpu_lab.wait_until_ready(3)
    verdict = gpu_lab.attach(job)
    assert (verdict["waits_in"], verdict["cause"], verdict["culprit"]["rank"]) == ("collective", "sleeping", rank), (
        verdict
    )


def test_a_launchers_own_loop_variable_does_not_make_it_a_rank(gpu_lab):
    code = RANKS.format(before="dict(RANK=n, WORLD_SIZE=3)", after="{}", more="")
    gpu_lab.write(code.replace("    children[0]", "    rank, cuda = 2, ctypes.CDLL('libcuda.so.1')\n    children[0]"))
    job = gpu_lab.start(sys.executable, "train.py")
    gpu_lab.wait_until_ready(3)
    culprit = gpu_lab.attach(job)["culprit"]
    assert culprit["rank"] == 2 and culprit["pid"] != job.pid


def test_one_node_of_a_larger_job_says_how_to_reach_the_rest(gpu_lab):
    gpu_lab.write(
        RANKS.format(
            before="dict(RANK=n, WORLD_SIZE=8, LOCAL_WORLD_SIZE=3, SLURM_JOB_ID=48211)",
            after="{}",
            more="open('shard', 'w')",
        )
    )
    job = gpu_lab.start(sys.executable, "train.py")
    gpu_lab.wait_until_ready(3)
    verdict = gpu_lab.attach(job)
    assert (verdict["cause"], verdict["confidence"]) == ("unknown", "low")
    assert "ranks 3-7" in str(verdict["evidence"]) and "attach --slurm 48211" in str(verdict["advice"])
