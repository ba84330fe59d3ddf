"""Which processes are ranks, which serve them, and whose waits are the job's."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from hangdoctor.analysis.gpu_load import gpu_by_environment
from hangdoctor.analysis.scene import Proc, Scene, World
from hangdoctor.knowledge.paths import is_library

_BY_LAUNCHER = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_SERVER_TITLE = re.compile(r"(?:VLLM::Worker|sglang::scheduler)((?:_[A-Z_]{2,7}\d{1,5})+)")
_COMMUNICATOR_THREAD = re.compile(r"gloo|pt_nccl|NCCL|pt_tcpstore")
_SERVANTS = {"loader_worker", "pool_worker", "helper"}

Claim = tuple[int, int | None]
"""A rank, and the size of its world."""


def number(proc: Proc, name: str) -> int | None:
    text = proc.variables.get(name, "")
    return int(text) if re.fullmatch(r"[0-9]{1,7}", text) else None


def _argument(proc: Proc, function: str, name: str) -> int | None:
    found = (value.number for value in proc.main.wait.values_in(function, name))
    return next((each for each in found if isinstance(each, int) and each >= 0), None)


def _own_local(proc: Proc, *names: str) -> int | None:
    wait = proc.main.wait
    for position, frame in enumerate(wait.stack if wait.sample.values else ()):
        for name in () if is_library(frame.file or "") else names:
            if (value := wait.value(position, name)) and isinstance(value.number, int) and value.number >= 0:
                return value.number
    return None


def _title_parts(proc: Proc) -> tuple[int, ...] | None:
    found = _SERVER_TITLE.match(" ".join(proc.record.command) or proc.record.name or "")
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else None


def _claim(proc: Proc, titles: dict[tuple[int, ...], int]) -> Claim | None:
    """The most direct evidence first: launchers nest, and each leaves its own numbers behind."""
    size = _argument(proc, "init_process_group", "world_size") or number(proc, "WORLD_SIZE")
    spawned = _argument(proc, "_wrap", "i")
    inherited = spawned is not None and proc.parent is not None and number(proc.parent, "RANK") == number(proc, "RANK")
    for rank in (
        proc.record.rank,
        _argument(proc, "init_process_group", "rank"),
        None if inherited else number(proc, "RANK"),
    ):
        if rank is not None:
            return rank, size
    if parts := _title_parts(proc):
        return titles[parts], None
    size = size or _own_local(proc, "world_size", "world")
    if spawned is not None:
        named = _own_local(proc, "global_rank", "rank")
        return spawned if named is None else named, size
    if (local := number(proc, "LOCAL_RANK")) is not None:
        family = [*proc.parent.children, proc.parent] if proc.parent else [proc]
        here = number(proc, "LOCAL_WORLD_SIZE") or len(
            {number(each, "LOCAL_RANK") for each in family + proc.children} - {None}
        )
        return (number(proc, "NODE_RANK") or 0) * here + local, size
    for rank_name, size_name in _BY_LAUNCHER:
        if (rank := number(proc, rank_name)) is not None and (number(proc, size_name) or 0) > 1:
            return rank, number(proc, size_name)
    communicates = proc.uses_cuda or any(_COMMUNICATOR_THREAD.search(task.record.os_name or "") for task in proc.tasks)
    # A script that starts its own ranks is left with the variable of that loop.
    starts_others = proc.main.mechanism in ("child", "sleep") and any(
        not child.roles & _SERVANTS for child in proc.children
    )
    rank = _own_local(proc, "global_rank", "rank") if communicates and not starts_others else None
    return None if rank is None else (rank, size)


def _wraps(proc: Proc) -> bool:
    """A launcher, or a shell that stands between one and the program."""
    if "launcher" in proc.roles:
        return True
    is_program = proc.record.python or proc.main.wait.stack or proc.main.mechanism in ("stopped", "dead", "running")
    return not is_program and any("helper" not in child.roles for child in proc.children)


def _numbered_ranks(scene: Scene) -> dict[Proc, Claim]:
    titles = {parts: at for at, parts in enumerate(sorted(set(filter(None, map(_title_parts, scene.job)))))}
    ranks: dict[Proc, Claim] = {}
    for root in (proc for proc in scene.job if proc.parent is None):
        for proc in (root, *root.descendants()):
            proc.rank = proc.parent.rank if proc.parent else None
            claim = None if _wraps(proc) else _claim(proc, titles)
            if claim and claim[0] != proc.rank and not (proc.parent and proc.roles & _SERVANTS):
                proc.rank = claim[0]
                if not proc.roles & _SERVANTS:
                    ranks[proc] = claim
    # Under srun and torchrun, a daemon that the job has started is left with the number of its node's launcher.
    taken = {claim[0] for proc, claim in ranks.items() if "RANK" in proc.variables}
    for proc in [each for each in ranks if each.live and "RANK" not in each.variables and each.rank in taken]:
        proc.rank = None
        del ranks[proc]
    return ranks


def _dead_ranks(numbered: dict[Proc, Claim]) -> dict[Proc, Claim]:
    """A zombie's environment is gone. Where the count fits, a launcher's dead children are its missing ranks."""
    found: dict[Proc, Claim] = {}
    for launcher in dict.fromkeys(proc.parent for proc in numbered if proc.live and proc.parent):
        living = [child for child in launcher.children if child in numbered]
        dead = [child for child in launcher.children if child.record.exit and child.rank is None]
        rank, size = numbered[living[0]]
        first, count = rank - (number(living[0], "LOCAL_RANK") or 0), number(living[0], "LOCAL_WORLD_SIZE") or size
        if dead and count == len(living) + len(dead):
            missing = sorted(set(range(first, first + count)) - {child.rank for child in living})
            for child, rank in zip(dead, missing, strict=True) if len(missing) == len(dead) else ():
                child.rank, found[child] = rank, (rank, size)
    return found


def _stands_among(proc: Proc, ranks: Collection[Proc]) -> bool:
    """For a row of ps. Ranks have one parent, and are started together, before any of their workers."""
    parents, pids = {each.record.parent for each in ranks}, [each.record.pid for each in ranks if each.record.pid]
    if proc.record.parent and None not in parents:
        return proc.record.parent in parents
    return len(pids) > 0 and proc.record.parent not in pids and min(pids) - 1 <= (proc.record.pid or 0) <= max(pids) + 1


def _unnumbered_ranks(scene: Scene, numbered: dict[Proc, Claim]) -> list[Proc]:
    """Processes that wait for peers, and their like, although nothing gives their numbers."""
    others = [proc for proc in scene.job if proc.rank is None and not proc.roles & _SERVANTS and not _wraps(proc)]
    waiting = [proc for proc in others if any(task.has("collective") for task in proc.tasks)]
    on_gpus = [proc for proc in others if proc.main.has("communicates")]
    launched = [proc for proc in others if proc.parent and "launcher" in proc.parent.roles and not proc.dead]
    if numbered:
        beside = [proc for proc in others if proc.dead and not proc.live and _stands_among(proc, numbered)]
        return [
            *beside,
            *waiting,
            *(() if scene.live else on_gpus),
            *(proc for proc in launched if proc.record.environment is None),
        ]
    if not waiting and (len(on_gpus) < 2 or scene.live):
        return launched if len(launched) > 1 else []
    parents = {proc.parent for proc in waiting + on_gpus}
    return [
        proc
        for proc in others
        if proc.parent in parents and proc not in parents and (proc.python_tasks or proc in waiting or not proc.live)
    ]


def _worlds(numbered: dict[Proc, Claim], unnumbered: list[Proc]) -> list[World]:
    """One, unless live ranks share a number, as those of several jobs under one script do."""
    shared = any(count > 1 for count in Counter(proc.rank for proc in numbered if proc.live and not proc.dead).values())
    groups: dict[object, list[Proc]] = defaultdict(list)
    for proc in dict.fromkeys([*numbered, *unnumbered]):
        groups[proc.variables.get("MASTER_PORT") or proc.parent if shared else None].append(proc)
    worlds = []
    for members in groups.values():
        members.sort(key=lambda proc: (proc.rank is None, proc.rank or 0))
        world = World(members, max((numbered[proc][1] or 0 for proc in members if proc in numbered), default=0) or None)
        for proc in members:
            proc.world = world
        worlds.append(world)
    return worlds


def _has_python(proc: Proc) -> bool:
    return any(each.record.python and not each.dead for each in (proc, *proc.descendants()))


def _runs_steps(shell: Proc) -> bool:
    """One program after another, none of which lasted the window."""
    lasting = (each for each in shell.descendants() if len(each.record.samples) >= len(shell.record.samples))
    return shell.main.working and not any(each.record.python and not each.dead for each in lasting)


def _programs(scene: Scene) -> list[Proc]:
    """The job's top processes, looking through launchers and shells."""
    tops = [proc for proc in scene.job if proc.parent is None]
    found, pending = [], [proc for proc in tops if not proc.roles & _SERVANTS] or tops
    for proc in pending:
        below = [child for child in proc.children if not child.dead and "helper" not in child.roles]
        if (
            _wraps(proc)
            and below
            and proc.main.mechanism not in ("stopped", "pipe_write", "prompt")
            and not _runs_steps(proc)
        ):
            # Beside a Python program, a shell's other children are sidecars.
            pending += list(filter(_has_python, below)) or below
        else:
            found.append(proc)
    return found


def arrange(scene: Scene) -> None:
    numbered = _numbered_ranks(scene)
    numbered |= _dead_ranks(numbered)
    scene.worlds = _worlds(numbered, _unnumbered_ranks(scene, numbered))
    for proc in scene.job:
        if proc.gpu is None and proc.uses_cuda and (proc.world or proc.alone):
            local = next((found for name in _LOCAL_RANKS if (found := number(proc, name)) is not None), proc.rank or 0)
            proc.gpu = gpu_by_environment(proc, local)


def choose_entries(scene: Scene) -> None:
    ranks = [proc for world in scene.worlds for proc in world.members if not proc.dead]
    # Ranks with no work are a server's, whose own process then tells more.
    programs = _programs(scene) if all(proc.main.mechanism == "idle" for proc in ranks) else []
    scene.entries = dict.fromkeys(proc.main for proc in (*ranks, *programs))
