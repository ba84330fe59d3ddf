"""Secrets in the forms that jobs log them in, and the ordinary lines that must stay whole."""

import base64
import json
import random
import string
import urllib.parse

import pytest

from hangdoctor.model import CAPTURE_FORMAT, Capture, Frame, Log, Process, Snapshot, SourceLine
from hangdoctor.redact import Privacy, redacted
from hangdoctor.redact.secrets import snapshot_without
from tests.support import recordings
from tests.support.secret_forms import CERTAIN, LIKELY, ORDINARY
from tests.support.secrets import made_up
from tests.support.thorough import IS_THOROUGH, combinations, sampled

# Too short to be taken for a key without a name or a place.
GENERATED = "x7Kp2mVw" + "9Lr4Tb8N"


def cleaned(snapshot):
    once = redacted(Capture(CAPTURE_FORMAT, (snapshot,)), Privacy())
    assert redacted(once, Privacy()).snapshots == once.snapshots
    return once.snapshots[0]


def logged(text):
    return "\n".join(cleaned(Snapshot(logs=(Log("out", tuple(text.split("\n"))),))).logs[0].lines)


def as_command(*words):
    return cleaned(Snapshot(processes=(Process(1, command=words),))).processes[0].command


def as_source(text):
    return cleaned(Snapshot(sources=(SourceLine("a.py", 1, text),))).sources[0].text


@pytest.mark.parametrize(("form", "secret"), [*((x, "sunshine") for x in CERTAIN), *((x, GENERATED) for x in LIKELY)])
def test_a_secret_goes_from_a_log_and_from_a_paste_that_lost_its_indents(form, secret):
    text = form.replace("@@", secret, 1)
    for each in (text, "\n".join(map(str.strip, text.split("\n")))):
        assert secret not in logged(each)
        assert logged(f"step 1 of 9\n{each}\nstep 2 of 9").endswith("\nstep 2 of 9")


def test_a_secret_takes_none_of_the_next_lines_with_it():
    # An indented line belongs to a block, and one random word may be the rest of a value that was wrapped.
    chance, lines = random.Random(1), [each for each in ORDINARY if " " in each.partition("\n")[0] and each[0] != " "]
    for form in sampled(CERTAIN + LIKELY, 8):
        for after in chance.sample(lines, 3):
            text = form.replace("@@", GENERATED, 1)
            assert logged(f"{text}\n{after}").endswith(f"\n{after}"), form


@pytest.mark.parametrize("text", ORDINARY)
def test_an_ordinary_line_stays_whole(text):
    assert logged(text) == text


NAMES = [
    "password", "DB_PASSWORD", "PGPASSWORD", "smtpPasswd", "key_passphrase", "api_key", "apiKey", "WANDB_API_KEY",
    "x-api-key", "hf_token", "SLACK_BOT_TOKEN", "accessToken", "client_secret", "fs.s3a.secret.key", "credentials",
]  # fmt: skip
PREFIXES = ["", "[rank3]: ", "2025-01-02 10:00:01,123 INFO ", "(Worker pid=12) ", "7: ", "gpu-019: ", "\x1b[32m"]
SEPARATORS = {
    "equals": lambda name, value: f"{name}={value}",
    "spaced": lambda name, value: f"{name} = {value}",
    "colon": lambda name, value: f"{name}: {value}",
    "dots": lambda name, value: f"  {name} {'.' * 20} {value}",
    "tab": lambda name, value: f"{name}\t{value}",
    "table": lambda name, value: f"│ {name}   │ {value} │",
    "repr": lambda name, value: f"Namespace(lr=0.1, {name}={value!r}, seed=1)",
    "pair": lambda name, value: repr([("lr", 1), (name, value)]),
    "list": lambda name, value: f"{name}: {['first', value]}",
    "argument": lambda name, value: repr(["run", f"--{name}", value, "--fast"]),
    "json": lambda name, value: json.dumps({name: value, "lr": 1}, ensure_ascii=False),
    "json in json": lambda name, value: json.dumps({"msg": json.dumps({name: value})}),
    "xml": lambda name, value: f"<{name}>{value}</{name}>",
    "property": lambda name, value: f"<name>{name}</name>\n<value>{value}</value>",
    "block": lambda name, value: f"{name}: |\n  {value}",
    "manifest": lambda name, value: f"- name: {name}\n  value: {json.dumps(value)}",
}
SIGNS = [*"!#$%&()*+,-./:;<=>?@[\\]^_{|}~'\"`", " ", "é", "密"]


def value_from(chance):
    """Its pieces, with any signs between them."""
    pieces = ["".join(chance.choices(string.ascii_letters, k=5)) + str(chance.randrange(10)) for _ in range(3)]
    signs = [chance.choice(SIGNS) for _ in pieces[1:]]
    # Without quotes, `a b=c` is two settings.
    signs = [" ", " "] if signs == [" ", "="] else signs
    return pieces, pieces[0] + "".join(sign + each for sign, each in zip(signs, pieces[1:], strict=True))


@pytest.mark.parametrize("separator", SEPARATORS)
def test_every_name_separator_and_value(separator):
    chance = random.Random(separator)
    for name in NAMES * (8 if IS_THOROUGH else 1):
        (pieces, value), prefix = value_from(chance), chance.choice(PREFIXES)
        text = "\n".join(prefix + line for line in SEPARATORS[separator](name, value).split("\n"))
        after = logged(f"{text}\n{prefix}loss: 2.31")
        assert [each for each in pieces if each in after] == [], text
        assert name in after and after.endswith("loss: 2.31"), text


SETTINGS = ["max_tokens", "eos_token", "key", "token", "metric_key", "tokenizer", "forward_pass"]


@pytest.mark.parametrize(("separator", "name"), combinations(SEPARATORS, SETTINGS))
def test_settings_stay_whatever_the_separator(separator, name):
    for value in ("4096", "0.25", "3e-4", "</s>", "eval_loss", "store_based_barrier_key:1", "Llama-3.1-8B", "None"):
        text = SEPARATORS[separator](name, value)
        assert logged(text) == text


@pytest.mark.parametrize(
    "prefix", ["hf_", "sk-ant-api03-", "glrt-", "xapp-1-", "dapi", "gsk_", "pypi-", "hvs.", "SG.", "npm_", "ya29.", ""]
)
def test_a_providers_token_needs_no_name(prefix):
    assert logged(f"got ({prefix}{GENERATED * 2}), twice") == "got ([removed]), twice"


@pytest.mark.parametrize("form", ["x('hf_@@')", "f(api_key='@@')", "postgresql://lab:@@@db", "<secret>@@</secret>"])
def test_a_line_that_was_cut_within_its_secret(form):
    text = form.replace("@@", GENERATED * 2, 1)
    for kept in (8, 12, 20):
        assert GENERATED[:8] not in logged(text[: form.index("@@") + kept])


@pytest.mark.parametrize("rest", ["  value: @@", "<value>@@</value>", "  - @@", "[rank0]:   '@@',"])
def test_a_tail_that_begins_after_the_name(rest):
    assert logged(rest.replace("@@", GENERATED)) == rest.replace("@@", "[removed]")


def test_arguments_keep_their_places():
    assert as_command("run", "--password", "a b", "--token=" + GENERATED, "--max-tokens", "5", "--key", "loss") == (
        *("run", "--password", "[removed]", "--token=[removed]", "--max-tokens", "5", "--key", "loss"),
    )
    assert as_command("env", "DB_PASSWORD=a b", "train.py") == ("env", "DB_PASSWORD=[removed]", "train.py")
    assert as_command("sh", "-c", "HF_TOKEN=abc python x.py") == ("sh", "-c", "HF_TOKEN=[removed] python x.py")
    assert as_command("docker", "login", "-p", "a b", "hub") == ("docker", "login", "-p", "[removed]", "hub")
    assert as_command("run", "--password", "'one", "two'", "x") == ("run", "--password", "[removed]", "[removed]'", "x")
    commit = ("run", "--revision", made_up(40, "0123456789abcdef"))
    assert as_command(*commit) == commit


@pytest.mark.parametrize(
    "text",
    [
        "secret = shared_queue.get()",
        "password = entered",
        "api_key, other = pipe.recv()",
        'password = input("Password: ")',
        "with self.token_lock, auth_lock:",
        'reply = sock.recv(size, headers={"Authorization": f"Bearer {token}"})',
        "def login(user: str, password: Password, token: Token | None = None):",
    ],
)
def test_code_stays(text):
    assert as_source(text) == text


def test_code_loses_only_its_strings_and_comments():
    assert as_source("q.get(password='a b', token=mine)  # password: c d") == (
        "q.get(password='[removed]', token=mine)  # password: [removed]"
    )


def test_a_secret_that_is_found_once_goes_everywhere():
    snapshot = Snapshot(
        processes=(Process(1, command=("run", "--db-password", "sunshine")),),
        logs=(Log("out", (f"tried sunshine, {GENERATED} and sunshines", f"token={GENERATED}")),),
    )
    assert cleaned(snapshot).logs[0].lines == ("tried [removed], [removed] and sunshines", "token=[removed]")


def test_the_values_of_the_jobs_variables_go_however_they_are_written():
    odd, long = 'one "two"/\u00e9&three', made_up(32, "0123456789abcdef")
    written = [odd, json.dumps(odd), repr(odd), urllib.parse.quote_plus(odd), long[:14] + "...", long[14:], "p/wordy"]
    basic = [base64.b64encode(f"{user}:{long}".encode()).decode() for user in ("a", "ab", "abc")]
    variables = {"DB_PASS": odd, "MY_TOKEN": long, "DB": "postgresql://lab:p%2Fwordy@db", "RUN": "spring-run"}
    snapshot = Snapshot(logs=(Log("out", (*written, *basic, "spring-run")),))
    *lines, last = snapshot_without(snapshot, variables.items()).logs[0].lines
    assert [each.strip("\"'.") for each in lines[: len(written)]] == ["[removed]"] * len(written)
    assert all(len(each.replace("[removed]", "")) <= 12 for each in lines) and last == "spring-run"


@pytest.mark.parametrize("value", ["1", "true", "EMPTY", "29500", "offline", "/etc/lab/key.json", "threading"])
def test_a_value_that_is_no_secret_or_that_frames_hold_is_not_looked_for(value):
    stack = (Frame("wait", "/usr/lib/python3.11/threading.py", 1),)
    snapshot = Snapshot(stacks=(stack,), logs=(Log("out", (f"it is {value}",)),))
    assert snapshot_without(snapshot, [("API_KEY", value)]) == snapshot


def test_the_text_of_real_jobs_stays():
    for name in sampled(recordings.names()[::8], 6):
        capture = recordings.load(name)
        for old, new in zip(capture.snapshots, redacted(capture, Privacy()).snapshots, strict=True):
            assert (new.stacks, new.sources, new.logs, new.gaps) == (old.stacks, old.sources, old.logs, old.gaps), name


@pytest.mark.parametrize("script", ["main.py", "/work/build/run", "./tag.sh", "envs/main/bin/python3"])
def test_a_files_name_does_not_make_a_key_pass_for_a_commit(script):
    key = made_up(40, "0123456789abcdef")
    assert key not in str(as_command(script, key)) + logged(f"+ {script} {key}")
    assert key in logged(f"+ {script} --commit {key}")
