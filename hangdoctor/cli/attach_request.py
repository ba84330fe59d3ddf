"""What `hangdoctor attach` was asked to do, as plain values that one process can send to another."""

from typing import NamedTuple


class AttachRequest(NamedTuple):
    """`attach_command.py` describes each field."""

    pids: list[int] | None
    timeout: str
    window: float | None
    deadline: float | None
    output: str
    json: bool
    markdown: bool
    all: bool
    explain: bool
    with_locals: bool
    rules: list[str] | None
    pause: bool
    ask_nccl: bool
    full: bool
    anonymize: bool
    no_logs: bool
    no_source: bool
    slurm: str | None
    host_list: list[str] | None
    hostfile: str | None
    match: str | None
    via: str | None
    pods: list[str] | None
    namespace: str | None
    container: str | None
    context: str | None
    debug_image: str | None
    remote_command: str | None
