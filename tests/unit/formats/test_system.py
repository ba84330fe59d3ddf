"""What ps, nvidia-smi and the kernel print."""

import pytest

from hangdoctor.formats.gpu.nvidia_smi.table import parse_tables
from hangdoctor.formats.logs.kernel import kernel_frame, parse_xid
from hangdoctor.formats.ps import PsRow, parse_ps
from hangdoctor.model import Frame
from tests.support.pastes import gpu_table


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("PID PPID STAT COMMAND\n7100 7000 Tl python a.py", PsRow(7100, 7000, "T", None, "python a.py")),
        ("maria 7100 99 1.0 900 800 pts/0 Dl 09:26 5:01 python a.py", PsRow(7100, None, "D", "maria", "python a.py")),
        ("maria 7100 7000 0 09:26 ? 00:00:05 [a] <defunct>", PsRow(7100, 7000, "Z", "maria", "[a] <defunct>")),
    ],
    ids=["with a header", "aux through grep", "-ef through grep"],
)
def test_ps(text, row):
    assert parse_ps(text.splitlines()) == [row]


def test_nvidia_smi():
    (driver,) = parse_tables(gpu_table((88, 40200, 100, "python"), (61, 471, 0, "python")))
    readings = [
        (gpu.samples[0].power_w, gpu.samples[0].used_bytes >> 20, gpu.samples[0].utilization) for gpu in driver.gpus
    ]
    assert (driver.version, readings) == ("550.54.15", [(88, 40200, 100), (61, 471, 0)])
    assert [holder.reported_id for gpu in driver.gpus for holder in gpu.holders] == [7100, 7101]


def test_xids():
    xid = parse_xid("[8.5] NVRM: Xid (PCI:0000:17:00): 79, pid=7100, name=python, GPU has fallen off the bus.")
    assert (xid.code, xid.bus_id, xid.pid, xid.switch) == (79, "0000:17:00", 7100, False)
    assert parse_xid("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal").switch
    assert parse_xid("NVRM: loading NVIDIA UNIX x86_64 Kernel Module") is None


def test_kernel_frames():
    assert kernel_frame("[<0>] rpc_wait_bit_killable+0x1e/0xa0 [sunrpc]") == Frame(
        "rpc_wait_bit_killable", library="sunrpc"
    )
    assert kernel_frame("Call Trace:") is None
