"""What even a full bundle leaves out, and that the job's text stays text."""

import getpass
import json
import random
import re
import socket

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import Log
from tests.support import needs
from tests.support.harness import HANGDOCTOR, ROOT, members, wait_for
from tests.support.pastes import IN_A_READ, py_spy
from tests.support.secret_forms import CERTAIN, LIKELY, ORDINARY
from tests.support.secrets import PLAIN, PLANTED, TOKENS, made_up
from tests.support.watching import metrics


def all_output(lab, *arguments, **options):
    shown = [
        lab.run(*arguments, "--full", "-o", ".", *form, **options)
        for form in (["--all", "--explain"], ["--json"], ["--markdown"])
    ]
    assert len(lab.bundles()) == 3
    return "".join(
        [
            *(each.stdout + each.stderr for each in shown),
            *(text for each in lab.bundles() for text in members(each).values()),
        ]
    )


def test_no_planted_secret_reaches_a_bundle_or_the_screen(lab):
    local, unlisted, by_name, number = made_up(20), made_up(20), made_up(20), "8675309123"
    calls = "\n".join(f"def f{at}(): f{at + 1}()  # {text}" for at, text in enumerate(PLANTED))
    code = f"""import sys, threading
print(*sys.argv, sep="\\n", flush=True)
{calls}
def f{len(PLANTED)}():
    note, pin = "{local}", {number}
    ready()
    threading.Event().wait()
f0()
"""
    variables = {f"NCCL_X{at}": text for at, text in enumerate(PLANTED)} | {
        "NOTE": unlisted,
        "TORCH_HUB_TOKEN": by_name,
    }
    job = lab.script(code, *PLANTED, env=variables)
    said = all_output(lab, "attach", job.pid, "--window", 0)
    assert [secret for secret in (*TOKENS, *PLAIN, local, unlisted, by_name, number) if secret in said] == []
    assert "store.example" in said and "def f0(): f1()" in said
    assert sum(json.loads(members(lab.bundles()[0])["manifest.json"])["removed"].values()) >= len(PLANTED)


def logged_secrets():
    """Each is too short to be found without its name or place, and shares nothing with the others.

    They come in two texts, since a capture has only a log's last 200 lines.
    """
    secrets = [f"{made_up(6, 'BCDFGHJK')}{at:03}x7q{made_up(4, '0123456789')}" for at in range(len(CERTAIN + LIKELY))]
    lines = [form.replace("@@", secret, 1) for form, secret in zip(CERTAIN + LIKELY, secrets, strict=True)]
    return secrets, "\n".join(lines[::2]), "\n".join(lines[1::2])


def test_a_job_that_logs_its_secrets_and_its_names(lab):
    secrets, text, _ = logged_secrets()
    unnamed, argument, in_source = made_up(12, "bcdfghjk"), "plain words", made_up(12, "bcdfghjk")
    names = "srun: error: alder-gpu-019: task 3: Killed\\nls /gpfs/scratch/user7731/a\\nuser7731 left alder-gpu-020"
    (lab.folder / "text").write_text(text)
    code = f"""import os, socket, sys
print(open("text").read(), "{names}", sep="\\n")
print("trying", os.environ.pop("LAB_DB_PASSWORD"), "and", sys.argv[2], flush=True)
def fetch(url, auth):
    ours, theirs = socket.socketpair()
    ready()
    ours.recv(1)
fetch("https://example.com", auth=("lab", "{in_source}"))
"""
    job = lab.script(code, "--passphrase", argument, env={"LAB_DB_PASSWORD": unnamed})
    said = all_output(lab, "attach", job.pid, "--window", 0, "--anonymize")
    hidden = (*secrets, unnamed, argument, in_source, "alder-gpu", "user7731", "LAB_DB_PASSWORD=")
    assert [each for each in hidden if each in said] == []
    assert "trying [removed] and [removed]" in said and "Namespace(lr=0.1, hf_token='[removed]', seed=1)" in said


def test_what_a_job_logs_as_it_dies_loses_the_values_of_its_variables(lab):
    secret = made_up(12, "bcdfghjk")
    code = """import os, sys, time
for step in range(10**9):
    if os.path.exists("now"):
        sys.exit(f"Timed out waiting 1500ms for recv operation, with {os.environ['LAB_TOKEN']}")
    time.sleep(0.1)
"""
    run = lab.start(HANGDOCTOR, "run", "--metrics", "job.prom", "--", "env", f"LAB_TOKEN={secret}", *lab.write(code))
    wait_for(lambda: any(key[0] == "hangdoctor_step" for key in metrics(lab)), lab.text)
    (lab.folder / "now").touch()
    assert run.wait(60) == 1
    said = "".join(members(*lab.bundles()).values())
    assert "for recv operation, with [removed]" in said and secret not in said
    assert lab.text().count(secret) == 1, "only the job's own line has it"


def test_a_jobs_ordinary_lines_stay_whole(lab):
    text = "\n".join(ORDINARY)
    (lab.folder / "text").write_text(text)
    job = lab.script("print(open('text').read(), flush=True)\nready()\ninput()", env={"HF_TOKEN": made_up(20)})
    (log,) = hangdoctor.load(lab.folder / lab.attach(job, "--window", 0, "--full")["bundle"]).snapshots[0].logs
    assert "\n".join(log.lines) == text


def test_nor_do_logged_secrets_in_a_paste(desk):
    secrets, _, text = logged_secrets()
    (desk.folder / "paste.txt").write_text(py_spy(7100, *IN_A_READ) + "\n\n" + text)
    said = all_output(desk, "analyze", "paste.txt")
    assert [secret for secret in secrets if secret in said] == [] and "db_password=[removed]" in said


def test_nor_does_one_in_a_paste(desk):
    dump = py_spy(7100, *IN_A_READ).replace("-u train.py", " ".join(["train.py", *PLANTED]))
    (desk.folder / "paste.txt").write_text("\n".join([dump, *PLANTED]))
    said = all_output(desk, "analyze", "paste.txt")
    assert [secret for secret in (*TOKENS, *PLAIN) if secret in said] == [] and "store.example" in said


def test_anonymize_now_or_afterwards(lab):
    host, home = "gpu-node-417", "/home/mgarcia/runs"
    code = (
        f"print('{host}.lab.example:51:51 [0] NCCL INFO via 10.20.30.40<0>, in {home}', flush=True)\nready()\ninput()"
    )
    job = lab.script(code, f"--out={home}", env={"MASTER_ADDR": host, "RANK": "3"})
    plain = lab.attach(job, "--full", "-o", "plain.zip")
    verdicts = [
        lab.attach(job, "--full", "--anonymize", "-o", "now.zip"),
        lab.verdict("analyze", "plain.zip", "--full", "--anonymize", "-o", "later.zip"),
    ]
    for verdict in verdicts:
        said = json.dumps(verdict) + "".join(members(lab.folder / verdict["bundle"]).values())
        assert not re.search(
            rf'{host}|lab\.example|mgarcia|10\.20\.30\.40|"({socket.gethostname()}|{getpass.getuser()})"', said
        )
        assert (verdict["cause"], verdict["culprit"]["rank"], verdict["culprit"]["host"]) == (
            plain["cause"],
            3,
            "host-1",
        )


@pytest.mark.parametrize(
    ("flag", "gone", "kept"), [("--no-logs", "LOSS", "input()  # asks"), ("--no-source", "# asks", "LOSS")]
)
def test_leaving_out_logs_or_source(lab, flag, gone, kept):
    job = lab.script("print('loss'.upper(), flush=True)\nready()\ninput()  # asks")
    assert lab.attach(job, "--full", flag)["cause"] == "prompt"
    said = "".join(members(*lab.bundles()).values())
    assert gone not in said and kept in said


HOSTILE = "\x1b]0;title\x07\x1b[2J [bold red]x[/] </pre><script>alert(1)</script> ``` </details> \u202e"


def test_the_jobs_text_stays_text(lab):
    code = f"""import os, threading
os.write(1, {HOSTILE.encode()!r} + b"\\xff\\n```\\n# heading\\n")
def wait():
    threading.Event().wait()  # {HOSTILE}
(thread := threading.Thread(target=wait, name={HOSTILE!r})).start()
ready()
thread.join()
"""
    job = lab.script(code, HOSTILE, env={"NCCL_X": HOSTILE})
    screen = lab.run("attach", job.pid, "--full", "--all", "--explain", "--window", 0).stdout
    inside = members(*lab.bundles())
    for text in (screen, inside["report.md"], inside["report.html"], inside["stacks.txt"]):
        assert "[bold red]x[/]" in text and not re.search("[\x1b\x07\u202e]", text)
    assert "<script" not in inside["report.html"]
    unfenced = re.sub(r"(?ms)^(`{3,})text\n.*?^\1`*$", "", inside["report.md"])
    assert "alert" not in unfenced and "heading" not in unfenced


@needs.time
def test_a_large_capture_is_trimmed_to_fit_and_says_so(tmp_path):
    capture = hangdoctor.load(ROOT / "sample_dumps/locks-two-locks.zip")
    noise = random.Random(1)
    logs = tuple(Log(f"{at}.log", tuple(noise.randbytes(1900).hex(" ", 4) for _ in range(200))) for at in range(60))
    bundle = hangdoctor.save(
        replace(capture, snapshots=(replace(capture.snapshots[0], logs=logs),)), tmp_path, full=True
    )
    inside = members(bundle)
    assert bundle.stat().st_size < 25_000_000 and len(inside["report.md"]) < 65_536
    assert (
        "Trimmed 9000 log lines" in inside["report.md"] and json.loads(inside["verdict.json"])["cause"] == "lock_cycle"
    )
