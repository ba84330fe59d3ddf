"""Variables as they are read from real processes: the values that differ, `--locals`, and a polled path."""

import ast
import json
import sys

import pytest

import hangdoctor
from hangdoctor.model.variables import Inquiry, WantedThread
from hangdoctor.observe.probe.inquiry_entry import answer
from tests.support import cuda_torch, needs, watching
from tests.support.harness import members, wait_for
from tests.support.pythons import VERSIONS, find_python

# The job writes down what Python itself makes of each expression.
KINDS = """
import argparse, collections, json, pathlib, threading, types
LIMIT = 2**40
class Slotted:
    __slots__ = ("every",)
class Settings:
    warm_up = 7
class Odd(list):
    def __len__(self):
        return 99
def wait(gate, shard, paths, index):
    marker = pathlib.Path("/data") / shard
    open("ready.0", "w").close()
    gate.acquire(paths[index] is not None)
def main(scale):
    args = argparse.Namespace(eval_every=-25, lr=0.1, best=float("inf"), resume=None, debug=True)
    slotted, plain, odd = Slotted(), types.SimpleNamespace(count=0), Odd([1])
    slotted.every = 3
    config = {"epochs": 4, "Ann Lee": 5, "hooks": [args]}
    seen, window, steps = {1, 2, 3} - {2}, collections.deque("abc"), range(0, 10, 3)
    api_token, local_rank = 1234, 5
    def inner(unused=0):
        return scale if api_token else slotted
    truth = {
        "args.eval_every": args.eval_every, "args.lr": args.lr, "args.best": args.best, "args.resume": args.resume,
        "args.debug": args.debug, "slotted.every": slotted.every, "plain.count": plain.count, "scale": inner(),
        "config": len(config), "config['epochs']": config["epochs"], "config['hooks'][0].lr": config["hooks"][0].lr,
        "seen": len(seen), "window": len(window), "steps": len(steps), "LIMIT": LIMIT,
        "Settings.warm_up": Settings.warm_up, "inner.<closure>.scale": scale, "inner.<closure>.slotted.every": 3,
    }
    with open("truth.json", "w") as file:
        json.dump([threading.get_ident(), {name: repr(value) for name, value in truth.items()}], file)
    gate = threading.Lock()
    gate.acquire()
    wait(gate, "é-7", ["a.jpg", "b.jpg"], 1)
main(1.5)
"""
TENSORS = """
import json, sys, time, numpy, torch
from torch.utils import data
def main(device):
    scalar, empty = torch.ones((), device=device), torch.ones(0, 4, device=device)
    view, weight = torch.ones(2, 3, 4, device=device).permute(2, 0, 1), torch.nn.Parameter(torch.ones(5))
    deep, array = torch.ones(2, 1, 1, 1, 1, 3), numpy.zeros((3, 2))
    rows = data.TensorDataset(torch.ones(21, 2))
    plain, dropping = data.DataLoader(rows, 4), data.DataLoader(data.Subset(rows, range(18)), 4, True, drop_last=True)
    split = data.DataLoader(rows, 2, sampler=data.DistributedSampler(rows, 4, 1))
    single, layers = data.DataLoader([1, 2, 3], None), torch.nn.ModuleList([torch.nn.ReLU()] * 2)
    held = dict(locals())
    truth = {name: str(list(held[name].shape)) for name in ("scalar", "empty", "view", "weight", "array")}
    truth |= {name: str(len(held[name])) for name in ("rows", "plain", "dropping", "split", "single", "layers")}
    with open("truth.json", "w") as file:
        json.dump(truth | {"deep": ""}, file)
    open("ready.0", "w").close()
    time.sleep(1e6)
main("DEVICE")
"""
# Each number is freed at once, and its memory is taken by one of the other sign.
CHURNS = """
class State:
    above, below, fixed = 1.0, -1.0, 7
def main():
    state, count = State(), 0
    state.fixed = 7
    open("ready.0", "w").close()
    while state.fixed:
        count += 1
        state.above = count + 0.5
        state.below = -count - 0.5
main()
"""
# Stacks alone show a mismatch, so these ranks need no more of torch than the name of its file.
TORCH = """
import ctypes, os
libc, condition, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
def ready():
    open("ready." + os.environ["RANK"], "w").close()
    libc.pthread_mutex_lock(mutex)
    return mutex
def barrier():
    libc.pthread_cond_wait(condition, ready())
def all_reduce():
    libc.pthread_cond_wait(condition, ready())
"""
PARTS = """
import os, sys
sys.path.insert(0, "site-packages/torch/distributed")
import distributed_c10d as dist
def main(eval_every, account):
    for step in range(25, 100):
        if step % eval_every == 0:
            dist.barrier()
        dist.all_reduce()
main(25 if os.environ["RANK"] == "1" else 50, 73914 + int(os.environ["RANK"]) ** 2)
"""
DIFFERS = "`eval_every` is 25 on rank 1, and 50 on ranks 0,2"
FETCHES = """
import os, socket
class Shards:
    def __init__(self):
        self.keys = ["first", "ann-lee/scan-7.dcm"]
    def __getitem__(self, index):
        password, note = "abc", "\\x1b[2J<b>wiped</b>"
        url = "https://reader:" + "hunter2" * 2 + "@store.example/v1?from=" + os.environ["STORE_SECRET"]
        headers = {"Authorization": "Bearer " + "x9Y8" * 6, "Range": "bytes=0-9"}
        secrets = {"db": "xyz"}
        ours, theirs = socket.socketpair()
        ready()
        return ours.recv(len(self.keys[index]))
Shards()[1]
"""
SERVES = """
import asyncio, dataclasses
@dataclasses.dataclass
class Request:
    number: int
    prompt: str
async def handle(request):
    ready()
    await asyncio.Event().wait()
asyncio.run(handle(Request(17, "a haiku")))
"""
POLLS = {
    "while not marker.exists():": "marker = folder / 'step-000007'\n    while not marker.exists():",
    "if os.path.isfile(f'{folder}/step-{step:06d}'):": (
        "while True:\n        if os.path.isfile(f'{folder}/step-{step:06d}'):\n            break"
    ),
}


def inspection(pid, inquiry):
    return [*answer(inquiry, [pid])][-1]


def values(pid):
    return {variable.name: variable.holdings[0].value for variable in inspection(pid, Inquiry((pid,), 9999)).variables}


@needs.other_pythons
@pytest.mark.parametrize("version", VERSIONS)
def test_each_kind_of_value_is_read_as_python_has_it(lab, version):
    pid = lab.program(KINDS, find_python(version)).pid
    lab.wait_until_still()
    (ident, truth), read = json.loads(lab.text("truth.json")), values(pid)
    assert {name: read.get(name) for name in truth} == truth
    assert "inner.<closure>.api_token" not in read
    assert read["odd"] == "" and not {"api_token", "local_rank", "config['Ann Lee']"} & read.keys()

    inner, outer, *_ = inspection(pid, Inquiry(locals_of=WantedThread(pid, ident, 3))).frames
    shown = [(local.name, ast.literal_eval(local.value)) for local in inner.values]
    assert shown[:2] == [("paths[index]", "b.jpg"), ("index", 1)] and ("marker", "/data/é-7") in shown
    assert (inner.function, outer.function) == ("wait", "main")


def assert_shapes_and_lengths(lab, python, device):
    pid = lab.program(TENSORS.replace("DEVICE", device), python).pid
    truth, read = json.loads(lab.text("truth.json")), values(pid)
    assert {name: read.get(name) for name in truth} == truth


@needs.torch
def test_shapes_and_lengths_are_torchs_own(lab):
    assert_shapes_and_lengths(lab, sys.executable, "cpu")


def test_shapes_are_read_of_tensors_on_a_gpu(nccl_lab):
    assert_shapes_and_lengths(nccl_lab, cuda_torch.PYTHON, "cuda")


def test_a_value_that_changes_while_it_is_read_is_never_false(lab):
    pid = lab.program(CHURNS).pid
    readings = [values(pid) for _ in range(100)]
    assert any(reading.get("state.fixed") == "7" for reading in readings)
    for reading in readings:
        assert float(reading.get("state.above", 1)) > 0 > float(reading.get("state.below", -1))


def start_ranks(lab, ranks, before=()):
    (folder := lab.folder / "site-packages/torch/distributed").mkdir(parents=True, exist_ok=True)
    (folder / "distributed_c10d.py").write_text(TORCH)
    (lab.folder / "parts.py").write_text(PARTS)
    script = "".join(f"RANK={rank} {sys.executable} parts.py & " for rank in ranks) + "wait"
    variables = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return lab.start(*before, "sh", "-c", script, env=variables)


def texts(verdict):
    return [difference["text"] for difference in verdict["differences"]]


@needs.to_read_any_program
def test_the_value_that_differs_is_in_every_form_and_no_other_is_in_the_bundle(lab):
    job = start_ranks(lab, range(3))
    lab.wait_until_ready(3)
    assert f"Differs   {DIFFERS}\n" in lab.run("attach", job.pid, "--window", 1, "--timeout", 0, "-o", "b.zip").stdout
    inside = members(lab.folder / "b.zip")
    assert DIFFERS in inside["report.md"] and "<code>eval_every</code> is 25 on rank 1" in inside["report.html"]
    assert "73915" not in "".join(inside.values())
    assert texts(lab.verdict("analyze", "b.zip")) == [DIFFERS]
    called = hangdoctor.diagnose(hangdoctor.capture(job.pid, window=1, timeout=0))
    assert [difference.text for difference in called.differences] == [DIFFERS]

    watching.watch(lab, job.pid, "--timeout", 2, "--once").wait()
    assert texts(*watching.verdicts(lab)) == [DIFFERS]


@needs.root
def test_ranks_are_compared_across_hosts_that_have_the_same_pids(lab):
    network = lab.own_network()
    for host, ranks in ("a", [0, 2]), ("b", [1]):
        box = start_ranks(lab, ranks, before=[*network, "unshare", "-pf", "--mount-proc", "--kill-child"])
        first = wait_for(lambda pid=box.pid: lab.text(f"/proc/{pid}/task/{pid}/children").strip(), "its first process")
        (lab.folder / f"{host}.enter").write_text(f'exec nsenter -t {first} -p -m "$@"')
    lab.wait_until_ready(3)
    hosts = "--hosts", "a,b", "--match", "parts.py", "--via", "sh {host}.enter"
    verdict = lab.verdict("attach", *hosts, "--window", 1, "--timeout", 0, "--locals", before=network)
    assert (verdict["culprit"]["host"], texts(verdict)) == ("b", [DIFFERS])
    shown = [local for frame in verdict["locals"] for local in frame["values"] if local["name"] == "eval_every"]
    assert shown == [{"name": "eval_every", "value": "25"}]
    assert texts(lab.verdict("analyze", verdict["bundle"])) == [DIFFERS]


def test_locals_are_shown_without_secrets_and_only_a_full_bundle_has_them(lab):
    job = lab.script(FETCHES, env={"STORE_SECRET": "plainwordsonly"})
    flags = "--window", 0.5, "--timeout", 0, "--locals"
    shown = lab.run("attach", job.pid, *flags, "-o", "default.zip").stdout
    for text in "self.keys[index] = 'ann-lee/scan-7.dcm'", "index = 1", "@store.example/v1", r"\x1b[2J", "bytes=0-9":
        assert text in shown
    assert "ann-lee" not in "".join(members(lab.folder / "default.zip").values())

    lab.run("attach", job.pid, *flags, "--full", "-o", "full.zip")
    full = members(lab.folder / "full.zip")
    assert "&lt;b&gt;wiped" in full["report.html"] and "ann-lee/scan-7.dcm" in lab.run("analyze", "full.zip").stdout
    for secret in "hunter2hunter2", "plainwordsonly", "x9Y8x9Y8", "'abc'", "'xyz'", "\x1b":
        assert secret not in shown + "".join(full.values())


def test_locals_of_a_task(lab):
    (frame, *_) = lab.attach(lab.script(SERVES), "--locals", window=0.5)["locals"]
    assert frame["values"] == [{"name": "request", "value": "Request(number=17, prompt='a haiku')"}]


@pytest.mark.parametrize("test", POLLS)
def test_a_polling_loop_is_shown_by_its_test_and_its_path(lab, test):
    head = "import os, pathlib, time\ndef wait(folder, step):\n    ready()\n    "
    job = lab.script(f"{head}{POLLS[test]}\n        time.sleep(0.1)\nwait(pathlib.Path('/no/run'), 7)")
    verdict = lab.attach(job)
    poller, path = verdict["chain"]
    assert (poller["source"], path["relation"], path["who"]) == (test, "polls for", "/no/run/step-000007")
    assert "time.sleep" in lab.text("train.py").splitlines()[verdict["culprit"]["line"] - 1]
    assert verdict["locals"] == [] and lab.verdict("analyze", verdict["bundle"])["chain"][1] == path
