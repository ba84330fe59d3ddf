"""What torch's analyser of Flight Recorder dumps prints, from torch 2.5 to 2.13."""

import pytest

import hangdoctor
from tests.support.logs import loaded

TORCH = "/venv/site-packages/torch/distributed"
STACK = f"collective stack trace: \n all_reduce at {TORCH}/distributed_c10d.py:9\nreport at /job/train.py:41\n"
SIZES = "SIZE_OR_SYNTAX_MISMATCH, Expected input sizes: '[[6, 4]]' does not match found input sizes: '[[6, 3]]'"
ERRORS = {
    "[6, 3]": SIZES,
    "broadcast": "COLLECTIVE_TYPE_MISMATCH, Expected collective type: 'all_reduce' does not match found collective "
    "type: 'broadcast'",
    "float16": "COLLECTIVE_DTYPE_MISMATCH, Expected dtypes: '{'Float'}' does not match found dtype: "
    "'{'Float'}/{'Half'}/{'Half'}'",
}


def block(heading, fault, members="{0, 1, 2, 3}", group="0:default_pg", state="scheduled"):
    return (
        f"{heading}\ngroup info: {group}\ncollective: nccl:all_reduce\n{fault if 'missing' in fault else ''}\n"
        f"input sizes: [[6, 4]]\noutput sizes: [[6, 4]]\nexpected ranks: {members}\ncollective state: {state}\n"
        f"{fault if 'error' in fault else ''}\n{STACK}"
    )


def missing(ranks, sequence=17, **details):
    heading = f"Not all ranks joining collective, sequence number: {sequence}\ninternal record id: {sequence - 1}"
    return block(heading, f"missing ranks: {ranks}", **details)


def errors(error, ranks, heading="Collective sequence number: 17 has errors"):
    return block(heading, "error msg: " + ", ".join(f"Culprit rank {rank}; Error type: {error}" for rank in ranks))


def judged(folder, text):
    return hangdoctor.diagnose(loaded(folder, text))


@pytest.mark.parametrize(
    "text",
    [
        missing("{2}"),
        missing("{2}").replace("collective, sequence", "collective: sequence"),
        block("Not all ranks joining collective 17 at entry 16", "missing ranks: {2}", members="4"),
        " ".join(missing("{2}").split()),
        missing("{1}", sequence=3, state="completed") + missing("{2}") + missing("{1, 2}", sequence=18),
    ],
    ids=["2.7", "2.6", "before 2.6", "on one line", "among others"],
)
def test_a_missing_rank(tmp_path, text):
    verdict = judged(tmp_path, text)
    assert (verdict.state, verdict.waits_in, verdict.culprit.rank) == ("unknown", "collective", 2)
    assert "rank 2 has not reached collective 17 of group default_pg" in verdict.summary


def test_a_subgroup_keeps_the_jobs_ranks(tmp_path):
    verdict = judged(tmp_path, missing("{12}", members="{8, 12, 4}", group="5"))
    assert verdict.culprit.rank == 12 and "collective 17 of group 5" in verdict.summary


def test_most_ranks_are_missing(tmp_path):
    verdict = judged(tmp_path, missing("{1, 2, 3}"))
    assert verdict.culprit.rank == 1 and "{1, 2, 3}" in verdict.summary


@pytest.mark.parametrize("odd", ERRORS)
@pytest.mark.parametrize("heading", ["Collective sequence number: 17 has errors", "Collective 17 at entry 16 errors"])
def test_a_call_that_differs(tmp_path, odd, heading):
    verdict = judged(tmp_path, errors(ERRORS[odd], [3], heading))
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == ("hung", "rank_mismatch", 3)
    assert odd in verdict.summary.partition(" where ")[0]


def test_where_the_analyser_blames_all_but_its_first_rank_that_one_is_odd(tmp_path):
    culprit = judged(tmp_path, errors(SIZES, [1, 2, 3])).culprit
    assert (culprit.rank, culprit.file, culprit.line) == (0, "/job/train.py", 41)


def test_calls_that_differ_only_in_their_state_are_no_mismatch(tmp_path):
    error = "COLLECTIVE_STATE_MISMATCH, Expected state: 'scheduled' does not match found state: 'completed'"
    verdict = judged(tmp_path, errors(error, [3]))
    assert (verdict.state, verdict.cause) == ("unknown", "transport")


OLD = "for group 0:default_pg collective nccl:all_reduce "


@pytest.mark.parametrize(
    ("text", "cause", "rank"),
    [
        (f"Not all ranks joining collective {OLD} Missing ranks are {{1}}  [[6]] [[6]] 4 scheduled", "unknown", 1),
        (
            f"Collective 4 errors {OLD}\nFound errors: Error rank 2, MatchState.SIZE_OR_SYNTAX_MISMATCH",
            "rank_mismatch",
            2,
        ),
        (errors("SIZE_OR_SYNTAX_MISMATCH", [1]), "rank_mismatch", 1),
        (errors("SIZE_OR_SYNTAX_MISMATCH", [1, 2, 3]), "rank_mismatch", None),
        (block("Input/output mismatch in the collective sequence number: 17", ""), "rank_mismatch", None),
    ],
)
def test_a_finding_that_is_too_short_for_records(tmp_path, text, cause, rank):
    verdict = judged(tmp_path, text)
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == ("unknown", cause, rank)
