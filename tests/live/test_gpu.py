"""scan, bare attach and the driver's quirks, through pynvml and the stand-in driver."""

import json
import os
import sys
import time

import pytest

from tests.support import needs, scenarios
from tests.support.harness import members

WITHOUT_PERF = """
import ctypes, os, struct, sys
PERF_EVENT_OPEN, EPERM = 298, 1
rows = [(0x20, 0, 0, 0), (0x15, 0, 1, PERF_EVENT_OPEN), (0x06, 0, 0, 0x50000 | EPERM), (0x06, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0 and prctl(22, 2, struct.pack("HP", len(rows), ctypes.addressof(program)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def scan(lab, **options):
    done = lab.run("scan", "--json", **options)
    assert done.returncode == 0
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "status", "command"),
    [
        ("gpus.healthy", "working", None),
        ("gpus.endless_kernel", "waiting", "hangdoctor attach"),
        ("gpus.bare_context", "context", None),
        ("gpus.zombie_holder", "zombie", "kill -9"),
    ],
)
def test_scan_gives_each_holder_a_status(gpu_lab, name, status, command):
    job = scenarios.start(gpu_lab, name)
    (holder,) = scan(gpu_lab)["gpus"][0]["holders"]
    assert (holder["pid"], holder["status"], holder["next"]) == (job.pid, status, command and f"{command} {job.pid}")
    assert f"pid {job.pid}" in gpu_lab.run("scan").stdout and job.pid in gpu_lab.pids()


@needs.root
def test_scan_finds_the_orphan_that_keeps_a_dead_holders_memory(gpu_lab):
    own_dev = 'mount -t tmpfs none /dev && touch /dev/nvidia0 && exec "$@"'
    job = gpu_lab.scenario("gpus.orphaned_worker", before=["unshare", "-m", "sh", "-c", own_dev, "sh"])
    job.wait()
    (orphan,), (holder,) = gpu_lab.pids(), scan(gpu_lab)["gpus"][0]["holders"]
    assert (holder["status"], holder["held_by"], holder["next"]) == ("orphan", [orphan], f"kill -9 {orphan}")


def test_scan_suggests_no_kill_for_a_pid_that_it_cannot_resolve(gpu_lab):
    scenarios.start(gpu_lab, "gpus.listed_by_its_host_pid")
    (holder,) = scan(gpu_lab)["gpus"][0]["holders"]
    assert holder["reported_id"] == 4194000 and "kill" not in str(holder["next"]) and holder["held_by"] == []


@pytest.mark.parametrize("version", ["535.54.03", "570.86.15"])
def test_record_sizes_and_thread_ids(gpu_lab, version):
    code = (
        "import ctypes, threading, time\nctypes.CDLL('libcuda.so.1')\n"
        "threading.Thread(target=time.sleep, args=(1e6,)).start()\nready()"
    )
    job = gpu_lab.script(code)
    tid = max(map(int, os.listdir(f"/proc/{job.pid}/task")))
    rows = "".join(
        f"process pid={pid} gpu=0 used={used}\n" for pid, used in ((4194001, 100), (tid, 200), (4194002, 300))
    )
    (gpu_lab.folder / "devices").write_text(
        f"driver version={version}\ngpu name=A100 util=0 limit=400 total=81920\n{rows}"
    )
    holders = scan(gpu_lab)["gpus"][0]["holders"]
    assert [(each["reported_id"], each["used_bytes"] >> 20) for each in holders] == [
        (4194001, 100),
        (tid, 200),
        (4194002, 300),
    ]
    assert holders[1]["pid"] == job.pid


def test_a_missing_reading_has_a_reason_and_is_not_zero(gpu_lab):
    gpu_lab.attach(scenarios.start(gpu_lab, "gpus.under_mig"), "-o", "b.zip", window=0)
    (gpu,) = json.loads(members(gpu_lab.folder / "b.zip")["capture.json"])["snapshots"][0]["driver"]["gpus"]
    assert "utilization" not in gpu["samples"][0] and gpu["missing"]["utilization"] == "not supported" and gpu["mig"]


def test_scan_without_a_driver_is_a_note(desk):
    assert scan(desk)["notes"] == ["no GPU: no NVIDIA driver is installed"]


def test_scan_names_a_stalled_driver(gpu_lab):
    (gpu_lab.folder / "devices").write_text(
        "driver version=570.86.15 block=nvmlDeviceGetUtilizationRates\ngpu name=A100\n"
    )
    assert "nvmlDeviceGetUtilizationRates never returned" in scan(gpu_lab)["notes"][0]
    assert gpu_lab.own_processes() == {}


def test_bare_attach_takes_the_only_job_or_lists_them(gpu_lab):
    scenarios.start(gpu_lab, "gpus.straggler")
    assert gpu_lab.verdict("attach", "--window", 0)["culprit"]["rank"] == 0
    other = gpu_lab.scenario("gpus.bare_context", ready=9)
    done = gpu_lab.run("attach")
    assert done.returncode == 2 and "2 GPU jobs" in done.stderr and f"hangdoctor attach {other.pid}" in done.stderr


def test_the_commands_that_bare_attach_lists_hold_none_of_a_jobs_code(gpu_lab):
    scenarios.start(gpu_lab, "gpus.bare_context")
    other = gpu_lab.start("sh", "-c", "read line\ntouch x")
    with open(gpu_lab.folder / "devices", "a") as devices:
        devices.write(f"process pid={other.pid} gpu=0 used=500\n")
    listed = gpu_lab.run("attach").stderr.partition("Choose one:\n")[2]
    assert "touch x" in listed
    pasted = gpu_lab.start("sh", "-c", "hangdoctor() { echo $1; }\n" + listed, log="pasted.log")
    assert (pasted.wait(), gpu_lab.text("pasted.log")) == (0, "attach\nattach\n")


@pytest.mark.parametrize(
    "name",
    ["gpus.endless_kernel", "gpus.all_ranks_wait", "gpus.under_mig", "gpus.straggler_across_a_network", "gpus.healthy"],
)
def test_without_perf_events_the_wait_is_inferred(gpu_lab, name):
    verdict = gpu_lab.attach(scenarios.start(gpu_lab, name), before=[sys.executable, "-c", WITHOUT_PERF])
    assert (verdict["state"], verdict["cause"]) == (
        scenarios.EXPECTED[name]["state"],
        scenarios.EXPECTED[name].get("cause"),
    )
    assert "perf events" in str(verdict["gaps"])


@needs.root
@pytest.mark.parametrize(("seconds_ago", "cause"), [(0, "gpu_fault"), (3600, "gpu_kernel")])
def test_only_xids_since_the_job_began_count(gpu_lab, seconds_ago, cause):
    job = scenarios.start(gpu_lab, "gpus.endless_kernel")
    gpu_lab.attach(job, "-o", "b.zip", window=0)
    bus = json.loads(members(gpu_lab.folder / "b.zip")["capture.json"])["snapshots"][0]["driver"]["gpus"][0]["bus_id"][
        4:-2
    ]
    at = max(0, int((time.monotonic() - seconds_ago) * 1e6))
    (gpu_lab.folder / "kmsg").write_text(f"4,900,{at},-;NVRM: Xid (PCI:{bus}): 119, pid=77, name=nvidia-smi, Timeout\n")
    verdict = gpu_lab.attach(
        job, before=["unshare", "-m", "sh", "-c", 'mount --bind kmsg /dev/kmsg && exec "$@"', "sh"]
    )
    assert (verdict["cause"], verdict["culprit"]["pid"]) == (cause, job.pid)
    assert ("firmware" in verdict["summary"]) == (cause == "gpu_fault")
