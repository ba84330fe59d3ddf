"""Carries out `hangdoctor attach`. It needs no typer, so that the job can be read without waiting for that import."""

import contextlib
import functools
import importlib
import math
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

from msgspec.structs import replace

from hangdoctor.api import observing, patience
from hangdoctor.cli import remote, watching_on
from hangdoctor.cli.attach_request import AttachRequest
from hangdoctor.cli.output import Form, warn
from hangdoctor.errors import UsageError
from hangdoctor.model import EXIT_CODES
from hangdoctor.report.render import terminal
from hangdoctor.watch.policy import settings


def _own_rules(request: AttachRequest) -> tuple[str, ...]:
    if not request.rules:
        return ()
    from hangdoctor.api import loading

    return loading.read_rules(request.rules)


def _host_names(request: AttachRequest) -> list[str]:
    names = list(request.host_list or ())
    if request.hostfile:
        from hangdoctor.cluster import hosts

        names += hosts.read_hostfile(request.hostfile) or [""]  # an empty file is refused later, as naming no host
    return names


def _gatherer(request: AttachRequest, limit_s: float) -> remote.Gather | None:
    """Return the function that captures the job on other hosts, or None for a job on this host."""
    names = _host_names(request)
    if sum(map(bool, (request.pids, request.slurm is not None, names, request.pods))) > 1:
        problem = "The job is named in more than one way."
        raise UsageError(problem, "Give one of these: a PID, --slurm, --hosts, --pods.")
    elsewhere = remote.Remote(
        request.pods,
        request.namespace,
        request.container,
        request.context,
        request.debug_image,
        request.match,
        request.remote_command,
    )
    return elsewhere.gatherer(request.slurm, names, request.via, limit_s)


def _preparations() -> Iterator[None]:
    """Load what the verdict needs, and then what its bundle needs. Each part runs while the workers read."""
    importlib.import_module("hangdoctor.api.diagnosis")
    yield
    from hangdoctor.api import saving

    saving.prepare()


def attach(request: AttachRequest) -> NoReturn:
    waiting = patience.Patience(settings.seconds(request.timeout, "--timeout"), watches_on=request.window is None)
    window_s = patience.DEFAULT_WINDOW_S if request.window is None else request.window
    sampling = observing.Options(window_s, request.deadline, request.pause, request.ask_nccl)
    form = Form(request.json, request.markdown, request.all, request.explain, request.full)
    rules = _own_rules(request)
    gather = _gatherer(request, sampling.limit_s)
    if request.pause:
        warn("--pause stops each process for a moment, which can make a blocked system call return early.")
    with contextlib.ExitStack() as cleanup:
        kept = cleanup.enter_context(contextlib.closing(observing.KeptWorkers()))
        with terminal.progress_bar("hosts" if gather else "sampling") as on_progress:
            if gather:
                capture = replace(gather(sampling, on_progress, time.monotonic() - waiting.began), rules=rules)
            else:
                pids = request.pids or observing.only_gpu_job()
                sampling = observing.within_memory(sampling, pids)
                first = waiting.first_options(sampling)
                prepare = functools.partial(next, _preparations(), None)
                capture = observing.observe(pids, first, rules, on_progress, prepare, kept)

        from hangdoctor.api import inquiring, saving

        privacy = saving.Privacy(request.anonymize, not request.no_logs, not request.no_source, full=request.full)
        source = patience.Source(gather) if gather else patience.LocalSource(capture, kept)
        capture = patience.watch_until_known(capture, source, sampling, waiting, watching_on.Terminal(cleanup, privacy))
    inquirer = inquiring.Inquirer(gather, request.with_locals, waiting.began + (request.deadline or math.inf))
    saved = saving.diagnose_and_save(capture, privacy, request.output, warn, inquirer.completed)
    if request.with_locals and not saved.owners.verdict.locals:
        warn("--locals has nothing to show: there is no culprit, or none of its variables could be read.")
    form.print(saved.bundled if request.markdown else saved.owners)
    sys.exit(EXIT_CODES[saved.owners.verdict.state])
