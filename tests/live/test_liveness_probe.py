"""The manual's liveness probe, run as kubelet runs it: in the namespaces of a server that is PID 1."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

import hangdoctor
from tests.support import needs
from tests.support.harness import HANGDOCTOR, ROOT, wait_for
from tests.support.manual import blocks

(RECIPE,) = (block for block in blocks((ROOT / "docs/libraries.md").read_text(), "yaml") if "livenessProbe" in block)
SCRIPT = textwrap.dedent(re.search(r"- \|\n((?: {8}.*\n)+)", RECIPE)[1])
SERVER = """
import ctypes, http.server, math, multiprocessing, os

def engine(prompts, answers):
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    while prompts.get():
        token = 0
        while not os.path.exists("stop"):
            token += 1
            is_stuck = os.path.exists("stuck")
            open("stuck.seen" if is_stuck else "busy", "w").close()
            cuda.standinLaunch(ctypes.c_double(math.inf if is_stuck else 0.02))
            cuda.cuStreamSynchronize(None)
        answers.put(token)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        prompts.put("prompt")
        self.wfile.write(b"%d" % answers.get())

prompts, answers = multiprocessing.SimpleQueue(), multiprocessing.SimpleQueue()
multiprocessing.get_context("fork").Process(target=engine, args=(prompts, answers)).start()
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
ready()
server.serve_forever()
"""
CLIENT = "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/generate')"


def probe(lab, before=(), script=SCRIPT, programs=None):
    (lab.folder / "hangs").mkdir(exist_ok=True)
    command = [*before, "sh", "-c", script.replace("/hangs", str(lab.folder / "hangs"))]
    path = f"{programs or os.path.dirname(HANGDOCTOR)}:/usr/bin:/bin"
    return subprocess.run(command, env=lab.env | {"PATH": path}, capture_output=True, text=True, timeout=120)


def kept(lab):
    return [bundle.name for bundle in lab.bundles("hangs")]


@needs.root
def test_it_passes_while_the_engine_idles_or_works_and_fails_once_it_is_stuck(gpu_lab):
    lab = gpu_lab
    (lab.folder / "devices").write_text(
        "driver version=570.86.15 cuda=12080\ngpu name=A100 util=100 memutil=0 watts=95 limit=400 total=81920\n"
    )
    holder = lab.script(SERVER, before=[*lab.own_network(), "unshare", "--pid", "--fork", "--mount-proc"])
    server = lab.text(f"/proc/{holder.pid}/task/{holder.pid}/children").strip()
    inside = ["nsenter", "--target", server, "--pid", "--mount", "--net"]

    idle = probe(lab, inside)
    assert (idle.returncode, idle.stdout[:4]) == (0, "IDLE"), idle

    lab.start(*lab.own_network(), sys.executable, "-c", CLIENT)
    wait_for((lab.folder / "busy").exists, "the engine to work")
    busy = probe(lab, inside)
    assert (busy.returncode, busy.stdout[:11], kept(lab)) == (0, "PROGRESSING", ["probe.zip"]), busy

    (lab.folder / "stuck").touch()
    wait_for((lab.folder / "stuck.seen").exists, "the engine to get stuck")
    # The stall is seconds old.
    stuck = probe(lab, inside, re.sub(r"--timeout \d+", "--timeout 1", SCRIPT))
    assert (stuck.returncode, stuck.stdout[:4], kept(lab)) == (1, "HUNG", ["hung.zip"]), stuck
    assert hangdoctor.diagnose(hangdoctor.load(lab.folder / "hangs/hung.zip")).cause == "gpu_kernel"


@pytest.mark.parametrize("status", [0, 1, 2, 3, 4, 5, 127, 137])
def test_only_a_hang_fails_it_and_an_earlier_hangs_bundle_stays(desk, status):
    (program := desk.folder / "hangdoctor").write_text(f"#!/bin/sh\nexit {status}\n")
    program.chmod(0o755)
    (desk.folder / "hangs").mkdir()
    (desk.folder / "hangs/hung.zip").touch()
    assert (probe(desk, programs=desk.folder).returncode, kept(desk)) == (int(status == 3), ["hung.zip"])


def test_it_has_its_verdict_before_kubelet_counts_it_as_failed():
    timeout, deadline, limit = (
        int(re.search(rf"{name} (\d+)", RECIPE)[1]) for name in ("--timeout", "--deadline", "timeoutSeconds:")
    )
    assert timeout < deadline < limit
