"""analyze on ordinary training logs that end in a hang, at two sizes ten times apart."""

import itertools
import random

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support.harness import HANGDOCTOR

TIMEOUT = (
    "[rank3]:[E0301 12:00:00.000000000 ProcessGroupNCCL.cpp:632] [Rank 3] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=4711, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024, Timeout(ms)=600000) ran for 600012 "
    "milliseconds before timing out.\n"
)
WORDS = "the a of model answer question because river seven quickly green paper under never window told".split()  # noqa: SIM905


def _clock(step):
    return f"2026-03-01 {step // 3600 % 24:02}:{step // 60 % 60:02}:{step % 60:02},{step % 1000:03}"


def ranks(step, draw):
    lines = [f"{_clock(step)} INFO step {step} loss {draw.random():.4f} lr {draw.random() / 1e3:.2e} 812 tokens/s"] * 8
    if step % 500 == 0:
        lines[0] = f"{_clock(step)} INFO saved /checkpoints/run/step_{step}/model.safetensors"
    return "".join(f"[rank{rank}]: {line}\n" for rank, line in enumerate(lines))


def bars(step, draw):
    done = step // 10_000
    bar = f"\r{done:3}%|{'█' * (done // 10):10}| {step}/1000000 [{step // 60}:{step % 60:02}<9:10:11,  1.02it/s]"
    metrics = {"loss": round(draw.random(), 4), "grad_norm": draw.random(), "epoch": step / 1e4}
    return bar + (f"\n{metrics}\n" if step % 10 == 0 else "")


def megatron(step, draw):
    return (
        f"7:  [{_clock(step)[:19]}] iteration {step:8}/ 1000000 | consumed samples: {step * 512:12} | elapsed time per "
        f"iteration (ms): {draw.uniform(900, 1100):.1f} | learning rate: {draw.random() / 1e3:.6E} | lm loss: "
        f"{draw.random():.6E} | grad norm: {draw.random():.3f} | number of nan iterations:   0 |\n"
    )


def samples(step, draw):
    """One line in ten has words of its own."""
    line = f"sample: {' '.join(draw.choices(WORDS, k=14))}" if step % 10 == 0 else f"loss={draw.random():.4f}"
    return f"{_clock(step)} - train.py:{88 + step % 2} - INFO - step {step} {line}\n"


def write(path, style, size):
    draw, steps = random.Random(0), itertools.count()
    with open(path, "wb") as log:
        while log.tell() < size:
            log.write(style(next(steps), draw).encode())
        log.write(f"\n{TIMEOUT}".encode())


def main():
    with scratch_lab() as lab:
        for style, megabytes in itertools.product((ranks, bars, megatron, samples), (5, 50)):
            write(lab.folder / "train.log", style, megabytes * 10**6)
            verdict = lab.verdict("analyze", "train.log")
            assert (verdict["state"], verdict["waits_in"]) == ("hung", "collective"), verdict
            row = cost(lab, [HANGDOCTOR, "analyze", "train.log"], 1)
            print(f"{style.__name__:8} {megabytes:2} MB  {row}", flush=True)


if __name__ == "__main__":
    main()
