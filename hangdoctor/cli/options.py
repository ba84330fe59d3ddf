"""Options that several commands share."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Markdown = Annotated[bool, Option("--markdown", help="Print a report to paste in an issue.")]
All = Annotated[bool, Option("--all", help="Also show every thread, with like stacks grouped.")]
Explain = Annotated[bool, Option("--explain", help="Also show each step of the analysis, and the rules that fired.")]
Rules = Annotated[
    list[str] | None,
    Option("--rules", metavar="FILE", help="Add rules for your own libraries, from a TOML file. May be repeated."),
]
Anonymize = Annotated[bool, Option("--anonymize", help="Replace host names, user names, addresses and home paths.")]
Full = Annotated[
    bool,
    Option("--full", help="Keep the job's contents too: logs, strings, arguments. Such a bundle is not for posting."),
]
NoLogs = Annotated[bool, Option("--no-logs", help="Leave the job's logs out.")]
NoSource = Annotated[bool, Option("--no-source", help="Leave source lines out.")]
AskNccl = Annotated[
    bool,
    Option(
        "--ask-nccl",
        help="Also ask NCCL's RAS service and the Flight Recorder. A RAS query has crashed some NCCL versions.",
    ),
]
Slurm = Annotated[str | None, Option("--slurm", metavar="JOBID", help="A Slurm job, on all of its nodes.")]
Pods = Annotated[
    list[str] | None,
    Option("--pods", metavar="NAMES|SELECTOR", help="A job's pods, through kubectl: 'trainer-[0-3]' or app=trainer."),
]
Namespace = Annotated[
    str | None, Option("--namespace", metavar="NAME", help="The pods' namespace. Default: kubectl's.")
]
Container = Annotated[
    str | None, Option("--container", metavar="NAME", help="The job's container. Default: the one with GPUs.")
]
Context = Annotated[str | None, Option("--context", metavar="NAME", help="A context in kubectl's configuration.")]
DebugImage = Annotated[
    str | None,
    Option(
        "--debug-image",
        metavar="IMAGE",
        help="Where a pod cannot be read from within, add an ephemeral container of this image. It cannot be removed.",
    ),
]
Match = Annotated[
    str | None, Option("--match", metavar="REGEX", help="Find the job on the other hosts by its command line.")
]
RemoteCommand = Annotated[
    str | None,
    Option(
        "--remote-command",
        metavar="COMMAND",
        help="How hangdoctor starts on the other hosts. Default: as here, or else from PATH.",
    ),
]
