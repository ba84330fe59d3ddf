"""`watch --gpus`: every GPU job on the machine, new ones included."""

import contextlib
import time

from hangdoctor.errors import TargetError
from hangdoctor.observe import gpu_jobs
from hangdoctor.observe.job.discovery import Member
from hangdoctor.watch.actions.response import Responder, say
from hangdoctor.watch.follower import Follower, overslept
from hangdoctor.watch.jobs.kept_reader import READER
from hangdoctor.watch.jobs.local_job import LocalJob
from hangdoctor.watch.policy.settings import Settings

_LIST_EVERY_S = 30


def _follow_new_jobs(
    followers: dict[Member, Follower], jobs: list[gpu_jobs.GpuJob], settings: Settings, responder: Responder
) -> None:
    for job in jobs:
        # Ranks that were followed one by one until they connected are one job now.
        for top in list(followers):
            if top != job.top and top.pid in job.pids:
                responder.show(followers.pop(top).job.name, None)
    for job in jobs:
        if job.top not in followers:
            with contextlib.suppress(TargetError):
                # Only the GPUs' own processes count as named: the launcher must go on showing that it is one.
                followers[job.top] = Follower(LocalJob(job.pids, settings.kill_grace_s), settings, responder)
                say(f"watching {followers[job.top].job.name}")


def follow_gpus(settings: Settings, responder: Responder) -> int:
    followers, list_at = dict[Member, Follower](), 0.0
    while True:
        if time.monotonic() >= list_at:
            driver, jobs = gpu_jobs.find()
            if driver.absent and not list_at:
                remedy = "Name the job: hangdoctor watch PID."
                raise TargetError(f"There are no GPUs to watch: {driver.absent}.", remedy)
            if not jobs and not list_at:
                say("no job uses a GPU yet; new GPU jobs will be watched as they start")
            list_at = time.monotonic() + min(_LIST_EVERY_S, settings.timeout_s / 4)
            _follow_new_jobs(followers, jobs, settings, responder)
        for top in [top for top, follower in followers.items() if not follower.job.is_alive()]:
            follower = followers.pop(top)
            if last_status := follower.ended():
                return last_status
            say(f"{follower.job.name} has ended")
            responder.show(follower.job.name, None)
        for follower in followers.values():
            status = follower.tick()
            if status is not None and settings.once:
                return status
        READER.close_if_idle()
        if overslept(settings.tick_s):
            for follower in followers.values():
                follower.tracker.hold()
