"""The thresholds against real hardware: `pytest -m gpu`. Needs an otherwise idle NVIDIA GPU and nvcc."""

import json
import subprocess

import pytest

from tests.support import needs

pytestmark = [needs.in_tier("gpu"), needs.programs("nvcc", "nvidia-smi")]

KERNELS = """
// It gives up after some minutes, so that a test run that dies leaves no GPU busy.
__global__ void wait_for(volatile int *flag) { for (auto end = clock64() + (1LL << 38); !*flag && clock64() < end;) {} }
__global__ void stir(float *data, size_t count) {
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
        data[at] = sinf(data[at]) + 1.0f;
}
static float *data;
static const size_t count = 1 << 29;
extern "C" int context() { return cudaFree(0); }
extern "C" int allocate() {
    return cudaMalloc(&data, count * sizeof(float)) || cudaMemset(data, 0, count * sizeof(float));
}
extern "C" int endless() { wait_for<<<1, 1>>>((int *)data); return cudaDeviceSynchronize(); }
extern "C" int work() { stir<<<4096, 256>>>(data, count); return cudaDeviceSynchronize(); }
"""


@pytest.mark.parametrize(
    ("code", "state", "cause", "status"),
    [
        ("assert not cuda.allocate()\nready()\ncuda.endless()", "hung", "gpu_kernel", "waiting"),
        ("assert not cuda.allocate()\nready()\nfor step in range(10**9): cuda.work()", "progressing", None, "working"),
        ("ready()\ntime.sleep(1e6)", "idle", "gpu_context", "context"),
    ],
    ids=["endless kernel", "healthy load", "bare context"],
)
def test_on_real_cuda(lab, code, state, cause, status):
    (lab.folder / "kernels.cu").write_text(KERNELS)
    subprocess.run(
        ["nvcc", "-arch=native", "-shared", "-Xcompiler", "-fPIC", "-o", "kernels.so", "kernels.cu"],
        cwd=lab.folder,
        check=True,
    )
    job = lab.script(
        f"import ctypes, time\ncuda = ctypes.CDLL('./kernels.so')\nassert not cuda.context()\n{code}", still=False
    )
    verdict = lab.attach(job, window=10)
    assert (verdict["state"], verdict["cause"]) == (state, cause), verdict
    gpus = json.loads(lab.run("scan", "--json").stdout)["gpus"]
    assert [holder["status"] for gpu in gpus for holder in gpu["holders"] if holder["pid"] == job.pid] == [status]
