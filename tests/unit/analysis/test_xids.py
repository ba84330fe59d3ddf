"""An Xid counts only if it is fatal and on one of the job's GPUs."""

import pytest

import hangdoctor
from hangdoctor.formats.logs.kernel import parse_xids
from hangdoctor.model import Driver, Exit, Gpu, GpuHolder, GpuSample, OpenFile
from tests.support.pastes import gpu_table
from tests.unit.jobs import SLEEP, job, process, waiter

OURS, THEIRS, UNLISTED = "0000:17:00", "0000:27:00", "0000:97:00"
SYNCHRONIZES = waiter("synchronize torch/cuda/__init__.py", state="R", native=["cuCtxSynchronize libcuda.so.1"])
CUDA = {"libraries": ("libcuda.so.1",)}
LOST = Gpu(0, fault="GPU is lost", missing={"handle": "GPU is lost"})


def xid(bus, code, text="an event", switch=False):
    return (
        f"nvidia-nvswitch0: SXid (PCI:{bus}.0): {code}, {text}" if switch else f"NVRM: Xid (PCI:{bus}): {code}, {text}"
    )


def gpu(index, bus, *pids, watts=630):
    samples = (GpuSample(utilization=100, memory_utilization=0 if watts < 200 else 9, power_w=watts),) * 5
    holders = tuple(GpuHolder(pid, pid, used_bytes=30 << 30) for pid in pids)
    return Gpu(index, bus_id=f"0000{bus}.0", minor=index, power_limit_w=700, samples=samples, holders=holders)


def attached(*lines, gpus=None, others=(), **record):
    """One long wait at full power, which nothing but a fault can turn into a hang."""
    gpus = (gpu(0, OURS, 10), gpu(1, THEIRS, 50)) if gpus is None else gpus
    processes = process(10, SYNCHRONIZES, **CUDA | record), process(50, waiter(call=SLEEP), in_job=False), *others
    return hangdoctor.diagnose(job(*processes, driver=Driver(gpus=gpus), xids=tuple(parse_xids(lines))))


def pasted(tmp_path, *lines):
    (tmp_path / "dmesg.txt").write_text("\n".join(lines))
    return hangdoctor.diagnose(hangdoctor.load(tmp_path / "dmesg.txt"))


@pytest.mark.parametrize("code", [13, 31, 48, 74, 79, 119])
def test_only_the_jobs_gpu_counts(code):
    own = attached(xid(OURS, code))
    assert (own.state, own.cause, own.culprit.pid) == ("hung", "gpu_fault", 10)
    worker = process(11, waiter(call=SLEEP), parent=10, forked=True, **CUDA)
    for bus, note in ((THEIRS, "the job does not use that GPU"), (UNLISTED, "is not listed here")):
        other, quiet = attached(xid(bus, code), others=[worker]), attached(others=[worker])
        assert (other.state, other.cause) == (quiet.state, quiet.cause) and quiet.state != "hung"
        assert note in str(other.evidence)


def test_a_process_may_hold_several_gpus():
    verdict = attached(xid(OURS, 48), gpus=(gpu(0, OURS, 10), gpu(1, THEIRS, 10)))
    assert (verdict.state, verdict.cause, verdict.culprit.pid) == ("hung", "gpu_fault", 10)


@pytest.mark.parametrize(("code", "pid", "state"), [(31, 10, "hung"), (31, 50, "unknown"), (119, 50, "hung")])
def test_on_a_shared_gpu_some_faults_end_only_the_process_hit(code, pid, state):
    verdict = attached(xid(OURS, code, f"pid={pid}, name=python, a fault"), gpus=(gpu(0, OURS, 10, 50),))
    assert (verdict.state, verdict.cause == "gpu_fault") == (state, state == "hung")


@pytest.mark.parametrize(
    "line", [xid(OURS, 79, "GPU has fallen off the bus."), f"NVRM: GPU {OURS}.0: GPU has fallen off the bus."]
)
@pytest.mark.parametrize("listed", [(LOST,), ()], ids=["without its address", "no longer listed"])
def test_a_gpu_that_fell_off_the_bus_is_found(line, listed):
    device = OpenFile("device", "/dev/nvidia0")
    verdict = attached(xid(UNLISTED, 31), line, gpus=(*listed, gpu(1, THEIRS, 50)), files=(device,))
    assert (verdict.state, verdict.cause, verdict.culprit.pid) == ("hung", "gpu_fault", 10)
    assert "fallen off the bus" in verdict.summary


@pytest.mark.parametrize(
    ("line", "second", "record"),
    [
        (xid(THEIRS, 48), (), {"ended_children": (Exit(-6, 12),)}),
        (xid(UNLISTED, 20034, "Fatal, Link 30 LTSSM Fault Up", switch=True), (10,), {}),
    ],
    ids=["a process has died", "a switch"],
)
def test_a_fault_that_may_be_the_jobs_explains_a_stall_and_makes_none(line, second, record):
    hot, cold = (
        attached(line, gpus=(gpu(0, OURS, 10, watts=watts), gpu(1, THEIRS, *second, watts=watts)), **record)
        for watts in (630, 120)
    )
    assert (hot.state, cold.state, cold.cause) == ("unknown", "hung", "gpu_fault")
    assert "may be another job's" in cold.summary


def test_a_job_on_one_gpu_needs_no_switch():
    assert attached(xid(UNLISTED, 20034, "Fatal, Link 30", switch=True)).cause != "gpu_fault"


@pytest.mark.parametrize("code", range(144, 151))
@pytest.mark.parametrize("who", ["", "pid=7, name=Fatal, "])
def test_nvlink_5_has_its_own_severity(tmp_path, code, who):
    mild, fatal = (xid(OURS, code, f"{who}RLW_RXPIPE  {word}   XC0 i0 Link 03 (0x6)") for word in ("Nonfatal", "Fatal"))
    assert (pasted(tmp_path, mild).state, attached(mild).state) == ("unknown", "unknown")
    assert (pasted(tmp_path, mild, fatal).cause, attached(*[mild] * 3000, fatal).state) == ("gpu_fault", "hung")


@pytest.mark.parametrize(("word", "level", "state"), [("Non-fatal", 0, "unknown"), ("Fatal", 1, "hung")])
def test_a_switch_has_its_own_severity(tmp_path, word, level, state):
    texts = f"{word}, Link 32 error", f"Severity {level} Engine instance 32 Sub-engine instance 00", "Data {0x1, 0x0}"
    verdict = pasted(tmp_path, *(xid(UNLISTED, 12028, text, switch=True) for text in texts))
    assert verdict.state == state and "times" not in verdict.summary + str(verdict.evidence)


@pytest.mark.parametrize(("action", "state"), [("0x0 (None)", "unknown"), ("0x1 (GPU Reset Required)", "hung")])
def test_a_recovery_action_may_be_lifted(tmp_path, action, state):
    line = xid(OURS, 154, f"GPU recovery action changed from 0x3 (Drain P2P) to {action}")
    assert pasted(tmp_path, line).state == state


@pytest.mark.parametrize(("bus", "code", "state"), [(OURS, 31, "hung"), (THEIRS, 31, "unknown"), (THEIRS, 79, "hung")])
def test_a_pasted_table_says_which_gpus_there_are(tmp_path, bus, code, state):
    assert pasted(tmp_path, gpu_table((380, 40200, 100, "python")), xid(bus, code)).state == state


def test_a_message_of_three_lines():
    texts = (
        f"The NVIDIA GPU {OURS}.0",
        "(PCI ID: 10de:2330) is here and has",
        "fallen off the bus and is not responding",
    )
    assert [parsed.bus_id for parsed in parse_xids([f"[  8.5] NVRM: {text}" for text in texts])] == [OURS]
