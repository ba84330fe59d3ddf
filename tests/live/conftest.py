import os
import shutil
import signal

import pytest

from tests.support import cuda_torch, real_nccl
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


def _folder_of_run(tmp_path_factory):
    """xdist gives each worker a folder inside that of the run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def torch_standin(tmp_path_factory):
    """The folder of libraries on which torch's CUDA wheel runs without a GPU."""
    if reason := cuda_torch.missing():
        pytest.skip(f"needs {reason}")
    return cuda_torch.build_once(_folder_of_run(tmp_path_factory))


@pytest.fixture
def nccl_lab(lab, standin, torch_standin):
    """Start a job with `python=cuda_torch.PYTHON`, and it runs torch's real NCCL backend."""
    cuda_torch.equip(lab, torch_standin, standin)
    return lab


def _on_libnccl(lab, standin, tmp_path_factory, with_torch):
    if reason := real_nccl.missing() or (with_torch and cuda_torch.missing()):
        pytest.skip(f"needs {reason}")
    real_nccl.equip(lab, real_nccl.build_once(_folder_of_run(tmp_path_factory), with_torch=with_torch), standin)
    return lab


@pytest.fixture
def libnccl_lab(lab, standin, tmp_path_factory):
    """Start a job with `real_nccl.options(lab)`, and it runs NVIDIA's libnccl. The test needs `needs.root`."""
    return _on_libnccl(lab, standin, tmp_path_factory, with_torch=False)


@pytest.fixture
def libnccl_torch_lab(lab, standin, tmp_path_factory):
    """The same, under torch's CUDA wheel."""
    return _on_libnccl(lab, standin, tmp_path_factory, with_torch=True)
