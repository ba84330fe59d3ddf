import os
import shutil
import signal

import pytest

from tests.support import cuda_torch
from tests.support.harness import YAMA_SCOPE, Lab, build_standin


def pytest_configure(config):
    # A shell starts a background command with Ctrl-C ignored, nohup ignores SIGHUP, and the jobs would inherit that.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def desk(tmp_path_factory):
    """For commands that attach to nothing. Its path is short, since that of a job's Unix socket has 107 bytes."""
    started = Lab(tmp_path_factory.mktemp("lab"))
    yield started
    started.close()


@pytest.fixture
def lab(desk):
    if YAMA_SCOPE > 1:
        pytest.skip("needs root, or: sudo sysctl kernel.yama.ptrace_scope=1")
    return desk


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the stand-in driver")
    return build_standin(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def gpu_lab(lab, standin):
    lab.use_standin(standin)
    return lab


@pytest.fixture(scope="session")
def torch_standin(tmp_path_factory):
    """The folder of libraries on which torch's CUDA wheel runs without a GPU."""
    if reason := cuda_torch.missing():
        pytest.skip(f"needs {reason}")
    # xdist gives each worker a folder inside that of the run.
    own = tmp_path_factory.getbasetemp()
    return cuda_torch.build_once(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


@pytest.fixture
def nccl_lab(lab, standin, torch_standin):
    """Start a job with `python=cuda_torch.PYTHON`, and it runs torch's real NCCL backend."""
    cuda_torch.equip(lab, torch_standin, standin)
    return lab
