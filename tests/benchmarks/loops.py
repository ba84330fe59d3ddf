"""Verdicts on generated loops: `python -m tests.benchmarks.loops [COUNT [FIRST_SEED [FOLDER_FOR_BUNDLES]]]`."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.measuring import scratch_lab
from tests.support import loop_programs

HEALTHY = ("progressing", "slow")
KINDS = {"healthy": loop_programs.healthy, "twin": loop_programs.hung_twin}


def judge(kind, seed, folder):
    program = KINDS[kind](seed)
    with scratch_lab() as lab:
        keep = ("-o", Path(folder, f"{kind}-{seed}.zip").absolute()) if folder else ()
        verdict = lab.attach(lab.program(program.source), *keep, window=3)
    if (verdict["state"] in HEALTHY) != (kind == "healthy") or verdict["state"] == "idle":
        print(f"{kind} {seed} is {verdict['state']}: {verdict['summary']}\n    {program.parts}", flush=True)
    return verdict["state"]


def main(count="300", first="0", folder=None):
    seeds = range(int(first), int(first) + int(count))
    with ThreadPoolExecutor(4) as pool:
        healthy, twins = (Counter(pool.map(judge, [kind] * len(seeds), seeds, [folder] * len(seeds))) for kind in KINDS)
    print(f"healthy: {dict(healthy)}\ntwins: {dict(twins)}")
    recognised = sum(healthy[state] for state in HEALTHY) >= 0.85 * len(seeds)
    return int(not recognised or healthy["hung"] or any(twins[state] for state in (*HEALTHY, "idle")))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
