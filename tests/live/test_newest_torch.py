"""In torch 2.16 no backend records its own calls. A hook does, into a recorder for each backend."""

import pytest

import hangdoctor
from tests.support import cuda_torch, needs, scenarios
from tests.support.harness import members

_MISSING = cuda_torch.missing("TEST_NEWEST_CUDA_PYTHON")
pytestmark = needs.in_tier("frameworks", _MISSING, not _MISSING)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return cuda_torch.build_once(tmp_path_factory.mktemp("newest"), cuda_torch.NEWEST_PYTHON)


@pytest.mark.parametrize(
    ("name", "backend"), [("training.groups_in_opposite_orders", "gloo"), ("ddp.one_rank_validates", "nccl2")]
)
def test_calls_are_read_from_memory(lab, standin, libraries, name, backend):
    cuda_torch.equip(lab, libraries, standin)
    job = scenarios.start(lab, name, python=cuda_torch.NEWEST_PYTHON)
    verdict = lab.attach(job, "--full", "-o", "bundle.zip", window=scenarios.WINDOW_S)
    capture = hangdoctor.load(bundle := lab.folder / "bundle.zip")

    scenarios.check(name, capture, verdict, members(bundle)["report.md"])
    pending = [
        {call.backend for call in each.entries if not call.finished} for each in capture.snapshots[0].flight_records
    ]
    assert pending == [{backend}] * 3
