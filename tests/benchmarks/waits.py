"""Verdicts on generated waits: `python -m tests.benchmarks.waits --seed 1 --count 300 --jobs 12`.

Exits with 1 unless no healthy program is `hung`, 90% are `progressing` or `slow`, and 95% of the twins are `hung`.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.measuring import scratch_lab
from tests.support import wait_programs

KINDS = ("healthy", "twin")  # in the order of wait_programs.pair
EXPECTED = {"healthy": ("progressing", "slow"), "twin": ("hung",)}
_QUICK_PERIOD_S = 0.4
_TWIN_WATCH_S = 3  # several quick periods, and more than two of signal.alarm's shortest


def diagnose(lab, program, *options):
    """Returns the real command's verdict on the program."""
    job = wait_programs.start(lab, program)
    return lab.verdict("attach", job.pid, *options, before=wait_programs.network(lab), timeout=150)


def label_error(lab, seed, index, kind):
    """Returns what is wrong with a program's label, or None. Runs the program quickly, and without hangdoctor."""
    program = wait_programs.pair(seed, index, _QUICK_PERIOD_S, witness=True)[KINDS.index(kind)]
    job = wait_programs.start(lab, program)
    began = time.monotonic()
    if kind == "twin":
        time.sleep(_TWIN_WATCH_S)
    else:
        while wait_programs.count_steps(lab) < 4 and time.monotonic() < began + 20:
            time.sleep(0.1)
    steps, elapsed_s = wait_programs.count_steps(lab), time.monotonic() - began
    log = lab.text() + lab.text("helper.log")

    if job.poll() is not None:
        problem = "ended"
    elif "Traceback" in log and "bad record" not in log:
        problem = "raised an error that is not its fault"
    elif kind == "twin" and steps:
        problem = "is not stuck"
    elif kind == "healthy" and steps < 4:
        problem = "is stuck"
    elif steps > elapsed_s / _QUICK_PERIOD_S + 3:
        problem = "does not wait"
    else:
        return None
    return f"{kind} {index} {problem}, with {steps} steps in {elapsed_s:.1f} s\n    {program.parts}\n{log[-1500:]}"


def _keep(lab, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("*.py", "*.log", "*.zip"):
        for file in lab.folder.glob(pattern):
            shutil.copy(file, folder)


def _judge(options, index, kind):
    """Returns the state of one program, and prints it if it is a miss."""
    program = wait_programs.pair(options.seed, index, options.period)[KINDS.index(kind)]
    is_hurried = kind == "twin" and not options.patient
    timeout = ("--timeout", 3) if is_hurried else ()
    with scratch_lab() as lab:
        try:
            verdict = diagnose(lab, program, *timeout)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            verdict = {"state": "error", "cause": type(error).__name__, "summary": str(error)}
        state = verdict["state"]
        if state not in EXPECTED[kind]:
            headline = f"{kind} {index} is {state} ({verdict.get('cause')}): {verdict['summary']}"
            print(f"{headline}\n    {program.parts}", flush=True)
            if options.keep:
                _keep(lab, options.keep / f"{kind}-{options.seed}-{index}")
    return state


def _check_label(options, index, kind):
    with scratch_lab() as lab:
        error = label_error(lab, options.seed, index, kind)
    if error:
        print(error, flush=True)
    return "wrong" if error else "right"


def _meets(what, states, wanted, least):
    """Returns whether at least that share of the programs has a wanted state, and prints the figure."""
    count, total = sum(states[state] for state in wanted), states.total()
    print(f"{what}: {count} of {total}, {count / total:.1%} (needs {least:.0%})")
    return count >= least * total


def _score(states):
    """Returns whether every figure is met, and prints the figures."""
    met = []
    if healthy := states.get("healthy"):
        print(f"healthy that are hung: {healthy['hung']} of {healthy.total()} (needs 0)")
        met.append(not healthy["hung"])
        met.append(_meets("healthy that are progressing or slow", healthy, EXPECTED["healthy"], 0.9))
    if twins := states.get("twin"):
        met.append(_meets("twins that are hung", twins, EXPECTED["twin"], 0.95))
    has_errors = any(counts["error"] for counts in states.values())
    return all(met) and not has_errors


def _parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300, help="how many healthy programs, each with its twin")
    parser.add_argument("--jobs", type=int, default=12, help="how many programs run side by side")
    parser.add_argument("--index", type=int, nargs="+", help="run only the programs with these indexes")
    parser.add_argument("--only", choices=KINDS, help="run only this kind")
    parser.add_argument("--period", type=float, help="seconds for each step; default: drawn from 5 to 15")
    parser.add_argument("--patient", action="store_true", help="give twins the default timeout too, not 3 s")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each miss's program, log and bundle here")
    parser.add_argument("--labels", action="store_true", help="only check that healthy ones step and twins do not")
    return parser.parse_args()


def main():
    options = _parse()
    kinds = [options.only] if options.only else KINDS
    run = _check_label if options.labels else _judge
    cases = [(index, kind) for index in options.index or range(options.count) for kind in kinds]
    states = {kind: Counter() for kind in kinds}
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda case: run(options, *case), cases)
        for (_, kind), state in zip(cases, results, strict=True):
            states[kind][state] += 1
    for kind, counts in states.items():
        print(f"{kind}: {dict(counts)}")
    if options.labels:
        return int(any(counts["wrong"] for counts in states.values()))
    return int(not _score(states))


if __name__ == "__main__":
    sys.exit(main())
