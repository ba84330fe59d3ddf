"""A suggested command runs nothing of the job's, and reaches no GPU but the one at fault."""

import ast
import re
import shlex
import string

import msgspec
import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.pipeline import survey
from hangdoctor.formats.logs.kernel import parse_xids
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.catalog import advice_rows, remedies, xid_meanings
from hangdoctor.model import Capture
from hangdoctor.report.render.scan import scan_of
from hangdoctor.report.wording.sentences import say, templates
from tests.support import recordings
from tests.support.harness import ROOT
from tests.support.recordings import RECORDINGS_TO_TRY
from tests.support.thorough import IS_THOROUGH
from tests.unit import changes
from tests.unit.gpu_jobs import COLD, IN_CUDA, on_gpus, port
from tests.unit.jobs import job, process, waiter

ATTACK = "; touch x"
PROGRAM_NAME = re.compile(
    r"(?<![\w-])(hangdoctor (attach|analyze|run|watch|scan|check)|kubectl \w+|kill -|s(cancel|queue|control|run|sh|udo)"
    r"|docker \w+|py-spy dump|pystack|[\w-]*gdb|(nvidia|amd)-smi|ibstat|pip (install|download)|rm|cat|tail)"
    r"(?![a-z-])"
)
PROGRAM = re.compile(PROGRAM_NAME.pattern + r"[^;,:()]*$")
# What may follow a program's name in an f-string: quoted text, a PID, and the job's command as a comment on one line.
SAFE = re.compile(r"shlex\..*|[\w.]*(pid|pids\[0\]|owner)( or 'PID')?|shortened\(job\.command, 80\)")
OUTSIDE_TEXT = {"host", "path", "device", "bus_id", "uuid", "peer", "local", "command", "environment", "user"}


def advice(capture, kind=None):
    return [item.text for item in hangdoctor.diagnose(capture).advice if kind in (None, item.kind)]


def poisoned(value, is_outside=False):
    if isinstance(value, dict):
        return {key: poisoned(item, is_outside or key in OUTSIDE_TEXT) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [poisoned(item, is_outside) for item in value]
    return value + ATTACK if isinstance(value, str) and is_outside else value


def unquoted(text):
    return re.sub(rf"'[^']*{ATTACK}[^']*'", "", text)


@pytest.mark.parametrize("name", RECORDINGS_TO_TRY)
def test_no_recording_gets_its_text_into_advice_unquoted(name):
    capture = msgspec.convert(poisoned(msgspec.to_builtins(recordings.load(name))), Capture)
    for text in map(unquoted, advice(capture)):
        assert not PROGRAM.search(text.partition(ATTACK)[0]) or ATTACK not in text, text


def test_a_slurm_job_id_stays_one_word():
    def in_slurm(record):
        return replace(record, environment=record.environment | {"SLURM_JOB_ID": f"1{ATTACK}"})

    capture = changes.each_process(job(process(1, waiter(), rank=(0, 2))), in_slurm)
    (step,) = advice(capture, "next")
    assert shlex.split(step)[-2:] == ["--slurm", f"1{ATTACK}"]


def test_a_ports_device_stays_one_word():
    down = replace(port("ACTIVE", "DOWN"), device=f"mlx5_3{ATTACK}")
    (now,) = advice(on_gpus([IN_CUDA], [IN_CUDA], gpus=[COLD, COLD], ports=(down,)), "now")
    assert f"(ibstat 'mlx5_3{ATTACK}')" in now


def test_every_template_with_a_command_quotes_its_text():
    checked = 0
    for key, template in templates().items():
        before = ""
        for literal, name, form, _ in string.Formatter().parse(template):
            before += literal
            if name and PROGRAM.search(before) and form != "own":
                assert key.partition(".")[0] in ("now", "next", "command"), key
                checked += 1
    assert checked and say(Fact("command.kill", {"pids": [ATTACK]})) == f"kill -9 '{ATTACK}'"


def fields_in_commands(text):
    """Yield the expressions that an f-string puts after a program's name."""
    before = ""
    for part in text.values:
        if isinstance(part, ast.Constant):
            before += part.value
        elif PROGRAM.search(before):
            yield ast.unparse(part.value)


def has_a_likely_command(source):
    return any(PROGRAM_NAME.search(line) for line in source.splitlines() if 'f"' in line)


def test_every_f_string_with_a_command_quotes_its_text():
    sources = (file.read_text() for file in (ROOT / "hangdoctor").rglob("*.py"))
    trees = (ast.parse(source) for source in sources if IS_THOROUGH or has_a_likely_command(source))
    texts = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.JoinedStr))
    fields = {field for text in texts for field in fields_in_commands(text)}
    assert any(field.startswith("shlex.quote(") for field in fields)
    assert [field for field in fields if not SAFE.fullmatch(field)] == []


def all_advice():
    rows = [*remedies().values()]
    for library in libraries.built_in():
        for cause in library.advice:
            rows += advice_rows(library, cause)
    texts = [text for row in rows for text in (row.now, row.fix) if text]
    return texts + [text for key, text in templates().items() if key.startswith(("now.", "next.", "command."))]


def test_all_advice_names_one_gpu_and_drains_the_host_before_a_reset():
    for text in all_advice():
        if re.search(r"nvidia-smi -[rc]", text):
            assert "-i {gpu" in text, text
        if re.search(r"\breset\b|reboot", text):
            assert "drain the host" in text, text


def with_second_gpu(**fields):
    gpus = [replace(COLD, bus_id="00000000:17:00.0"), replace(COLD, bus_id="00000000:3B:00.0", **fields)]
    return on_gpus([IN_CUDA], [IN_CUDA], gpus=gpus)


@pytest.mark.parametrize("code", [code for code, known in xid_meanings().items() if known.fatal])
def test_only_an_xid_that_outlasts_the_job_asks_for_a_drained_host(code):
    xids = tuple(parse_xids([f"NVRM: Xid (PCI:0000:3b:00): {code}, pid=11, name=python"]))
    (now,) = advice(changes.each_snapshot(with_second_gpu(), lambda snapshot: replace(snapshot, xids=xids)), "now")
    assert ("drain the host" in now) == ("restart the job" not in now)


def test_a_reset_names_the_faulty_gpu_by_its_address():
    (now,) = advice(with_second_gpu(recovery_action=1), "now")
    assert "(nvidia-smi -r -i 00000000:3B:00.0)" in now


def test_scan_names_the_gpu_to_reset_by_its_address():
    capture = changes.each_process(with_second_gpu(), lambda record: replace(record, threads=(), vanished=True))
    (holder,) = scan_of(survey(capture)).gpus[1].holders
    assert holder.next == "sudo nvidia-smi -r -i 00000000:3B:00.0"
