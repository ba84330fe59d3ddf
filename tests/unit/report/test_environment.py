"""The IOMMU, compile caches and settings that maintainers ask about."""

import pytest

import hangdoctor
from hangdoctor.model import CompileCache, Machine
from hangdoctor.observe.machine import iommu_options, iommu_types
from hangdoctor.report.parts.environment import versions
from tests.unit.jobs import SLEEP, job, process, waiter


@pytest.mark.parametrize(
    ("types", "command_line", "said"),
    [
        (["DMA-FQ", "DMA"], "ro quiet", "translating"),
        (["identity"], "root=/dev/iommu amd_iommu=on iommu=pt", "passthrough (amd_iommu=on iommu=pt)"),
        ([], "intel_iommu=off", "off (intel_iommu=off)"),
        ([None], "", "unknown"),
        (None, "", None),
    ],
)
def test_the_iommu(tmp_path, types, command_line, said):
    for number, kind in enumerate(types or ()):
        (tmp_path / str(number)).mkdir()
        if kind:
            (tmp_path / f"{number}/type").write_text(kind + "\n")
    groups = tmp_path / "absent" if types is None else tmp_path
    machine = Machine(iommu=iommu_types(str(groups)), iommu_options=iommu_options(command_line))
    assert versions(job(machine=machine)).get("IOMMU") == said


@pytest.mark.parametrize(("filesystem", "is_shared"), [("nfs4", True), ("lustre", True), ("ext4", False)])
def test_a_shared_cache_is_pointed_out_at_a_build_lock(filesystem, is_shared):
    waits = waiter("wait torch/utils/file_baton.py", call=SLEEP)
    capture = job(process(1, waits), caches=(CompileCache("Triton", "/cache", filesystem),))
    assert ("network" in versions(capture)["Triton cache"]) == is_shared
    assert (f"network file system: Triton ({filesystem})" in str(hangdoctor.diagnose(capture).evidence)) == is_shared
