"""A marked word, planted in every kind of the job's text, is found only where docs/bundle.md says that it stays."""

import random
import string

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor import model
from hangdoctor.model.quoted import QuotedVerdict
from hangdoctor.postable.contents import contents
from hangdoctor.postable.fields import KINDS
from tests.support import logs, recordings
from tests.support.harness import members
from tests.support.posting import posted
from tests.support.thorough import combinations, sampled

SEEDS = range(6)
BASE = "processes.pool_worker_on_a_socket"
LOG_LINES = [
    "{}",
    "Received request: prompt: '{}, what now?'",
    "step 12 loss 0.5 customer {}",
    "{} 50%|#####     | 5/10 [00:01<00:01, 4.9it/s, who={}]",
    "ValueError: cannot tokenize {}",
    "[rank3]: KeyError: '{}'",
    "Exception in thread {}:",
    "waiting for {}, will retry",
    "{}error {}wait",
    "node1:7:7 [0] NCCL INFO {}",
    'INFO: "GET /health?user={} HTTP/1.1" 500',
    '  File "train.py", line 3, in main\n    login("{}")  # {}',
    "#1 Ann {} (admitted)",
    "| {} | {} |",
    "srun: {}",
    "Process 12: {}",
]
SOURCE_LINES = [
    'login("etl", "{}")',
    "login('a\\'b', '{}')",
    "wait()  # {}",
    "wait()  #{} sleep(",
    'ask(f"to {{names["{}"]}} and {{x}} {}")',
    'ask(rb"""{}',
    '{} and all""", wait())',
    '{}""")',
    "Dear {}, we regret {{wait()}}",
    'ask("unfinished {}...',
]
ARGUMENTS = [
    ["{}"],
    ["--key", "{}"],
    ["--key={}"],
    ["-p{}"],
    ["+db.pw={}"],
    ["-c", "x = '{}'"],
    ["-m", "{}"],
    ["a {} b"],
]
NAMES = ["{}", "session-{}", "heartbeat of {}", "Thread-1 ({})", "{}@example.test"]


def marked_word(chance):
    """Return a word of one case, of both, with digits, or in other scripts."""
    alphabet = chance.choice([string.ascii_lowercase, string.ascii_letters, "bcdfg0123456789", "äöüжзи漢字"])
    return "q" + "".join(chance.choices(alphabet, k=7)) + "z"


def in_snapshot(capture, **changes):
    return replace(capture, snapshots=(replace(capture.snapshots[0], **changes),))


def in_processes(capture, change):
    return in_snapshot(capture, processes=tuple(map(change, capture.snapshots[0].processes)))


def in_threads(capture, **changes):
    def change(process):
        return replace(process, threads=tuple(replace(thread, **changes) for thread in process.threads))

    return in_processes(capture, change)


def with_file(capture, file):
    return in_processes(capture, lambda process: replace(process, files=(*process.files, file)))


def in_logs(capture, word, chance):
    lines = [form.replace("{}", word) for form in LOG_LINES]
    for known in chance.sample(KNOWN_LINES, 25):
        lines += [f"{word} {known}", f"{known} {word}", known.replace(" ", f" {word} ", 1)]
    return in_snapshot(capture, logs=(model.Log("job.log", tuple("\n".join(lines).split("\n"))),))


def in_sources(capture, word, chance):
    texts = [form.format(*[word] * 2) for form in SOURCE_LINES]
    lines = (model.SourceLine("a.py", at, text, guard=model.Guard(1, text, 1, 1)) for at, text in enumerate(texts))
    return in_snapshot(capture, sources=(*capture.snapshots[0].sources, *lines))


def in_commands(capture, word, chance):
    words = [part.replace("{}", word) for form in chance.sample(ARGUMENTS, len(ARGUMENTS)) for part in form]
    start = chance.choice([["python", "train.py"], ["python", "-c", word], ["python", "-"], ["psql"], ["sh", "-ec"]])
    return in_processes(capture, lambda process: replace(process, command=(*start, *words)))


def in_names(capture, word, chance):
    name = chance.choice(NAMES).format(word)
    record = model.FlightRecord("trace", process_groups=(model.ProcessGroup("0", description=name),))
    task = model.Task(1, 1, (model.TaskSample(),), name)
    capture = in_processes(capture, lambda process: replace(process, tasks=(task,)))
    return in_snapshot(in_threads(capture, name=name, os_name=name), flight_records=(record,))


def in_titles(capture, word, chance):
    title = chance.choice(NAMES).format(word)
    gpu = model.Gpu(0, holders=(model.GpuHolder(1, name=f"/home/{word}/python {word}"),))
    capture = in_processes(capture, lambda process: replace(process, name=title, command=(title,)))
    return in_snapshot(capture, driver=model.Driver(gpus=(gpu,)))


def in_settings(capture, word, chance):
    variables = {"NCCL_X": word, "TORCH_HOME": f"/data/{word}", "TORCHELASTIC_RUN_ID": word, "RANK": word}
    return in_processes(capture, lambda process: replace(process, environment=variables))


def in_paths(capture, word, chance):
    capture = with_file(capture, model.OpenFile("file", f"/scans/{word}.dcm", 90, locked=chance.random() < 0.5))
    return in_snapshot(capture, caches=(model.CompileCache("Triton", f"/tmp/{word}", "ext4"),))


def in_addresses(capture, word, chance):
    capture = with_file(
        capture, model.OpenFile("socket", "socket:[1]", socket=model.Socket("unix", local=f"/run/{word}"))
    )
    return with_file(capture, model.OpenFile("socket", "socket:[2]", socket=model.Socket("tcp", peer=f"{word}:443")))


def in_file_names(capture, word, chance):
    name = chance.choice(["/runs/{}/out.log", "{}.txt", "{}/attempt_0/1/stderr.log"]).format(word)
    capture = in_snapshot(capture, logs=(model.Log(name, ("x",)),), flight_records=(model.FlightRecord(name),))
    return replace(capture, inputs=(model.Input(name, ("log",)),))


def in_gaps(capture, word, chance):
    return replace(capture, gaps=(model.Gap("failed", f"reading /runs/{word}.log", f"bash: {word}: not found"),))


def in_a_quoted_report(capture, word, chance):
    return replace(capture, quoted=QuotedVerdict(summary=f"rank 1 raised `KeyError: {word}`"))


def in_a_pasted_frame(capture, word, chance):
    return in_snapshot(capture, stacks=(*capture.snapshots[0].stacks, (model.Frame(f"Ann {word}"),)))


def in_lines_far_from_the_culprit(capture, word, chance):
    far = model.SourceLine("a.py", 5, "wait()", excerpt=((4, f"{word} = 1"), (5, "wait()")))
    return in_snapshot(capture, sources=(*capture.snapshots[0].sources, far))


def in_another_users_process(capture, word, chance):
    (snapshot,) = capture.snapshots
    sample = model.ThreadSample(stack=len(snapshot.stacks), values=(model.Value(0, word),))
    files = (model.OpenFile("file", f"/home/{word}"),)
    threads = (model.Thread((sample,), 9, name=word),)
    other = model.Process(9, 1, "python", ("python", f"{word}.py"), word, in_job=False, files=files, threads=threads)
    return in_snapshot(
        capture,
        processes=(*snapshot.processes, other),
        stacks=(*snapshot.stacks, (model.Frame(word, f"/home/{word}.py", 1),)),
        sources=(*snapshot.sources, model.SourceLine(f"/home/{word}.py", 1, f"{word}()")),
    )


KNOWN_LINES = [line for known in logs.KNOWN_LINES for line in known.text.splitlines()[:1]]
LEFT_OUT = {
    in_logs: {"log"},
    in_sources: {"source"},
    in_lines_far_from_the_culprit: {"excerpt"},
    in_commands: {"command"},
    in_names: {"name"},
    in_titles: {"program"},
    in_settings: {"settings"},
    in_paths: {"path"},
    in_addresses: {"address"},
    in_file_names: {"log name"},
    in_gaps: {"operation", "sentence"},
    in_a_quoted_report: {"sentence"},
    in_a_pasted_frame: {"function"},
    in_another_users_process: set(),
}


def whole_bundle(capture, folder):
    return members(hangdoctor.save(capture, folder))


def test_every_kind_that_is_cut_down_gets_a_word():
    kept = {"ours", "machine", "identifier", "frame", "host", "rules", "value"}
    assert set().union(*LEFT_OUT.values()) == set(KINDS.values()) - kept


@pytest.mark.parametrize(("plant", "seed"), sampled(combinations(LEFT_OUT, SEEDS), 3))
def test_the_word_is_left_out(plant, seed, tmp_path, save_in_process):
    chance = random.Random(f"{plant.__name__} {seed}")
    word = marked_word(chance)
    capture = plant(recordings.load(BASE), word, chance)
    assert word in contents(capture, is_full=True)
    # The search for secrets runs before a bundle is made, and could hide a leak by finding the word.
    for text in (str(posted(capture)), *whole_bundle(capture, tmp_path).values()):
        assert [part for part in text.split(",") if word[1:-1] in part] == []


def in_a_frame(capture, word):
    return in_snapshot(capture, stacks=(*capture.snapshots[0].stacks, (model.Frame(word, f"/{word}/a.py", 1),)))


STAYS = {
    "a frame": in_a_frame,
    "code": lambda capture, word: in_snapshot(capture, sources=(model.SourceLine("a.py", 1, f"{word}.wait()"),)),
    "a host": lambda capture, word: in_snapshot(capture, host=word),
    "a script": lambda capture, word: in_processes(capture, lambda old: replace(old, command=("python", f"{word}.py"))),
    "an option": lambda capture, word: in_processes(capture, lambda old: replace(old, command=("sort", f"--{word}"))),
    "a package": lambda capture, word: in_snapshot(capture, packages={word: "1.0"}),
    "a checkpoint": lambda capture, word: in_snapshot(capture, checkpoint=model.Checkpoint(f"/{word}.pt", 1)),
    "a heartbeat": lambda capture, word: replace(capture, silence=model.Silence(f"/{word} was not touched", 9)),
}


@pytest.mark.parametrize("where", sampled(STAYS, 4))
def test_a_word_that_stays_is_in_the_list_of_contents(where, tmp_path, save_in_process):
    assert "qmarkedz" in whole_bundle(STAYS[where](recordings.load(BASE), "qmarkedz"), tmp_path)["contents.txt"]


def test_a_path_stays_only_if_the_verdict_names_it():
    capture = recordings.load("files.named_pipe_with_no_reader")
    verdict = hangdoctor.diagnose(capture)
    assert hangdoctor.diagnose(posted(capture)).chain[-1].who == verdict.chain[-1].who and "/" in verdict.chain[-1].who


VARIABLES = ["card", "d", "len(x)", "step", "rank", "self.pid"]
NUMBERS = [[4012888888881881] * 2, [12025550177, 12025550178], [48.858372, 48.858373]]


@pytest.mark.parametrize(("name", "numbers"), combinations(VARIABLES, NUMBERS))
def test_a_number_in_a_variable_is_left_out(name, numbers):
    def change(process):
        thread = process.threads[0]
        values = [(model.Value(0, name, number=numbers[at > 0]),) for at in range(len(thread.samples))]
        samples = tuple(replace(sample, values=own) for sample, own in zip(thread.samples, values, strict=True))
        return replace(process, threads=(replace(thread, samples=samples),))

    kept = posted(in_processes(recordings.load(BASE), change))
    digests = {sample.values[0].digest for sample in kept.snapshots[0].processes[0].threads[0].samples}
    assert str(numbers[0]) not in str(kept) and len(digests) == len(set(numbers))
