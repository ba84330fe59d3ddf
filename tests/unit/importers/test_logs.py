"""Pasted logs: those with no known line, the known lines, AMD's tables and a debugger's kernels."""

import json
import random
import re

import pytest

import hangdoctor
from hangdoctor.analysis.findings.logs import job_end
from hangdoctor.analysis.pipeline import survey
from hangdoctor.importers import thinning
from hangdoctor.knowledge import libraries, log_signs
from hangdoctor.knowledge.line_search import LineSearch, needed_words
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.phrases import GIB, MIB, shortened
from tests.support.logs import KNOWN_LINES, STEPS, loaded, said
from tests.unit.jobs import FUTEX, job, process, waiter


def verdict_on(folder, text):
    return hangdoctor.diagnose(loaded(folder, text))


UNKNOWN = {
    "prose": ("my job hangs, please help", "my job hangs, please help"),
    "own words": ("reading the index\nopening shard 12 of 40\n", "opening shard 12 of 40"),
    "another script": ("开始训练\n正在加载模型 3\n", "正在加载模型 3"),
    "a bar": ("start\n 10%|#   | 1/10 [00:01<00:09]\r 20%|##  | 2/10 [00:02<00:08]", "2/10"),
    "only a bar": ("Epoch 3:  20%|##  | 2/10 [00:02<00:08]", "2/10"),
    "only a time": ("12:00:01\n", "12:00:01"),
    "JSON lines": ('{"t": 1, "what": "begin"}\n{"t": 2, "what": "fetching"}\n', "fetching"),
    "probes after it": ('warming up\nINFO: 10.0.0.1:5 - "GET /health HTTP/1.1" 200 OK\n', "warming up"),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_log_with_no_known_line_is_told_by_its_end(tmp_path, name):
    text, end = UNKNOWN[name]
    verdict = verdict_on(tmp_path, text)
    assert (verdict.state, verdict.cause, verdict.ended) == ("unknown", "unknown", False)
    assert end in verdict.summary.partition("ends on")[2]


def test_like_lines_are_grouped_whatever_their_numbers(tmp_path):
    tries = "".join(f"asking 10.0.0.{n} for lease 0x{n * 977:x}, try {n}\n" for n in range(1, 12))
    assert "11 of the log's last 13 lines are like `asking 10.0.0.11" in said(
        verdict_on(tmp_path, f"begin\n{tries}done\n")
    )


def test_a_line_that_each_rank_writes_once_is_no_repeat(tmp_path):
    assert "are like" not in said(verdict_on(tmp_path, "".join(f"[rank{n}]: model is ready\n" for n in range(8))))


def steps_of(rank, last):
    return [f"step {step} loss {random.Random(step + rank).random():.3f}" for step in range(last + 1)]


def in_one_file(lasts, suffix=""):
    rows = sorted((at, rank, line) for rank, last in enumerate(lasts) for at, line in enumerate(steps_of(rank, last)))
    return "".join(f"[rank{rank}]: {line}{suffix}\n" for _, rank, line in rows)


def in_own_files(lasts):
    return {f"rank{rank}.log": "\n".join(steps_of(rank, last)) for rank, last in enumerate(lasts)}


@pytest.mark.parametrize("form", [in_one_file, in_own_files])
@pytest.mark.parametrize(
    ("lasts", "silent"),
    [((9, 9, 8, 9), 2), ((8, 9, 9, 9), 0), ((900, 5, 900), 1), ((9, 7), 1), ((9, 9, 9, 9), None), ((9, 8, 8, 8), None)],
)
def test_the_rank_that_fell_silent_first(tmp_path, form, lasts, silent):
    verdict = verdict_on(tmp_path, form(lasts))
    assert (verdict.state, verdict.culprit.rank) == ("unknown", silent)
    assert (
        (f"rank {silent} stopped logging" in verdict.summary)
        == ("stopped logging" in said(verdict))
        == (silent is not None)
    )


def test_a_rank_that_fell_silent_on_a_line_of_its_own(tmp_path):
    text = "[rank2]: fetching a sample\n" + "".join(
        f"[rank{n}]: {word}\n" for word in ("sync", "end") for n in (0, 1, 3)
    )
    assert verdict_on(tmp_path, text).culprit.rank == 2


@pytest.mark.parametrize(
    "text",
    [
        in_one_file((9, 9, 5, 9), " [repeated 3x across cluster]"),
        "".join(f"[rank{n}]: ready\n" for n in range(4)) + "".join(f"[rank0]: step {n}\n" for n in range(9)),
        "[rank0]: ready\n[rank1]: ready\n" + "".join(f"[rank0]: step {n}\n" for n in range(9)),
    ],
)
def test_silence_shows_nothing_where_lines_are_folded_or_only_rank_0_logs(tmp_path, text):
    verdict = verdict_on(tmp_path, text)
    assert verdict.culprit.rank is None and "stopped logging" not in said(verdict)


@pytest.mark.parametrize("known", KNOWN_LINES, ids=lambda known: known.rule)
def test_a_known_line(tmp_path, known):
    verdict = verdict_on(tmp_path, f"starting up\n{known.text}\n")
    row = next(row for row in load_rules().log if row.name == known.rule)
    assert row.says in verdict.summary
    assert (verdict.cause, verdict.stalled_s, verdict.culprit.rank) == (known.cause, known.stalled_s, known.rank)


def test_no_known_line_makes_a_live_job_hung():
    lines = [line for known in KNOWN_LINES for line in known.text.splitlines()]
    for thread, state in ((waiter(line=9, state="R", counts=True), "progressing"), (waiter(), "unknown")):
        assert hangdoctor.diagnose(job(process(1, thread), log=lines)).state == state


def test_a_line_that_a_healthy_job_logs_too_counts_only_until_the_job_goes_on(tmp_path):
    rows = {row.name: row for row in load_rules().log if row.passing or row.last}
    for known in filter(lambda known: known.rule in rows, KNOWN_LINES):
        verdict = verdict_on(tmp_path, f"{known.text}\n{STEPS}")
        assert (verdict.state, verdict.cause) == ("unknown", "unknown") and rows[known.rule].says not in said(verdict)
        live = job(process(1, waiter(call=FUTEX)), log=f"{known.text}\n{STEPS}".splitlines())
        assert hangdoctor.diagnose(live).cause == "unknown"


def test_a_known_line_far_from_the_end_is_found(tmp_path):
    text = "amdgpu 0000:03:00.0: amdgpu: GPU reset begin!\n" + "".join(f"usb {n}: new device\n" for n in range(999))
    assert verdict_on(tmp_path, text).cause == "gpu_fault"


def test_the_search_by_words_finds_what_the_patterns_find():
    odd = ["ab?cd", "abc{0}de", r"a\.bcd|x(yz)?www", "(?i)WAITING", r"\x41bcd", "[abc]]def+g", r"abc\d+|de", "x|"]
    signs = [getattr(log_signs, name).alternatives for name in ("ENDED", "ECHO", "AMD", "FOLDED", "CHATTER")]
    patterns = [
        *odd,
        *signs,
        *(row.pattern for row in (*load_rules().log, *libraries.rows(lambda library: library.death))),
    ]
    lines = ["acd", "abde", "xwww", "waiting", "Abcd", "b]defffg", "de", *(known.text for known in KNOWN_LINES)]
    search = LineSearch(line for text in lines for line in text.splitlines())
    for pattern in patterns:
        assert search.matching(pattern) == [line for line in search.lines if re.search(pattern, line)], pattern


def test_every_built_in_row_needs_a_word_so_that_a_long_log_is_searched_quickly():
    rows = (*load_rules().log, *libraries.rows(lambda library: library.death))
    assert [row.pattern for row in rows if not needed_words(row.pattern) and not getattr(row, "last", False)] == []


CONCISE = {
    "ROCm 5": (
        "GPU  Temp (DieEdge)  AvgPwr  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%",
        "{0}    41.0c   {1}.0W   1700Mhz  1600Mhz  12.5%   auto  500.0W   60%   {2}%",
    ),
    "ROCm 5.7": (
        "Device  [Model : Revision]  Temp  Power  Partitions  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%",
        "{0}   [0x0c34 : 0x01]  41.0°C  {1}.0W  N/A, N/A  1700Mhz  1600Mhz  0%  auto  500.0W  60%  {2}%\n  MI210",
    ),
    "ROCm 6": (
        "Device  Node  IDs   Temp   Power   Partitions   SCLK   MCLK   Fan  Perf  PwrCap  VRAM%  GPU%",
        "{0}   7   0x74a1,   4100{0}  41.0°C   {1}.0W   NPS1, SPX, 0   2100Mhz  900Mhz  0%   auto  500.0W  60%   {2}%",
    ),
    "amd-smi": (
        "| BDF   GPU-Name | Mem-Uti   Temp   UEC   Power-Usage |\n"
        "| GPU  HIP-ID  OAM-ID  Partition-Mode | GFX-Uti  Fan  Mem-Usage |",
        "| 0000:0{0}:00.0  AMD Instinct MI300X | 0 %   41 °C   0   {1}/500 W |\n"
        "|   {0}   {0}   3   SPX/NPS1 | {2} %   N/A   90000/196592 MB |\n|------+------|",
    ),
    "amd-smi monitor": (
        "GPU  XCP  POWER  PWR_CAP  GPU_T  MEM_T  GFX_CLK  GFX%  MEM%  ENC%  DEC%  VRAM_USAGE",
        "  {0}   0  {1} W   500 W   41 °C   40 °C  2100 MHz   {2} %    1 %    N/A    0 %    90.0/191.7 GB",
    ),
}


@pytest.mark.parametrize("name", CONCISE)
def test_amds_tables(tmp_path, name):
    heading, row = CONCISE[name]
    readings = [(0, 130, 100), (1, 131, 100), (2, 90, 0), (3, 129, 100)]
    capture = loaded(tmp_path, "\n".join([heading, *(row.format(*reading) for reading in readings)]))
    gpus = capture.snapshots[0].driver.gpus
    assert [(gpu.index, gpu.samples[0].power_w, gpu.samples[0].utilization) for gpu in gpus] == readings
    assert {gpu.power_limit_w for gpu in gpus} == {500}
    assert (gpus[0].samples[0].used_percent or gpus[0].samples[0].used_bytes) in (60, 90000 * MIB, 90 * GIB)
    verdict = hangdoctor.diagnose(capture)
    assert (verdict.waits_in, verdict.culprit.rank) == ("collective", 2)
    assert job_end.has_amd_gpus(survey(capture))


@pytest.mark.parametrize(
    ("text", "is_amd"),
    [
        ("[aiter] import [module_norm]", True),
        ("host:1:1 [0] NCCL INFO RCCL version : 2.22\n" + "x\n" * 500, True),
        ("ROCM used to build PyTorch: N/A\nHIP runtime version: N/A", False),
        (
            "amdgpu 0000:05:00.0: amdgpu: SMU is initialized\nNVRM: Xid (PCI:0000:01:00): 79, pid=1, GPU has fallen",
            False,
        ),
    ],
)
def test_whether_a_log_is_of_amds_gpus(tmp_path, text, is_amd):
    assert job_end.has_amd_gpus(survey(loaded(tmp_path, text))) == is_amd


LISTED = (
    "  Kernel Parent Dev Grid Status SMs Mask GridDim BlockDim Invocation\n* 0  - 0 77 Active 0x0f (8,1,1) (640,1,1) {}"
)
KERNEL_FORMS = [
    LISTED,
    LISTED + "\n  1  - 0 78 Pending 0x00 (8,1,1) (64,1,1) next_in_line()",
    "#0  0x00007f1 in spin () at a.cuh:9\n#1  0x00007f2 in {0}<<<(8,1,1),(640,1,1)>>> () at a.cu:20",
    "* 1  AMDGPU Dispatch 1:1:1 (PKID 4) [512,1,1] [64,1,1] B|As|Rs {}",
    'Thread 7 (active): "MainThread"\n  synchronize (torch/cuda/__init__.py:9)\n  <module> (train.py:3)\n' + LISTED,
]


@pytest.mark.parametrize("form", KERNEL_FORMS)
@pytest.mark.parametrize(
    ("written", "name", "cause", "waits_in"),
    [
        ("void flash::forward<Traits<128, (bool)1> >", "flash::forward", "gpu_kernel", "gpu"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "unknown", "collective"),
        ("rccl_main_kernel", "rccl_main_kernel", "unknown", "collective"),
    ],
)
def test_a_debugger_names_the_kernel(tmp_path, form, written, name, cause, waits_in):
    capture = loaded(tmp_path, form.format(written))
    verdict = hangdoctor.diagnose(capture)
    assert (verdict.cause, verdict.waits_in) == (cause, waits_in) and re.search(rf"kernel {name}(,|$)", verdict.summary)
    assert job_end.kernel_name(survey(capture)) == name


def test_no_text_is_cut_in_mid_word():
    chance = random.Random(7)
    for _ in range(500):
        words = ["w" * chance.randint(1, 9) + "x" for _ in range(40)]
        text, most = chance.choice(" /_.").replace("_", ", ").join(words), chance.randint(30, 90)
        short = shortened(text, most)
        assert most // 2 <= len(short) <= most and text.startswith(short[:-3]) and short.rstrip(".,").endswith("x")
    assert shortened("x" * 99, 10) == "xxxxxxx..." and shortened("a b", 3) == "a b"


def test_a_quoted_line_begins_and_ends_with_a_whole_word(tmp_path):
    for pad in range(12):
        text = "alphabet " * 30 + "x" * pad + " No locks available " + "alphabet " * 60
        quoted = verdict_on(tmp_path, text).summary.split("`")[1].removesuffix("...")
        assert set(quoted.split()) <= set(text.split()) and "No locks available" in quoted


@pytest.mark.parametrize("text", ['{"version": "2.4", "entries": [{"a"', json.dumps({"lr": 1, "on": [2]}, indent=2)])
def test_json_that_is_no_log_is_still_refused(tmp_path, text):
    with pytest.raises(hangdoctor.HangdoctorError, match="JSON"):
        loaded(tmp_path, text)


def test_thinning_a_long_log_changes_no_verdict(tmp_path, monkeypatch):
    dump = 'Thread 7 (idle): "MainThread"\n  barrier (torch/distributed/distributed_c10d.py:9)\n  <module> (a.py:3)\n'
    text = in_one_file((900, 900, 300, 900))
    middle = text.index("[rank0]: step 400 ")
    texts = [text[:middle] + extra + text[middle:] for extra in ("", dump, "GPU reset begin!\n")]
    whole = [verdict_on(tmp_path, log) for log in texts]
    monkeypatch.setattr(thinning, "_LONG_CHARACTERS", 0)
    assert thinning.thinned(text, ["loss of all"]).count("\n") < 1100
    assert [verdict_on(tmp_path, log) for log in texts] == whole
    assert (whole[0].culprit.rank, whole[1].waits_in, whole[2].cause) == (2, "collective", "gpu_fault")


@pytest.mark.parametrize("line", ["initializing ddp: GLOBAL_RANK: 1, MEMBER: 2/2", "waiting for baton release at /a"])
def test_the_last_line_of_a_rank_that_logs_only_its_start_is_no_sign(tmp_path, line):
    for files in ({"rank0.log": STEPS, "rank1.log": line}, f"[rank1]: {line}\n{STEPS}"):
        assert verdict_on(tmp_path, files).cause == "unknown"
    assert hangdoctor.diagnose(job(process(1, waiter(call=FUTEX)), log=[line])).cause == "unknown"


@pytest.mark.parametrize(
    ("text", "waits_in"),
    [
        ("loading\nentering the Barrier\n", "collective"),
        ("NCCL is set up\nrecording CUDA graphs\n", "gpu"),
        ("NCCL is set up\nreading one\nreading two\nreading the rest\n", "none"),
    ],
)
def test_unknown_last_lines_still_say_what_they_are_about(tmp_path, text, waits_in):
    verdict = verdict_on(tmp_path, text)
    assert (verdict.state, verdict.waits_in, verdict.cause) == ("unknown", waits_in, "unknown")
