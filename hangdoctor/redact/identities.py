"""The hosts and users that a text names: in host lists, well-known log lines and per-user folders."""

import re
from collections.abc import Iterator
from itertools import islice

_NAME = r"[A-Za-z][\w.-]{0,120}"
RANGES = r"\[\d{1,9}(?:[-,]\d{1,9}){0,400}\]"
_LISTED = rf"{_NAME}(?:{RANGES}[\w.-]{{0,60}}){{0,3}}"
_HOST = rf"(?P<host>{_NAME})"
_MAYBE = rf"(?P<maybe>{_NAME})"
_HOSTS = rf"(?P<hosts>{_LISTED}(?:[:@][\d,]{{0,40}}\d)?(?:(?:[,@]|[\"'], ?[\"']){_LISTED}(?::\d{{1,6}})?){{0,4096}})"
_USER = r"(?P<user>[A-Za-z_][\w.-]{0,63})"
_IS = r"[\"']?(?: {0,40}[=:] {0,8}| \.{2,80} )\[?[\"']?"
_STARTS = r"(?<![\w.-])"

# A form is a hint that the text must have, in lower case, and a pattern. `maybe` must look like a machine's name.
_FORMS = (
    # Settings, variables and arguments.
    (
        "node|host",
        rf"(?i:node_?list|host_?list|batchhost|hosts|(?:slurmd_|submit_|master_?)(?:nodename|host)){_IS}{_HOSTS}",
    ),
    ("host|master_addr|node", rf"(?i:host_?name|master_addr(?:ess)?|node_?name|pod_name){_IS}{_HOST}"),
    ("host|node|endpoint|addr|server", rf"(?i:host|node|endpoint|addr|address|server){_IS}{_MAYBE}"),
    (
        "--|-h |-w ",
        rf"(?:--(?:nodelist|exclude|include|hosts?|master[-_]addr|rdzv[-_]endpoint)[= ]|(?<!\S)-[wH] ){_HOSTS}",
    ),
    ("slots=", rf"{_STARTS}{_HOST} +(?:max_)?slots="),
    (r"\[", rf"{_STARTS}(?P<hosts>[A-Za-z][\w.-]{{0,60}}\[(?:0\d|\d{{2,9}}-)[\d,-]{{0,2000}}\][\w.-]{{0,60}})"),
    (
        "user|logname|whoami|owner",
        rf"(?<![A-Za-z])(?i:user(?:_?name|id)?|logname|whoami|owner){_IS}{_USER}(?![\w.]|\(\D| [a-z]+ )",
    ),
    ("--user", rf"--user(?:name)?[= ]{_USER}"),
    # Slurm.
    ("srun|slurm", rf"(?:srun|slurmstepd): (?:error: )?{_HOSTS}: tasks? \d"),
    ("slurmstepd-", rf"slurmstepd-{_HOST}:"),
    (r"\*\*\*", rf"\*\*\* (?:JOB|STEP) \S{{1,40}} ON {_HOST}"),
    ("node", rf"\b(?i:nodes?)(?: failure on| list)?:? {_HOSTS}"),
    (r"rank \d", rf"(?i:rank) \d{{1,7}}(?: \(| \| |@){_MAYBE}"),
    # torchelastic, c10d, gloo and DeepSpeed.
    ("host  ", rf"\bhost {{2,}}: {_HOST}"),
    ("the node '", r"[Tt]he node '(?P<host>[\w.-]{1,120}?)_\d{1,8}_\d{1,4}'"),
    ("://", rf"\b(?:tcp|ray|nfs|ssh|grpc|spark|hdfs|etcd)://(?:{_USER}@)?{_MAYBE}"),
    ("://", r"://(?P<maybe>[A-Za-z][\w-]{0,62})[:/]"),
    ("connect|socket|remote", rf"(?:[(\[]|to |peer |with ){_MAYBE}(?:\]?:\d{{2,5}}|, \d{{2,5}}\)|<\d{{1,5}}>)"),
    (r"': \[", r"'(?P<maybe>[A-Za-z][\w.-]{0,120})': \[0(?:, 1|\])"),
    # NCCL, UCX and Open MPI.
    (r":\d", rf"{_STARTS}{_HOST}:\d{{1,8}}:\d{{1,8}} (?:\[\d|NCCL)"),
    (r":\d", rf"\[{_HOST}:\d{{1,8}} {{0,4}}:\d[\d: ]{{0,12}}\]"),
    (r":\d", rf"^\[{_MAYBE}(?::\d{{3,8}}\] |\]\[\[)"),
    (r":\d|:/", rf"(?<![\w./:-]){_MAYBE}:(?:\d{{4,5}}\b|/[a-z])"),
    ("ssh |resolve ", rf"\b(?:ssh|resolve) '?{_MAYBE}"),
    (r":\d", rf"\d\d:\d\d:\d\d[\d.,]{{0,10}} {_MAYBE} "),
    ("host:", rf"^\W{{0,8}}Host: +{_HOST}$"),
    ("host:", rf"(?i:local|remote|peer) host: +{_HOST}"),
    (" on | host | from ", rf"\b(?:on|on node|on host|host|from) {_MAYBE}"),
    (" exited on ", rf"on node {_HOST} exited on "),
    # ssh, shells, pdsh, syslog and the kernel.
    ("ssh|connection to|added", rf"(?:connect to host |resolve hostname |Permanently added '\[?){_HOST}"),
    ("connection to", rf"Connection to {_HOST} closed"),
    ("@", rf"{_STARTS}{_USER}@{_HOST}(?:[: ]\S{{0,200}} ?[$#%]|'s password|: Permission denied|:[~/])"),
    ("@", rf"\b(?:ssh|scp|rsync)\b[^@]{{0,200}} {_USER}@{_HOST}"),
    ("@", rf"{_STARTS}{_USER}@(?P<maybe>[A-Za-z][\w-]{{0,62}})(?![\w.@-])"),
    (": ", r"^(?!slurmstepd)(?P<maybe>[a-z][a-z-]{0,30}(?:-\d|\d\d)[\w.-]{0,60}): "),
    (r":\d", rf"\d\d:\d\d:\d\d[\d.+:Z-]{{0,16}} {_HOST} (?:kernel|sudo|[\w.-]{{1,40}}\[\d{{1,7}}\]): "),
    ("linux ", rf"\bLinux {_HOST} \d+\.\d+"),
    ("nfs: ", rf"nfs: server {_HOST}"),
    ("tfevents", r"tfevents\.\d{9,11}\.(?P<host>[A-Za-z][\w.-]{0,120}?)\.\d{1,8}\.\d"),
    ("pod", rf"\bpods?[/ ]\"?{_MAYBE}"),
    (
        r"\.(?:internal|local|svc|lan|corp|intra|edu|gov)",
        rf"{_STARTS}(?P<maybe>[A-Za-z][\w-]{{0,62}}(?:\.[a-z\d-]{{1,63}}){{0,6}}"
        r"\.(?:internal|local|localdomain|svc|lan|corp|intra|edu|gov))(?![\w.(])",
    ),
    ("uid=", rf"\buid=\d{{1,10}}\({_USER}\)"),
    (
        "logged in as|for user|publickey for|submitted by",
        rf"(?i:logged in as(?: user)?:?|for user|submitted by|Accepted publickey for) '?{_USER}",
    ),
    # Folders that tools name after the user.
    ("/", rf"/(?:torchinductor_|pytest-of-|hsperfdata_|triton_cache_|nvidia-mps-){_USER}"),
    ("~", rf"(?<![\w/])~{_USER}/"),
    ("/", rf"(?<![\w.-])/(?:fsx|nfs|raid|checkpoint|var/mail|p/scratch/\w{{1,40}})/{_USER}"),
    (r"users\\", r"(?i:\b[a-z]:\\{1,2}users)\\{1,2}(?P<user>[\w.-]{1,64})"),
    (
        "/",
        # Large sites put a letter, a number or a group first.
        r"/(?:\w{0,12}home\w{0,3}|[Uu]sers?|u|people|staff|students|\w{0,8}scratch\w{0,3}|work\d?|nobackup|netscratch)"
        r"(?:/(?:[a-z]|\d{1,6}|sd|gpfs|users?|home|scratch|global|local)(?=/)){0,3}/(?P<folder>[A-Za-z][\w.@-]{0,63})",
    ),
)
_COMPILED = [(hint, re.compile(pattern, re.M)) for hint, pattern in _FORMS]
_HINTS = {hint: re.compile(hint) for hint, _ in _FORMS}
# Other things that are numbered as machines are.
_NOT_A_HOST = re.compile(
    r"(?i)(?:(?:local_?|global_?)?rank|default|cuda|cpu|xpu|npu|tpu|mlx|hfi|eth|en[a-z]|ib|bond|dev|device|nvidia|numa|nic"
    r"|step|epoch|iter|layers?|block|stage|shard|batch|fold|trial|task|thread|process|pid|port|line|python|sm|fp|bf|int|x"
    r"|float|bfloat|utf|ipv|v|checkpoint|ckpt|worker_?tp|dataloader|pt|s|c|cu)[-_]?\d[\d_.]*(?:[a-z]\d*)?|gpu\d|c10d"
    r"|.*\.(?:py|so|cc|cpp|c|h|cu|pt|bin|json|ya?ml|txt|log|sh|tar|gz|safetensors|ckpt)(?:\.\d+)*"
)
_NOT_A_USER = re.compile(
    r"(?i)none|null|true|false|unknown|shared?|public|common|projects?|groups?|data(?:sets?)?|models?|checkpoints?|ckpts?"
    r"|te?mp|cache|logs?|runs?|jobs?|outputs?|results?|envs?|venv|(?:mini|ana)?conda\d?|software|apps|src|code|lib|bin"
    r"|site-packages|slurm\w*|hf\w*|huggingface|wandb|experiments?|work|workspace|.*\.(?:py|txt|log|sh|json|out|err|pt)"
)
MOST_LISTED = 1024


def expanded(listed: str) -> Iterator[str]:
    """Yield each host of a Slurm list such as gpu[01-03,07]."""
    if not (numbers := re.search(RANGES, listed)):
        yield listed
        return
    for part in numbers[0][1:-1].split(","):
        first, last = part.split("-")[0], part.split("-")[-1]
        for number in range(int(first), int(last) + 1):
            yield from expanded(f"{listed[: numbers.start()]}{number:0{len(first)}}{listed[numbers.end() :]}")


def _looks_like_a_host(name: str) -> bool:
    short = name.partition(".")[0]
    is_numbered = any(map(str.isdigit, short)) and (short.islower() or "-" in short)
    return is_numbered and not _NOT_A_HOST.fullmatch(name) and not re.fullmatch(r"[0-9a-f]{13,}|.*_.*_.*", short)


def _names(kind: str, name: str) -> Iterator[tuple[str, str]]:
    if kind == "hosts":
        for listed in dict.fromkeys(re.findall(_LISTED, name)):
            hosts = islice(expanded(listed), MOST_LISTED)
            yield from (("host", host) for host in hosts if _looks_like_a_host(host) or "." in host)
    elif kind == "host" or (kind == "maybe" and _looks_like_a_host(name)):
        if name.lower() not in ("none", "null", "unknown"):
            yield "host", name
    elif kind != "maybe" and not _NOT_A_USER.fullmatch(name):
        yield "user", name


def named_in(text: str) -> Iterator[tuple[str, str]]:
    """Yield each name in a text, which may be many lines, after its kind: `host` or `user`."""
    lower = text.lower()
    present = {hint for hint, pattern in _HINTS.items() if pattern.search(lower)}
    for pattern in (pattern for hint, pattern in _COMPILED if hint in present):
        for groups in dict.fromkeys(tuple(match.groupdict().items()) for match in pattern.finditer(text)):
            for kind, name in groups:
                yield from _names(kind, name.rstrip(".-")) if name else ()
