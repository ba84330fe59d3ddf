"""The sample jobs in tests/jobs, with the verdict that each should get."""

import importlib.util
import os
import sys
from pathlib import PurePath

from tests.support import cuda_torch, real_nccl
from tests.support.harness import JOBS, marked_lines

WINDOW_S = 1.5
FRAMEWORKS_PYTHON = os.environ.get("TEST_FRAMEWORKS_PYTHON")
"""Made by tests/jobs/install.sh."""
_VERDICT_KEYS = {"cause", "waits_in", "proven", "confidence"}
_HOW_TO_RUN = {"ready", "spins", "flags", "target", "live", "torch", "shell"}
_KEYS = _VERDICT_KEYS | {"state", "rank", "says", "no_line", "outsider"} | _HOW_TO_RUN


def _expectations():
    sys.path.insert(0, str(JOBS))
    try:
        for path in sorted(path for path in JOBS.glob("*.py") if "@scenario(" in path.read_text()):
            spec = importlib.util.spec_from_file_location(f"sample_{path.stem}", path)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            for key, each in vars(module).items():
                if hasattr(each, "expected"):
                    assert each.expected.keys() <= _KEYS, f"{path.stem}.{key} expects something that is not checked"
                    yield f"{path.stem}.{key}", each.expected
    finally:
        sys.path.remove(str(JOBS))


EXPECTED = dict(_expectations())


def needs_gpu(name):
    return name.startswith("gpus.")


def needs_nccl(name):
    return name.startswith("ddp.")


def needs_libnccl(name):
    """With `torch`, its job runs on torch's CUDA wheel."""
    return name.startswith("libnccl")


def needs_standin_nccl(name):
    return needs_nccl(name) or name.startswith("on_vllm_workers.")


def needs_torch(name):
    return name.startswith(("training.", "recorded.", "ddp.")) or EXPECTED[name].get("torch", False)


def needs_framework(name):
    return name.startswith("on_")


def can_run(name):
    return not needs_framework(name) or bool(FRAMEWORKS_PYTHON or EXPECTED[name].get("live"))


def start(lab, name, **options):
    expected = EXPECTED[name]
    still = expected["state"] in ("hung", "idle") and not expected.get("spins")
    options = ({"python": cuda_torch.PYTHON} if needs_nccl(name) else {}) | options
    if needs_libnccl(name):
        options = real_nccl.options(lab) | options
    if needs_framework(name):
        # Some look for cloud metadata services.
        options = {"python": FRAMEWORKS_PYTHON or sys.executable, "before": lab.own_network()} | options
    process = lab.scenario(name, ready=expected.get("ready", 1), still=still, **options)
    if expected["state"] == "hung" and (needs_standin_nccl(name) or needs_libnccl(name)):
        lab.wait_until_gpus_are_level()
    return process


def attach(lab, name, window=WINDOW_S):
    """Starts the job and runs the real command on it. Returns the verdict, whose full bundle is in its folder."""
    process = start(lab, name)
    target = int(lab.text("target")) if EXPECTED[name].get("target") else process
    verdict = lab.attach(target, "--full", "-o", "bundle.zip", *EXPECTED[name].get("flags", ()), window=window)
    if EXPECTED[name].get("outsider"):
        assert verdict["culprit"]["pid"] == int(lab.text("blamed")), verdict
    return verdict


def check(name, capture, verdict, report):
    """Fails unless the verdict (as JSON) and its report.md are what the scenario expects."""
    try:
        check_verdict(name, capture, verdict)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{report}") from None
    if "says" in EXPECTED[name]:
        check_report(name, report)


def check_report(name, report):
    says = EXPECTED[name]["says"]
    assert says in " ".join(report.partition("<details>")[0].split()), f"it does not say {says!r}\n{report}"


def check_verdict(name, capture, verdict):
    expected = EXPECTED[name]
    states = [expected["state"]] if isinstance(expected["state"], str) else expected["state"]
    assert verdict["state"] in states, f"state is {verdict['state']}, not {' or '.join(states)}"
    for key in expected.keys() & _VERDICT_KEYS:
        assert verdict[key] == expected[key], f"{key} is {verdict[key]}, not {expected[key]}"
    if "rank" in expected:
        assert verdict["culprit"]["rank"] == expected["rank"], f"the culprit is not rank {expected['rank']}"
    _check_line(name, capture, verdict)


def _check_line(name, capture, verdict):
    """A job that is hung or has a cause is blamed on a line marked `# here`, or says with `no_line` why it is not.

    The line's text comes from the capture, so that a recording outlives edits that move the job's lines.
    """
    expected, culprit = EXPECTED[name], verdict["culprit"]
    place = f"{culprit['file']}:{culprit['line']}"
    in_the_job = PurePath(culprit["file"] or "").name == f"{name.partition('.')[0]}.py"
    if "no_line" in expected:
        assert not in_the_job, f"{place} is blamed, although {expected['no_line']}"
    elif "cause" in expected or verdict["state"] == "hung":
        texts = {f"{each.file}:{each.line}": each.text or "" for host in capture.snapshots for each in host.sources}
        assert in_the_job, f"{place} is blamed, which is no line of the job; if that is right, say why with `no_line`"
        if place in texts:
            assert texts[place].endswith("# here"), f"{place} is blamed, but not marked: {texts[place]}"
        else:  # no frame stands on a line that only the Flight Recorder names
            assert culprit["line"] in marked_lines(JOBS / PurePath(culprit["file"]).name), f"{place} is not marked"
    elif verdict["state"] in ("progressing", "idle"):
        assert culprit["file"] is None, f"{place} is blamed in a healthy job"
