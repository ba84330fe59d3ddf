"""The command line of `hangdoctor attach`. It imports little besides typer, since `early_parser.py` waits for it."""

from typing import Annotated

from typer import Argument, Context, Option

from hangdoctor.cli import options
from hangdoctor.cli.attach_request import AttachRequest


def attach(
    invocation: Context,
    pids: Annotated[
        list[int] | None,
        Argument(metavar="PID", help="Any process of the job. Default: your GPU job, if you have only one."),
    ] = None,
    timeout: Annotated[
        str,
        Option(
            metavar="DURATION",
            help="The longest time to watch. A wait for a peer, a disk or a GPU counts as hung after this long.",
        ),
    ] = "60s",
    window: Annotated[
        float | None,
        Option(
            metavar="SECONDS", help="Watch for just this long; 0 takes one sample. Default: until there is a verdict."
        ),
    ] = None,
    deadline: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Report within this time, even if some of the job could not be read."),
    ] = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The file or folder to write the bundle to.")
    ] = ".",
    json: options.Json = False,
    markdown: options.Markdown = False,
    all: options.All = False,
    explain: options.Explain = False,
    with_locals: Annotated[
        bool, Option("--locals", help="Also show the culprit's local variables. They are saved only with --full.")
    ] = False,
    rules: options.Rules = None,
    pause: Annotated[
        bool, Option("--pause", help="Also run py-spy --native, which stops each process for a moment.")
    ] = False,
    ask_nccl: options.AskNccl = False,
    full: options.Full = False,
    anonymize: options.Anonymize = False,
    no_logs: options.NoLogs = False,
    no_source: options.NoSource = False,
    slurm: options.Slurm = None,
    host_list: Annotated[
        list[str] | None,
        Option("--hosts", metavar="HOSTS", help="Read the job on these hosts, over ssh: gpu01,gpu02 or 'gpu[01-16]'."),
    ] = None,
    hostfile: Annotated[
        str | None, Option(metavar="FILE", help="Like --hosts, from a file with one host on each line.")
    ] = None,
    match: options.Match = None,
    via: Annotated[
        str | None, Option(metavar="TEMPLATE", help="A command to use in place of ssh: 'docker exec -i {host}'.")
    ] = None,
    pods: options.Pods = None,
    namespace: options.Namespace = None,
    container: options.Container = None,
    context: options.Context = None,
    debug_image: options.DebugImage = None,
    remote_command: options.RemoteCommand = None,
) -> None:
    """Diagnose a running job, and save a bundle for a bug report.

    Example: hangdoctor attach 21090
    """
    request = AttachRequest(
        pids=pids,
        timeout=timeout,
        window=window,
        deadline=deadline,
        output=output,
        json=json,
        markdown=markdown,
        all=all,
        explain=explain,
        with_locals=with_locals,
        rules=rules,
        pause=pause,
        ask_nccl=ask_nccl,
        full=full,
        anonymize=anonymize,
        no_logs=no_logs,
        no_source=no_source,
        slurm=slurm,
        host_list=host_list,
        hostfile=hostfile,
        match=match,
        via=via,
        pods=pods,
        namespace=namespace,
        container=container,
        context=context,
        debug_image=debug_image,
        remote_command=remote_command,
    )
    # Whoever runs the command passes, as `obj`, the function that takes the request.
    invocation.obj(request)
