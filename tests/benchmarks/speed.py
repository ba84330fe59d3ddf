"""hangdoctor and its peers on one hung job of 25 processes. Needs pystack."""

import statistics
from pathlib import Path

import psutil

from tests.benchmarks.measuring import longest_pause_ms, once_s, peak_mb, scratch_lab
from tests.support.harness import HANGDOCTOR

ROUNDS = 5


def main():
    py_spy, pystack = (Path(HANGDOCTOR).with_name(name) for name in ("py-spy", "pystack"))
    with scratch_lab() as lab:
        job = lab.scenario("training.eight_ranks", ready=9)
        pids = [job.pid, *(each.pid for each in psutil.Process(job.pid).children(recursive=True))]
        verdict = lab.attach(job, window=0)
        assert (len(pids), verdict["cause"], verdict["culprit"]["rank"]) == (25, "socket_wait", 5), verdict

        def on_each(command):
            return ["sh", "-c", f'for pid; do {command} "$pid"; done', "sh", *pids]

        tools = {
            "hangdoctor attach --window 0": [HANGDOCTOR, "attach", job.pid, "--window", 0],
            "py-spy dump --native, on each": on_each(f"{py_spy} dump --native --pid"),
            "pystack remote --native-all, on each": on_each(f"{pystack} remote --native-all"),
            "py-spy dump --subprocesses": [py_spy, "dump", "--subprocesses", "--pid", job.pid],
        }
        # In turn, so that a slow spell of the machine falls on all alike.
        rounds = [[once_s(lab, command) for command in tools.values()] for _ in range(ROUNDS)]
        seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
        for (name, command), wall_s in zip(tools.items(), seconds, strict=True):
            cost = f"{peak_mb(lab, command):5.0f} MB  longest pause {longest_pause_ms(lab, command, pids):4.0f} ms"
            print(f"{name:38} {wall_s:6.2f} s  {wall_s / seconds[0]:5.1f}x  {cost}", flush=True)


if __name__ == "__main__":
    main()
