"""Which of the variables that differ between ranks are shown, and that the verdict never rests on them."""

import ast
import textwrap

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import hangdoctor
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.knowledge.variables import last_name
from hangdoctor.model.variables import Holding, Inspection, Variable
from hangdoctor.observe.files.flows import ATTRIBUTE, Flows, Symbol
from hangdoctor.phrases import grouped
from hangdoctor.postable import postable
from tests.support import recordings
from tests.unit import builder
from tests.unit.jobs import FUTEX, job, process, waiter
from tests.unit.recorded_jobs import FILE, call, ranks

# A line that ends in `# usual` or `# odd` is where those ranks wait.
EVALUATES = """
def main(args):
    seen = 0
    for step, batch in enumerate(loader):
        loss = train(batch)  # usual
        seen += 1
        if step % args.eval_every == 0:
            barrier()  # odd
"""
EPOCHS = """
def main():
    files = list_files()
    loader = load(files)
    for batch in loader:
        loss = train(batch)  # usual
    barrier()  # odd
"""
SKIPS = """
def main():
    for batch in loader:
        if is_bad(batch):
            skipped += 1
            continue
        train(batch)  # usual
    barrier()  # odd
"""
STOPS = """
def should_stop(self, score):
    if score > self.best:
        self.bad_epochs += 1
    return self.bad_epochs > 2
def main():
    while True:
        train()  # usual
        if stopper.should_stop(validate()):
            break
    barrier()  # odd
"""
SAVES = """
def main(due, score, best):
    for batch in loader:
        train(batch)  # usual
    if {}:
        barrier()  # odd
"""


def parted(source, variables, odd=(1,), size=3):
    """`variables` has each one's value on every rank. A name that ends in `#` has a length, and a list is a shape."""
    lines = source.strip().split("\n")
    line_of = {text.rpartition("# ")[2]: number for number, text in enumerate(lines, 1)}
    calls = ("barrier" if rank in odd else "all_reduce" for rank in range(size))
    places = [(name, line_of["odd" if name == "barrier" else "usual"]) for name in calls]
    threads = (waiter(f"{name} torch/distributed/distributed_c10d.py", call=FUTEX, line=line) for name, line in places)
    flows, read = Flows({FILE: ast.parse(source.strip())}), []
    for label, values in variables.items():
        name, measure = label.removesuffix("#"), "length" if label.endswith("#") else "value"
        measure = "shape" if isinstance(values[0], list) else measure
        symbol = Symbol(ATTRIBUTE, last_name(name)) if "." in name else flows.local("main", last_name(name))
        holders = grouped((repr(value), 10 + rank) for rank, value in enumerate(values))
        holdings = tuple(Holding(measure, value, tuple(pids)) for value, pids in holders.items())
        read.append(Variable(name, "main", "train.py", 1, flows.change(symbol), flows.uses(symbol), holdings))
    processes = (process(10 + rank, thread, rank=(rank, size)) for rank, thread in enumerate(threads))
    return job(*processes, inspection=Inspection(tuple(flows.decisions), tuple(read)))


def rows(capture):
    return [difference.text for difference in hangdoctor.diagnose(capture).differences]


def names(capture):
    return [difference.name for difference in hangdoctor.diagnose(capture).differences]


def said(capture):
    verdict = hangdoctor.diagnose(capture)
    return " ".join(note.text for note in (*verdict.evidence, *verdict.advice))


def test_the_condition_comes_first_and_consequences_are_left_out():
    variables = {"step": [26, 25, 26], "seen": [25, 26, 25], "loss": [0.1, 0.2, 0.3], "offset": [0, 100, 200]}
    capture = parted(EVALUATES, variables | {"args.max_steps": [9, 8, 9], "args.eval_every": [50, 25, 50]})
    first, second = hangdoctor.diagnose(capture).differences
    assert (first.text, first.in_condition) == ("`args.eval_every` is 25 on rank 1, and 50 on ranks 0,2", True)
    assert (second.name, second.in_condition) == ("args.max_steps", False)
    assert rows(parted(EVALUATES, variables | {"args.eval_every": [50, 50, 50]})) == []


def test_a_step_that_is_far_from_the_others_is_no_consequence():
    assert names(parted(EVALUATES, {"step": [191, 200, 191]})) == ["step"]


@pytest.mark.parametrize(
    ("source", "name", "values"), [(SKIPS, "skipped", [0, 1, 0]), (STOPS, "stopper.bad_epochs", [0, 3, 1])]
)
def test_what_led_a_rank_out_of_its_loop_is_shown(source, name, values):
    assert names(parted(source, {"unrelated": [5, 6, 5], name: values})) == [name]


@pytest.mark.parametrize(
    ("condition", "name", "values", "is_shown"),
    [
        ("self.calls % 10 == 0", "self.calls", [9, 10, 9], True),
        ("self.calls % 10 == 0", "self.calls", [11, 10, 11], False),
        ("self.task_id == 2", "self.task_id", [0, 2, 1], True),
        ("self.user_id in banned", "self.user_id", [70012, 88341, 70012], False),
        ("due", "self.task_id", [0, 2, 0], False),
        ("Random(self.seed).random() < 0.1", "self.seed", [42, 43, 44], True),
        ("due", "self.seed", [42, 43, 42], False),
    ],
)
def test_counts_ids_and_seeds_are_shown_only_where_they_decide(condition, name, values, is_shown):
    source = SAVES.format(condition) + "    self.calls += 1"
    assert names(parted(source, {name: values})) == ([name] if is_shown else [])


@pytest.mark.parametrize(
    ("leaves", "losses", "is_shown"),
    [
        ("continue", [0.19, 0.22, 0.13], False),
        ("continue", [0.19, float("nan"), 0.13], True),
        ("continue", [0.19, 250.0, 0.13], True),
        ("continue", [0.5, 0.8, 0.5], True),
        ("break", [0.19, 0.22, 0.13], True),
    ],
)
def test_an_ordinary_loss_of_a_later_batch_is_not_shown_for_a_skip(leaves, losses, is_shown):
    source = SKIPS.replace("is_bad(batch)", "is_bad(loss := score(batch))").replace("continue", leaves)
    assert ("loss" in names(parted(source, {"loss": losses}))) == is_shown


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({"loader#": [10, 6, 10], "loader[0]#": [3, 4, 3], "self.loader[1]#": [2, 4, 2]}, ["loader"]),
        ({"loader[0]#": [3, 2, 3], "loader[1]#": [5, 4, 5], "files#": [9, 8, 9]}, ["loader[0]", "files"]),
        ({"loader[0]": [[20, 8], [27, 8], [34, 8]]}, []),
        ({"loader[0]": [[20, 8], [19, 8], [20, 8]]}, ["loader[0]"]),
    ],
)
def test_a_list_takes_one_row_and_the_sizes_of_its_samples_take_none(variables, shown):
    assert names(parted(EPOCHS, variables)) == shown


def test_a_closures_variable_is_tied_to_the_closures_condition():
    source = "def make_hook(due):\n" + textwrap.indent(SAVES.format("due").replace("due, ", "").lstrip(), "    ")
    (difference,) = hangdoctor.diagnose(parted(source, {"due": [False, True, False]})).differences
    assert (difference.name, difference.in_condition) == ("due", True)


def test_a_number_of_steps_to_take_is_no_counter():
    source = EPOCHS.replace("files = list_files()", "steps = plan()").replace("in loader", "in range(steps)")
    assert names(parted(source, {"steps": [11, 10, 11]})) == ["steps"]


def test_the_index_of_another_loop_is_a_consequence():
    source = EPOCHS.replace("    loader = load(files)", "    for n in range(4):\n        loader = load(files, n)")
    assert names(parted(source, {"n": [3, 0, 3], "files#": [11, 10, 11]})) == ["files"]


def test_a_rank_test_that_only_skips_logging_hides_no_length():
    source = EPOCHS.replace("# usual", "# usual\n        if rank != 0:\n            continue")
    assert names(parted(source, {"files#": [11, 10, 11]})) == ["files"]


def test_under_a_test_of_the_rank_only_that_condition_is_shown():
    capture = parted(SAVES.format("rank == 1 and due"), {"due": [False, True, False], "args.max_steps": [9, 8, 9]})
    assert names(capture) == ["due"] and "batches" not in said(capture)


def test_unequal_batches_are_named_with_their_cure():
    capture = parted(EPOCHS, {"files#": [11, 10, 11]})
    assert rows(capture) == ["`files` has 10 items on rank 1, and 11 on ranks 0,2"]
    assert "the ranks have unequal numbers of batches" in said(capture) and "DistributedSampler" in said(capture)
    assert "probably have unequal numbers of batches: ranks 0,2 are still in the loop" in said(parted(EPOCHS, {}))
    assert "skipped a batch or left early (train.py:3)" in said(parted(SKIPS, {}))


def test_a_rank_that_left_with_more_data_or_under_a_condition_did_not_run_out():
    assert "unequal" not in said(parted(EPOCHS, {"files#": [10, 11, 10]}))
    assert "unequal" not in said(parted(SAVES.format("score < best"), {}))


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([0.61, 0.61 - 0.028, 0.61], "is 0.582 on rank 1, and 0.61 on ranks 0,2"),
        ([1.0, 1.00000012, 1.0], "is 1.0000001 on rank 1, and 1.0 on ranks 0,2"),
        ([0.5, 1798761234.75, 0.5], "is 1798761234.75 on rank 1, and 0.5 on ranks 0,2"),
        ([None, float("nan"), None], "is nan on rank 1, and None on ranks 0,2"),
    ],
)
def test_a_float_has_the_digits_that_tell_it_apart(values, text):
    assert rows(parted(SAVES.format("score < best"), {"score": values})) == [f"`score` {text}"]


def test_many_ranks_and_many_values_fit_a_row():
    variables = {"best": [1 if rank == 77 else 2 for rank in range(128)], "score": [rank / 8 for rank in range(128)]}
    assert rows(parted(SAVES.format("score < best"), variables, odd=(77,), size=128)) == [
        "`best` is 1 on rank 77, and 2 on ranks 0-76,78-127",
        "`score` is 9.625 on rank 77, 0.0 on rank 0, 15.875 on rank 127, and has 125 other values on 125 ranks",
    ]


def test_only_a_mismatch_asks_for_the_ranks_variables():
    assert Diagnosis(ranks([call(5)], [call(5, "broadcast")])).inquiry(with_locals=False).ranks == (10, 11)
    assert Diagnosis(ranks([call(5)], [call(5)])).inquiry(with_locals=False) is None
    for name in "locks.two_locks", "gpus.healthy", "gpus.straggler":
        assert Diagnosis(recordings.load(name)).inquiry(with_locals=False) is None


def test_a_real_jobs_bundle_gives_the_same_rows_and_its_healthy_twin_was_not_asked():
    capture = recordings.load("parted.one_rank_has_a_batch_more")
    cut = postable(capture, hangdoctor.diagnose(capture))
    assert rows(cut) == rows(capture) == ["`loader` has 11 batches on rank 0, and 10 on ranks 1-2"]
    assert "the ranks have unequal numbers of batches" in said(cut)
    assert recordings.load("parted.all_ranks_have_as_many_batches").snapshots[0].inspection is None


@pytest.mark.parametrize(
    ("odd", "is_posted"), [(25, True), (5_000_000, True), (481_516_234, False), (-7_654_321, False)]
)
def test_a_number_that_may_identify_somebody_is_shown_but_not_posted(odd, is_posted):
    capture = parted(SAVES.format("due"), {"due": [0, odd, 0]})
    assert names(capture) == ["due"]
    assert names(postable(capture, hangdoctor.diagnose(capture))) == (["due"] if is_posted else [])


NAMES = ("args.eval_every", "step", "files#", "loader#", "skipped", "stopper.bad_epochs", "x.max_batches", "other")
VARIABLES = st.dictionaries(st.sampled_from(NAMES), st.lists(st.integers(0, 3), min_size=3, max_size=3))


@given(st.sampled_from([EVALUATES, EPOCHS, SKIPS, STOPS]), VARIABLES, st.sampled_from([(0,), (1,), (0, 2)]))
def test_values_are_true_change_no_key_of_the_verdict_and_only_those_shown_are_passed_on(source, variables, odd):
    capture = parted(source, variables, odd)
    verdict = hangdoctor.diagnose(capture)
    unread = hangdoctor.diagnose(replace(capture, snapshots=(replace(capture.snapshots[0], inspection=None),)))
    assert replace(verdict, differences=(), evidence=(), advice=()) == replace(unread, evidence=(), advice=())

    assert len(verdict.differences) <= 3
    truth = {label.removesuffix("#"): values for label, values in variables.items()}
    for difference in verdict.differences:
        shown = {rank: int(value.value) for value in difference.values for rank in value.ranks}
        assert shown == dict(enumerate(truth[difference.name])) and len(difference.values) > 1

    cut = postable(capture, verdict)
    assert {one.name for one in cut.snapshots[0].inspection.variables} == {one.name for one in verdict.differences}
    assert msgspec.to_builtins(hangdoctor.diagnose(cut)) == msgspec.to_builtins(verdict)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("while not os.path.exists(path):\n    time.sleep(1)", 1),
        ("while True:\n    time.sleep(1)\n    if os.path.exists(path):\n        break", 3),
        ("while not os.path.exists(path):\n    time.sleep(1)\n    work()", 2),
    ],
)
def test_a_loop_is_shown_by_its_test_only_if_it_does_nothing_else(source, shown):
    verdict = builder.verdict(textwrap.dedent(source), builder.thread([2]))
    assert (verdict.chain[0].line, verdict.chain[0].source) == (shown, source.split("\n")[shown - 1].strip())
    assert verdict.culprit.line == 2
