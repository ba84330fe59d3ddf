"""Options that several commands share."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print the verdict as one JSON object.")]
Markdown = Annotated[bool, Option("--markdown", help="Print a report to paste in an issue.")]
All = Annotated[bool, Option("--all", help="Also show every thread, with identical stacks grouped.")]
Explain = Annotated[bool, Option("--explain", help="Also show each step of the analysis, and the rules that matched.")]
Rules = Annotated[
    list[str] | None,
    Option("--rules", metavar="FILE", help="Add rules for your own libraries, from a TOML file. May be repeated."),
]
Anonymize = Annotated[bool, Option("--anonymize", help="Replace host names, user names, addresses and home paths.")]
Full = Annotated[
    bool,
    Option("--full", help="Also save the job's data: logs, strings and arguments. Do not post such a bundle."),
]
NoLogs = Annotated[bool, Option("--no-logs", help="Leave out the job's logs.")]
NoSource = Annotated[bool, Option("--no-source", help="Leave out source lines.")]
AskNccl = Annotated[
    bool,
    Option(
        "--ask-nccl",
        help="Also request Flight Recorder dumps, and query NCCL's RAS service, which can crash some NCCL versions.",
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
Context = Annotated[str | None, Option("--context", metavar="NAME", help="The kubectl context to use.")]
DebugImage = Annotated[
    str | None,
    Option(
        "--debug-image",
        metavar="IMAGE",
        help="If a pod cannot be read, add an ephemeral container with this image. Kubernetes cannot remove it again.",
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
        help="The command that starts hangdoctor on the other hosts. Default: the same path as here, then PATH.",
    ),
]
