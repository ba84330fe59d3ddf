"""The IOMMU, compile caches and settings that maintainers ask about."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import CompileCache, Driver, Gpu, GpuHolder, GpuSample, Machine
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


def gpu(index, *temperatures, **more):
    return Gpu(index, samples=tuple(GpuSample(temperature_c=degrees) for degrees in temperatures), **more)


def gpu_rows(capture):
    return [versions(capture).get(name) for name in ("hottest GPU", "row remap pending", "MIG instances in use")]


def test_the_condition_of_the_gpus():
    holders = tuple(GpuHolder(pid, mig_uuid=uuid) for pid, uuid in enumerate(("MIG-a", "MIG-a", "MIG-b", None)))
    gpus = gpu(0, 40, None, remap_pending=True, holders=holders), gpu(1, 83, 79, remap_pending=False)
    assert gpu_rows(job(driver=Driver(gpus=gpus))) == ["83 C (GPU 1)", "GPU 0", "2"]


def test_a_gpu_is_named_with_its_host_where_there_are_several():
    capture = job(driver=Driver(gpus=(gpu(0, 40, remap_pending=True),)))
    other = replace(capture.snapshots[0], host="other", driver=Driver(gpus=(gpu(0, 70, remap_pending=True),)))
    capture = replace(capture, snapshots=(*capture.snapshots, other))
    assert gpu_rows(capture) == ["70 C (GPU 0 on other)", "GPU 0 on host, GPU 0 on other", None]


@pytest.mark.parametrize("driver", [None, Driver(gpus=(gpu(0, None),))])
def test_a_reading_that_was_not_made_has_no_row(driver):
    assert gpu_rows(job(driver=driver)) == [None, None, None]
