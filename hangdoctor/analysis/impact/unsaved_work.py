"""The step at which a job has stalled, and how much it has done since its last checkpoint."""

import re

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job
from hangdoctor.model import Checkpoint, LastCheckpoint

# As in step_500.pt, Lightning's step=500.ckpt, Megatron's iter_0000500 and the checkpoint-500 of transformers.
_STEP_IN_PATH = re.compile(r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|checkpoint-)(\d{1,12})(?!\d)", re.I)


def stalled_step(job: Job, chain: Chain) -> int | None:
    """Return the step counter's value in the first thread of the chain that has one, or else as a watchdog read it."""
    steps = filter(None, (progress.step_of(thread.wait) for thread in chain.threads))
    if step := next((step for step in steps if "epoch" not in step.name), None):
        return int(step.number or 0)
    return job.capture.history.value if job.capture.history else None


def _steps_since(job: Job, chain: Chain, checkpoint: Checkpoint) -> int | None:
    history = job.capture.history
    if checkpoint.step is not None and history and history.value is not None:
        return history.value - checkpoint.step
    named = _STEP_IN_PATH.findall("/".join(checkpoint.path.split("/")[-3:]))
    now = stalled_step(job, chain)
    if not named or now is None or now < int(named[-1]):
        return None
    return now - int(named[-1])


def _newest(job: Job, is_own: bool) -> Checkpoint | None:
    checkpoints = filter(None, (host.snapshot.checkpoint for host in job.hosts))
    wanted = (checkpoint for checkpoint in checkpoints if checkpoint.is_own == is_own)
    return min(wanted, key=lambda checkpoint: checkpoint.age_s, default=None)


def last_checkpoint(job: Job, chain: Chain) -> LastCheckpoint | None:
    """Return the newest checkpoint that the job is shown to have written, on any host."""
    if (newest := _newest(job, is_own=True)) is None:
        return None
    return LastCheckpoint(newest.path, round(newest.age_s, 1), _steps_since(job, chain, newest))


def doubtful_checkpoint(job: Job) -> Checkpoint | None:
    """Return the newest checkpoint in the job's folders, if none is shown to be its own. It may be another run's."""
    return None if _newest(job, is_own=True) else _newest(job, is_own=False)
