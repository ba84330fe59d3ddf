"""The allow-list: what each text field of a capture holds. A field that is not listed here is left out."""

from typing import Literal

from msgspec import Struct

from hangdoctor import model
from hangdoctor.model import variables
from hangdoctor.model.lateness import Arrivals
from hangdoctor.model.quoted import QuotedVerdict

Kind = Literal[
    "ours", "machine", "identifier", "frame", "host", "rules", "value",
    "source", "excerpt", "log", "log name", "command", "program", "settings", "name", "path", "address",
    "function", "operation", "sentence",
]  # fmt: skip
"""The first seven kinds are kept as they are. The others are cut down, each by its own rule."""

HEADINGS: dict[Kind, str] = {
    "command": "Command lines",
    "value": "Values of variables",
    "program": "Programs",
    "settings": "Environment variables",
    "log name": "Names of logs and dumps",
    "log": "Log lines",
    "source": "Source lines",
    "excerpt": "Source lines around the culprit's line",
    "name": "Names of threads, tasks and groups",
    "path": "Open files",
    "host": "Hosts and users",
    "address": "Addresses of sockets and ranks",
    "operation": "What could not be read",
    "sentence": "Why it could not be read, and summaries of pasted reports",
    "rules": "Your own rules",
    "frame": "Source files, libraries and checkpoints",
    "function": "Function names",
    "identifier": "Names of variables, types, packages and resources",
    "machine": "What the kernel, the driver and libraries report",
    "ours": "hangdoctor's own terms",
}
"""For the list of a bundle's contents, with the likeliest to hold something private first."""

_BY_KIND: dict[Kind, dict[type[Struct], str]] = {
    "ours": {
        model.Capture: "removed",
        model.CompileCache: "name",
        model.Driver: "absent stalled_call",
        model.Gap: "remedy",
        model.Gpu: "missing",
        model.Input: "read skipped taken_from",
        model.PoolMember: "pool",
        model.PoolStatus: "pool",
        model.PoolWork: "pool",
        model.RankState: "module",
        model.Silence: "what",
        model.Snapshot: "removed",
        QuotedVerdict: "state cause certificate waits_in confidence",
    },
    "machine": {
        Arrivals: "group backend",
        model.Collective: "group operation sizes dtypes backend",
        model.Communicator: "name launches",
        model.CompileCache: "filesystem",
        model.Driver: "version cuda",
        model.Gpu: "uuid name bus_id fault",
        model.GpuHolder: "mig_uuid",
        model.LaunchedCall: "operation dtype",
        model.Machine: "kernel processor libc py_spy iommu iommu_options",
        model.MemberAddress: "communicator",
        model.OpenFile: "filesystem",
        model.PoolDemand: "strategy",
        model.PoolMember: "job actor",
        model.PoolTask: "id actor",
        model.Port: "device",
        model.PortSample: "state counters",
        model.Process: "python libraries nccl",
        model.ProcessGroup: "name backend last_operation",
        model.ProcessSample: "state",
        model.RasCommunicator: "name",
        model.RasCount: "operation",
        model.Snapshot: "commit",
        model.SystemCall: "name",
        model.ThreadSample: "state wchan",
        model.Transfer: "operation",
        model.Xid: "text bus_id",
    },
    "identifier": {
        model.FrameState: "function unread own_functions",
        model.Loop: "calls tests assigns tallies reported clocks counters outer_counters",
        model.Part: "name",
        model.PoolDemand: "bundles",
        model.PoolResource: "name",
        model.Raised: "exception",
        model.Snapshot: "packages",
        model.SourceLine: "takes holds",
        model.StepSource: "function name",
        model.Task: "failure",
        model.Value: "name type",
        variables.FrameLocals: "function",
        variables.Local: "name",
        variables.Variable: "name function",
    },
    "frame": {
        model.Checkpoint: "path",
        model.Collective: "stack",
        model.Frame: "file library",
        model.SourceLine: "file",
        QuotedVerdict: "file function",
        variables.Decision: "file",
        variables.FrameLocals: "file",
        variables.Use: "file",
        variables.Variable: "file",
    },
    "host": {
        model.Gap: "host",
        model.Machine: "addresses",
        model.Process: "user",
        model.RankState: "address",
        model.RasRank: "host",
        model.Snapshot: "host",
        model.StepSource: "host",
        model.Work: "host",
        QuotedVerdict: "host",
    },
    "rules": {model.Capture: "rules"},
    # `shown_values` has left only those that the verdict shows.
    "value": {variables.Holding: "value", variables.Inspection: "polled_path", variables.Local: "value"},
    "source": {model.Guard: "text", model.SourceLine: "text"},
    "excerpt": {model.SourceLine: "excerpt"},
    "log": {model.Log: "lines"},
    "log name": {model.FlightRecord: "source", model.Input: "name", model.Log: "name"},
    "command": {model.Process: "command"},
    "program": {model.GpuHolder: "name", model.Process: "name"},
    "settings": {model.Process: "environment"},
    "name": {
        model.Process: "worker_name",
        model.ProcessGroup: "description",
        model.Task: "name",
        model.Thread: "name os_name",
    },
    "path": {model.CompileCache: "path", model.OpenFile: "path"},
    "address": {model.MemberAddress: "address", model.Socket: "local peer"},
    "function": {model.Frame: "function"},
    "operation": {model.Gap: "what"},
    "sentence": {model.Gap: "why", QuotedVerdict: "summary"},
}

KINDS: dict[tuple[type[Struct], str], Kind] = {
    (record, field): kind
    for kind, records in _BY_KIND.items()
    for record, fields in records.items()
    for field in fields.split()
}
