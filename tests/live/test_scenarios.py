"""Every sample job gets its verdict, and its bundle gives the same one."""

import importlib.util

import msgspec
import pytest

import hangdoctor
from tests.support import needs, scenarios
from tests.support.harness import members
from tests.support.posting import check_verdict_survives


def _needs(name):
    if scenarios.needs_framework(name):
        return [needs.root, needs.torch]  # root, for a network of its own
    if scenarios.needs_libnccl(name):
        return [needs.root]
    if scenarios.EXPECTED[name].get("shell"):
        return [needs.to_read_any_program]
    return [needs.torch] if scenarios.needs_torch(name) else []


def _fixture(name):
    if scenarios.needs_libnccl(name):
        return "libnccl_torch_lab" if scenarios.needs_torch(name) else "libnccl_lab"
    if scenarios.needs_nccl(name):
        return "nccl_lab"
    return "gpu_lab" if scenarios.needs_gpu(name) else "lab"


RUNNABLE = [pytest.param(name, marks=_needs(name)) for name in scenarios.EXPECTED if scenarios.can_run(name)]


@pytest.mark.parametrize("name", RUNNABLE)
def test_verdict(request, name):
    if name.startswith("on_ray.") and not scenarios.FRAMEWORKS_PYTHON and not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray, which has no build for this Python")
    lab = request.getfixturevalue(_fixture(name))
    verdict = scenarios.attach(lab, name)
    bundle = lab.folder / verdict["bundle"]
    capture = hangdoctor.load(bundle)

    scenarios.check(name, capture, verdict, members(bundle)["report.md"])
    assert msgspec.json.decode(msgspec.json.encode(hangdoctor.diagnose(capture))) == verdict | {"bundle": None}
    check_verdict_survives(capture)
