"""Random programs of collectives and transfers, stopped at a random moment."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.report.render import screen
from tests.support.thorough import sampled
from tests.unit.gpu_jobs import ON_A_SOCKET
from tests.unit.recorded_jobs import call, dumps, ranks

SIZE = 5
GROUPS = {"0": tuple(range(SIZE)), "a": (0, 1, 2), "b": (2, 3), "c": (4, 1, 0)}
SEEDS = sampled(range(60), 4)


def program(chance):
    """Steps in one order that every rank keeps. Each has the call of each rank that takes part."""
    counts, steps = Counter(), []
    for _ in range(12):
        group, shape = chance.choice(list(GROUPS)), (chance.randint(1, 9),)
        if chance.random() < 0.3:
            sender, receiver = chance.sample(range(len(GROUPS[group])), 2)
            halves = {GROUPS[group][sender]: f"send {sender}->{receiver}"}
            halves[GROUPS[group][receiver]] = f"recv {receiver}<-{sender}"
            counts.update((group, rank) for rank in halves)
            steps.append({rank: call(counts[group, rank], name, shape, group=group) for rank, name in halves.items()})
        else:
            counts[group] += 1
            operation = chance.choice(["all_reduce", "broadcast", "all_gather"])
            steps.append(dict.fromkeys(GROUPS[group], call(counts[group], operation, shape, group=group)))
    return [dict.fromkeys(range(SIZE), call(0, "barrier")), *steps, dict.fromkeys(range(SIZE), call(counts["0"] + 1))]


def run(steps, late, stops_at):
    """Each rank queues all of its calls, but `late` only those before that step."""
    calls, blocked = [[] for _ in range(SIZE)], set()
    for index, step in enumerate(steps):
        away = {late} & step.keys() if index >= stops_at else set()
        finishes = not (away or blocked & step.keys())
        blocked |= set() if finishes else step.keys()
        for rank in step.keys() - away:
            calls[rank].append(replace(step[rank], finished=finishes))
    return calls


@pytest.mark.parametrize("seed", SEEDS)
def test_in_a_right_program_every_chain_leads_to_the_late_rank(seed):
    chance = random.Random(seed)
    steps, late = program(chance), chance.randrange(SIZE)
    calls = run(steps, late, chance.randrange(1, len(steps)))
    live = hangdoctor.diagnose(ranks(*calls, groups=GROUPS, threads={late: ON_A_SOCKET}))
    dumped = hangdoctor.diagnose(dumps(*calls, groups=GROUPS))
    assert (live.waits_in, live.cause, live.culprit.rank) == ("collective", "socket_wait", late)
    assert (dumped.cause, dumped.culprit.rank) == ("unknown", late)


@pytest.mark.parametrize("seed", SEEDS)
def test_records_that_make_no_sense_still_give_a_report(seed):
    chance = random.Random(seed)
    entries = [entry for step in program(chance) for entry in step.values()]
    calls = [
        [replace(entry, finished=chance.random() < 0.5) for entry in chance.sample(entries, chance.randrange(6))]
        for _ in range(SIZE)
    ]
    for capture in (ranks(*calls, groups=GROUPS, backend=chance.choice(["gloo", "nccl"])), dumps(*calls)):
        verdict = hangdoctor.diagnose(capture)
        assert verdict.summary in " ".join(screen.plain(screen.report(verdict, capture, 1000)).split())
        assert not verdict.proven or verdict.cause == "rank_mismatch"
        assert verdict.culprit.rank in (None, *range(SIZE))
