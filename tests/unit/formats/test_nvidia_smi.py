"""Each of nvidia-smi's forms gives the same readings."""

import re

import pytest

import hangdoctor
from hangdoctor.formats.gpu.nvidia_smi import parse
from hangdoctor.phrases import MIB
from tests.support.pastes import gpu_table

BUS = "00000000:17:00.0"
LOG = f"""==============NVSMI LOG==============
Driver Version   : 590.48.01
CUDA Version     : 13.1
Attached GPUs    : 1
GPU {BUS}
    Product Name : NVIDIA H200
    MIG Mode
        Current  : Enabled
        Pending  : Disabled
    MIG Device
        Index    : 0
        FB Memory Usage
            Total : 71424 MiB
            Used  : 5 MiB
    Minor Number : 2
    GPU Recovery Action : None
    FB Memory Usage
        Total    : 143771 MiB
        Used     : 40200 MiB
    BAR1 Memory Usage
        Total    : 262144 MiB
        Used     : 7 MiB
    Compute Mode : Exclusive_Process
    Utilization
        GPU      : 100 %
        Memory   : 7 %
    ECC Errors
        Volatile
            SRAM Correctable   : 9
            SRAM Uncorrectable : 1
            DRAM Uncorrectable : 2
        Aggregate
            DRAM Uncorrectable : 40
    GPU Power Readings
        Average Power Draw  : 627.50 W
        Current Power Limit : 700.00 W
    GPU Memory Power Readings
        Average Power Draw  : 97.69 W
    Module Power Readings
        Current Power Limit : 1000.00 W
    Clocks
        Memory   : 3201 MHz
    Processes
        GPU instance ID : N/A
        Process ID      : 7100
            Type        : C
            Name        : python
            Used GPU Memory : 40190 MiB
"""
XML = f"""<?xml version="1.0" ?>
<nvidia_smi_log>
<driver_version>590.48.01</driver_version>
<gpu id="{BUS}">
<product_name>NVIDIA H200</product_name>
<mig_mode><current_mig>Enabled</current_mig><pending_mig>Disabled</pending_mig></mig_mode>
<fb_memory_usage><total>143771 MiB</total><used>40200 MiB</used></fb_memory_usage>
<bar1_memory_usage><total>262144 MiB</total><used>7 MiB</used></bar1_memory_usage>
<compute_mode>Exclusive_Process</compute_mode>
<utilization><gpu_util>100 %</gpu_util><memory_util>7 %</memory_util></utilization>
<ecc_errors><volatile><dram_uncorrectable>3</dram_uncorrectable></volatile>
<aggregate><dram_uncorrectable>40</dram_uncorrectable></aggregate></ecc_errors>
<gpu_power_readings><power_draw>627.50 W</power_draw><current_power_limit>700.00 W</current_power_limit>
</gpu_power_readings>
<processes>
<process_info><pid>7100</pid><type>C</type><process_name>python</process_name><used_memory>40190 MiB</used_memory>
</process_info></processes></gpu></nvidia_smi_log>
"""
COLUMNS = {
    "driver_version": "590.48.01",
    "name": "NVIDIA H200",
    "pci.bus_id": BUS,
    **{f"power_smoothing.some_long_field_{at} [W]": "[N/A]" for at in range(200)},
    "memory.total [MiB]": "143771 MiB",
    "memory.used [MiB]": "40200 MiB",
    "compute_mode": "Exclusive_Process",
    "utilization.gpu [%]": "100 %",
    "utilization.memory [%]": "7 %",
    "ecc.errors.uncorrected.volatile.total": "3",
    "power.draw [W]": "[N/A]",
    "power.draw.instant [W]": "627.50 W",
    "power.limit [W]": "700.00 W",
    "mig.mode.current": "Enabled",
}
APPS = f"gpu_bus_id, pid, process_name, used_gpu_memory [MiB]\n{BUS}, 7100, python, 40190 MiB\n"
CSV = f"{', '.join(COLUMNS)}\n{', '.join(COLUMNS.values())}\n{APPS}"
OLD_ECC = (
    "Volatile\nSingle Bit\nTotal : 9\nDouble Bit\nDevice Memory : 3\nTotal : 3\nAggregate\nDouble Bit\nTotal : 40\n"
)
FORMS = {
    "-q": LOG,
    "-q of driver 610": LOG.replace("Driver Version", "KMD Version").replace(
        "627.50 W\n", "627.50 W\nGPU Ceiling Power Limit\n"
    ),
    "-q of old drivers": re.sub(r"Volatile.*: 40\n", OLD_ECC, LOG, flags=re.S)
    .replace("GPU Power Readings", "Power Readings")
    .replace("Average Power", "Power")
    .replace("Current Power", "Enforced Power"),
    "-q -x": XML,
    "-q -x with a line for each tag": re.sub(r"(?<=>)(?=<)", "\n\t", XML),
    "CSV": CSV,
    "CSV without units": re.sub(r"(?<=\d) (MiB|%|W)", "", CSV),
    "CSV from a spreadsheet": CSV.replace(", ", ";").replace(".50 W", ",50 W"),
    "CSV with quotes": re.sub(r"(?m)^(.+)$", r'"\1"', CSV.replace(", ", '","')),
    "CSV with each line in one cell": re.sub(r"(?m)^(.+)$", r'"\1"', CSV),
    "CSV with tabs": CSV.replace(", ", "\t"),
    "CSV with empty cells at the end": CSV.replace("\n", ",,\n"),
    "CSV with quoted decimal commas": CSV.replace("627.50 W", '"627,50 W"'),
    "CSV with thousands": CSV.replace(", ", ";").replace("143771", "143.771").replace("40200", "40,200"),
    "CSV with exponents": CSV.replace("40200 MiB", "4.02E+04"),
    "CSV with a header in capitals": re.sub(r"(?m)^.*\[MiB\].*$", lambda line: line[0].upper(), CSV),
    "CSV with values in small letters": re.sub(r"Exclusive_Process|Enabled|MiB| W", lambda word: word[0].lower(), CSV),
    "CSV without a header": "$ nvidia-smi --format=csv,noheader --query-gpu="
    + ",".join(name.split()[0] for name in COLUMNS)
    + CSV[CSV.index("\n") :],
}


def loaded(tmp_path, text):
    (tmp_path / "smi.txt").write_text(text)
    return hangdoctor.load(tmp_path / "smi.txt")


@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, form):
    (snapshot,) = loaded(tmp_path, FORMS[form]).snapshots
    (gpu,) = snapshot.driver.gpus
    (sample,), (holder,) = gpu.samples, gpu.holders
    assert (snapshot.driver.version, gpu.index, gpu.name, gpu.bus_id) == ("590.48.01", 0, "NVIDIA H200", BUS)
    assert (gpu.total_bytes, gpu.power_limit_w, gpu.uncorrected_ecc) == (143771 * MIB, 700, 3)
    assert (gpu.compute_mode, gpu.mig, gpu.fault) == ("exclusive", True, None)
    assert (sample.utilization, sample.memory_utilization, sample.power_w) == (100, 7, 627.5)
    assert (sample.used_bytes, holder.pid, holder.name, holder.used_bytes) == (40200 * MIB, 7100, "python", 40190 * MIB)


def test_several_gpus_and_several_runs(tmp_path):
    run = LOG + LOG[LOG.index("GPU 0") :].replace(":17:", ":27:")
    rows = "".join(f"00000000:{bus}:00.0, {busy} %\n" for busy in (5, 6) for bus in (17, 27))
    for text in (run * 2, f"pci.bus_id, utilization.gpu [%]\n{rows}"):
        (snapshot,) = loaded(tmp_path, text).snapshots
        assert [(gpu.index, len(gpu.samples)) for gpu in snapshot.driver.gpus] == [(0, 2), (1, 2)]


def test_one_gpu_of_several_keeps_its_number(tmp_path):
    text = LOG.replace("GPUs    : 1", "GPUs    : 8")
    assert [gpu.index for gpu in loaded(tmp_path, text).snapshots[0].driver.gpus] == [2]


@pytest.mark.parametrize(
    "text",
    [
        "index, utilization.gpu [%]\n0, [GPU is lost]\n",
        "index, utilization.gpu [%], gpu_recovery_action\n0, 0 %, Reboot\n",
        f"GPU {BUS}\n    GPU Recovery Action : Reset\n",
    ],
)
def test_faults(tmp_path, text):
    assert hangdoctor.diagnose(loaded(tmp_path, text)).cause == "gpu_fault"


def test_the_header_of_driver_610():
    table = gpu_table((88, 40200, 100, "python"))
    (driver,) = parse(table.replace("Driver Version", "KMD Version").replace("CUDA Version", "CUDA UMD Version"))
    assert (driver.version, driver.cuda) == ("550.54.15", "12.4")


def test_a_gb10_has_no_memory_figure_and_no_power_limit():
    (driver,) = parse(
        "|   0  NVIDIA GB10       On  |   0000000F:01:00.0 Off |            N/A |\n"
        "| N/A  41C  P0   18W /  N/A  | Not Supported          |   96%  Default |\n"
    )
    (gpu,) = driver.gpus
    (sample,) = gpu.samples
    assert (gpu.power_limit_w, sample.power_w, sample.utilization, sample.used_bytes) == (None, 18, 96, None)


def test_a_table_under_mig():
    table = gpu_table((432, 11125, 0, "python")).replace(" 0% ", "N/A ").replace("Disabled", "Enabled")
    slices = "|  0    2   0   0  |  11091MiB / 40448MiB  | 60      0 |  3   0    3    0    3 |\n"
    (gpu,) = parse(table.replace("N/A  N/A", "2    0") + slices)[0].gpus
    assert (gpu.mig, gpu.samples[0].utilization, gpu.samples[0].used_bytes) == (True, None, 11125 * MIB)
    assert [holder.pid for holder in gpu.holders] == [7100]


@pytest.mark.parametrize(
    ("kind", "used", "cause"),
    [("C", 471, "gpu_context"), ("C", 25, "unknown"), ("C+G", 25, "unknown"), ("C+G", 300, "unknown")],
)
def test_a_desktops_program_holds_no_cuda_context(tmp_path, kind, used, cause):
    table = gpu_table((25, used, 0, "program")).replace(" C ", f" {kind} ")
    assert hangdoctor.diagnose(loaded(tmp_path, table)).cause == cause


def test_a_context_is_seen_beside_a_desktop(tmp_path):
    table = gpu_table((25, 471, 0, "python")) + "|  0  N/A  N/A  2165  C+G  kwin_wayland  25MiB |\n"
    verdict = hangdoctor.diagnose(loaded(tmp_path, table))
    assert (verdict.cause, verdict.culprit.pid) == ("gpu_context", 7100)


def test_an_empty_gpu_runs_no_kernel(tmp_path):
    text = "utilization.gpu [%], memory.used [MiB], power.draw [W], power.limit [W]\n100 %, 0 MiB, 80 W, 350 W\n"
    verdict = hangdoctor.diagnose(loaded(tmp_path, text))
    assert (verdict.cause, verdict.waits_in) == ("unknown", "none")


def test_readings_without_utilisation_clear_nothing(tmp_path):
    verdict = hangdoctor.diagnose(loaded(tmp_path, "utilization.gpu [%], memory.used [MiB]\n[N/A], 11125 MiB\n"))
    assert "do not show whether GPU 0 works or waits" in str(verdict.evidence)
