"""The Flight Recorder, on real dumps from gloo, and --ask-nccl against a pipe and a server of the tests' own."""

import pickle
import socket
import subprocess

import pytest

from tests.support import needs


@needs.torch
def test_flight_recorder_names_the_collective_that_differs(lab):
    job = lab.scenario("recorded.one_rank_broadcasts", ready=3)
    lab.attach(job, window=0)
    assert not list(lab.folder.glob("trace_*")), "the pipe is poked only when asked"
    verdicts = [lab.attach(job, "--ask-nccl"), lab.attach(job)]
    verdicts += [lab.verdict("analyze", *sorted(lab.folder.glob(pattern))) for pattern in ("trace_?", "trace_?.json")]
    for verdict in verdicts:
        assert (verdict["cause"], verdict["culprit"]["rank"]) == ("rank_mismatch", 1), verdict
        assert "rank 1 called broadcast of float32[4] as collective 2 of group default_pg" in verdict["summary"]


@needs.torch
def test_flight_recorder_tells_a_rank_that_is_behind_from_a_missing_dump(lab):
    job = lab.scenario("recorded.one_rank_stays_away", ready=3)
    lab.attach(job, "--ask-nccl", window=0)
    whole, partial = (
        lab.verdict("analyze", "trace_0", "trace_1", "trace_2"),
        lab.verdict("analyze", "trace_0", "trace_1"),
    )
    assert whole["culprit"]["rank"] == 2 and "has not reached" in whole["summary"]
    assert (partial["cause"], partial["culprit"]["rank"]) == ("unknown", None)

    # As if another job of the same size and script had since written to that path.
    dump = pickle.loads((lab.folder / "trace_0").read_bytes())
    for entry in dump["entries"]:
        entry["thread_id"] = "4096"
    (lab.folder / "trace_0").write_bytes(pickle.dumps(dump))
    gaps = [(gap["what"], gap["why"]) for gap in lab.attach(job, window=0)["gaps"] if "ignored" in gap["why"]]
    assert gaps == [("Flight Recorder dumps of rank 0", "ignored, because their calls were made by another process")]


@pytest.mark.parametrize(
    ("version", "variables", "refusal"),
    [
        ("2.29.2", {}, None),
        ("2.28.9", {}, "can crash NCCL 2.28.9"),
        ("", {}, "version is unknown"),
        ("2.29.2", {"STILL_STARTING": "1"}, "starting up"),
        ("2.29.2", {"SERVED_ELSEWHERE": "1"}, "no process of the job listens"),
    ],
)
def test_ras_is_asked_only_where_that_is_safe(gpu_lab, version, variables, refusal):
    library = gpu_lab.folder / "libnccl.so.2.30.7"  # only what the library itself says counts
    source = f'const char banner[] = "NCCL version {version}+cuda12.9";'
    subprocess.run(["cc", "-shared", "-x", "c", "-", "-o", library], input=source, text=True, check=True)
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        elsewhere.setblocking(False)
        variables = variables | {
            "NCCL_LIBRARY": str(library),
            "NCCL_RAS_ADDR": f"localhost:{elsewhere.getsockname()[1]}",
        }
        if "SERVED_ELSEWHERE" not in variables:
            elsewhere.close()
        job = gpu_lab.scenario("recorded.with_ras", ready=2, env=variables)
        gpu_lab.attach(job, window=0)
        assert gpu_lab.text("asked") == ""
        verdict = gpu_lab.attach(job, "--ask-nccl")
        if "SERVED_ELSEWHERE" in variables:
            with pytest.raises(BlockingIOError):
                elsewhere.accept()
    if refusal:
        assert gpu_lab.text("asked") == "" and refusal in str(verdict["gaps"])
    else:
        assert verdict["culprit"]["rank"] == 1, verdict
        assert [(each["read_from"], each["sequence"]) for each in verdict["collectives"]] == [("ras", 41)]
