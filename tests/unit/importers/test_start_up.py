"""Jobs that stop as they start, the IOMMU's faults, and lines whose wording has changed between releases."""

import pytest

import hangdoctor
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.observe.gpu.kernel_log import telling_lines
from tests.support.logs import STEPS, Known, loaded

WARN, INFO = "a:1:1 [0] net.cc:9 NCCL WARN ", "a:1:1 [0] NCCL INFO "
MODIFY = "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, curr state INIT"
RETRY = f"{INFO}{MODIFY}, retrying 1/35 after 100 msec of sleep"
AMD_VI = "AMD-Vi: Event logged [IO_PAGE_FAULT "
DMAR = (
    "DMAR: [DMA Write NO_PASID] Request device [{}] fault addr 0xd000 [fault reason 0x05] PTE Write access is not set"
)
LINES = [
    Known("iommu.fault", f"nvidia 0000:41:00.0: {AMD_VI}domain=0x0001 address=0x40 flags=0x0020]", "transport"),
    Known("iommu.fault", f"{AMD_VI}device=41:00.0 domain=0x0001 address=0x40 flags=0x0020]", "transport"),
    Known("iommu.fault", DMAR.format("65:00.0"), "transport"),
    Known("iommu.fault", "dmar: DMAR:[DMA Read] Request device [83:00.0] fault addr ffff0000", "transport"),
    Known("nccl.ib", WARN + "NET/IB : mlx5_0:1 async fatal event on QP (0x7f): local access violation", "transport"),
    Known("nccl.ib", WARN + "NET/IB : mlx5_0:1 Got async event : port error", "transport"),
    Known("nccl.ib", WARN + "NET/IB/GIN: Got completion from peer 10.0.0.2<4> with status=12", "transport"),
    Known("nccl.refused", INFO + "f: connect to 10.0.0.2<4> returned Connection refused, retrying (1/34)", "transport"),
    Known("nccl.socket", WARN + "f: connect to 10.0.0.2<4> failed : Software caused connection abort", "transport"),
    Known("nccl.socket", WARN + "f: connect returned Connection refused, exceeded error retry count (35)", "transport"),
    Known("nccl.shm", WARN + "Multiple Ranks are using the same GPU/Partition. Set a variable", "rendezvous"),
    Known("nccl.verbs", WARN + MODIFY, "transport"),
    Known("nccl.verbs_retry", RETRY, "transport"),
    Known("deepep.peer", "Warning: DeepEP timeout for barrier, rank 1, dst_rank 5", rank=5),
    Known("megatron.helpers", "> compiling dataset index builder ..."),
    Known("megatron.barrier", ">>> done with dataset index builder. Compilation time: 0.1 seconds"),
    Known("sglang.capture", "[2026-01-01 10:00:00 TP0] Capture target decode CUDA graph begin. avail mem=9 GB"),
    Known("sglang.capture", "[2026-01-01 10:00:00 TP0] Capture cuda graph begin. This can take a while."),
    Known("trtllm.hang", "[TRT-LLM] [E] Hang detected after 120 seconds.", stalled_s=120),
]


def judged(folder, text):
    return hangdoctor.diagnose(loaded(folder, text))


def dump(*frames, pid=7):
    lines = [f"Process {pid}: sglang::scheduler_TP{pid - 7}", f'Thread {pid} (active): "MainThread"', *frames]
    return "\n    ".join(lines) + "\n"


@pytest.mark.parametrize("known", LINES, ids=lambda known: known.rule)
def test_a_known_line(tmp_path, known):
    verdict = judged(tmp_path, f"starting up\n{known.text}\n")
    assert next(row.says for row in load_rules().log if row.name == known.rule) in verdict.summary
    assert (verdict.cause, verdict.stalled_s, verdict.culprit.rank) == (known.cause, known.stalled_s, known.rank)


@pytest.mark.parametrize(
    "text",
    [
        f"{RETRY}\n{INFO}Connected all rings",
        WARN + "NET/IB : mlx5_0:1 Got non-fatal async event: client reregistration(17)",
        DMAR.format("00:02.0"),
        f"xhci_hcd 0000:05:00.3: {AMD_VI}domain=0x0001 address=0x40 flags=0x0020]",
    ],
    ids=["a retry that succeeded", "a harmless event", "the chipset's fault", "a USB port's fault"],
)
def test_a_harmless_twin(tmp_path, text):
    assert judged(tmp_path, text).cause == "unknown"


def test_a_fault_of_the_iommu_has_its_own_remedy(tmp_path):
    assert "iommu=pt" in judged(tmp_path, LINES[0].text).advice[0].text


def test_a_live_attach_keeps_the_kernel_lines_that_a_row_knows_even_after_a_flood():
    known = ["LustreError: 11-0: fs-OST0001: operation timed out", "mlx5_core 0000:0c:00.0 ib0: Link down"]
    flood = [DMAR.format(f"65:00.{number}") for number in range(99)]
    assert telling_lines(["usb 1-1: new device", *known, *flood]) == [*known, *flood[-20:]]


WARM_UP = (
    "synchronize (torch/cuda/streams.py:9)",
    "__init__ (pynccl.py:9)",
    "__init__ (distributed/parallel_state.py:9)",
)
TIMEOUT = (
    "[rank{0}]:[E] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={1}, OpType=ALLGATHER, "
    "NumelIn=1, NumelOut=2, Timeout(ms)=600000) ran for 600001 milliseconds before timing out.\n"
)
FIRST_AND_LATER = {
    "a log": ("INFO vLLM is using nccl==2.27.3\n", f"INFO vLLM is using nccl==2.27.3\n{STEPS}"),
    "NCCL's log": (f"{INFO}Connected all rings\n", f"{INFO}Connected all rings\n{STEPS}"),
    "NCCL 2.23's log": (f"{INFO}Init timings - total 0.4\n", f"{INFO}Init timings - total 0.4\n{STEPS}"),
    "vLLM's test": ("generating GPU P2P access cache in /c\n", f"generating GPU P2P access cache in /c\n{STEPS}"),
    "stacks": (dump(*WARM_UP) + dump(*WARM_UP, pid=8), dump(WARM_UP[0]) + dump(WARM_UP[0], pid=8)),
    "timeouts": tuple(TIMEOUT.format(0, number) + TIMEOUT.format(1, number) for number in (1, 90)),
}


@pytest.mark.parametrize("form", FIRST_AND_LATER)
def test_only_a_stop_at_the_first_collective_gets_the_peer_to_peer_checks(tmp_path, form):
    first, later = (judged(tmp_path, text) for text in FIRST_AND_LATER[form])
    assert first.culprit.rank is None
    assert any("NCCL_P2P_DISABLE=1" in advice.text and "ACS" in advice.text for advice in first.advice)
    assert not any("ACS" in advice.text for advice in later.advice)


@pytest.mark.parametrize(
    ("inner", "cause"),
    [("pthread_rwlock_rdlock () from /lib/libpthread.so.0\n#1  0x2 in ?? () from /lib/libcuda.so", "unknown"),
     ("accept () from /lib/libc.so.6\n#1  0x2 in ?? () from /lib/libnccl.so.2", "rendezvous")],
)  # fmt: skip
def test_a_communicator_that_waits_inside_cuda_does_not_wait_for_its_peers(tmp_path, inner, cause):
    text = (
        f"Thread 2 (Thread 0x7f (LWP 9)):\n#0  0x1 in {inner}\n#2  0x3 in ncclCommInitRank () from /lib/libnccl.so.2\n"
    )
    assert judged(tmp_path, text).cause == cause


MANAGERS = "sglang/srt/managers"


@pytest.mark.parametrize(
    ("frame", "state"),
    [
        (f"recv_requests ({MANAGERS}/scheduler.py:9)", "idle"),
        (f"recv_requests ({MANAGERS}/scheduler_components/request_receiver.py:9)", "idle"),
        (f"on_idle ({MANAGERS}/scheduler.py:9)", "idle"),
        (f"get_next_batch_to_run ({MANAGERS}/scheduler.py:9)", "unknown"),
    ],
)
def test_an_sglang_scheduler_spins_while_it_is_idle(tmp_path, frame, state):
    assert judged(tmp_path, dump(frame, f"event_loop_normal ({MANAGERS}/scheduler.py:5)")).state == state


def test_tensorrt_llms_transfer_is_no_wait_for_the_gpu(tmp_path):
    frame = "check_gen_transfer_status (tensorrt_llm/_torch/pyexecutor/kv_cache_transceiver.py:9)"
    assert judged(tmp_path, f'Thread 7 (idle): "MainThread"\n    {frame}\n').cause == "socket_wait"
