"""Wheels for another Python or processor. pip fetches them here, and they are kept in the user's cache.

A wheel enters the cache by a rename and is checked whenever it is read, so runs at the same time need no lock.
"""

import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from hangdoctor.cluster.protocol import Python
from hangdoctor.cluster.shipping.libraries import PY_SPY, Library, tag_fits
from hangdoctor.errors import TargetError
from hangdoctor.system.libc import terminate_with_parent

Files = dict[str, bytes]
# packaging raises a ValueError for a malformed name.
_UNSOUND_WHEEL = ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error


def cache_folder() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser("~/.cache"), "hangdoctor", "wheels")


def _is_wheel_of(path: Path, library: Library, python: Python) -> bool:
    from packaging.utils import parse_wheel_filename

    name, version, _, wheel_tags = parse_wheel_filename(path.name)
    if name != library.name or library.version not in (None, str(version)):
        return False
    return any(tag_fits(str(tag), python, library.platforms(python)) for tag in wheel_tags)


def read(library: Library, python: Python, folder: Path) -> Files:
    """Return the library's files from a sound wheel in that folder, or nothing."""
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob("*.whl"), reverse=True):
            with contextlib.suppress(*_UNSOUND_WHEEL):
                if _is_wheel_of(path, library, python):
                    with zipfile.ZipFile(path) as wheel:
                        names = filter(library.wants, wheel.namelist())
                        return {name if library.module else PY_SPY: wheel.read(name) for name in names}
    return {}


def _pip() -> list[str] | None:
    """Return a command for pip. uv and pipx install none, but any other pip can fetch for a third Python."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-E", "-m", "pip"]
    return [program] if (program := shutil.which("pip3") or shutil.which("pip")) else None


def _arguments(libraries: Sequence[Library], python: Python, platforms: Sequence[str]) -> list[str]:
    return [
        *("download", "--no-deps", "--only-binary=:all:", "--python-version={}.{}".format(*python.version)),
        f"--abi={python.abi}",
        *(f"--platform={name}" for name in platforms),
        *(library.requirement for library in libraries),
    ]


def _by_hand(libraries: Sequence[Library], python: Python) -> str:
    """Return the remedy of fetching by hand. It names only the few platforms that nearly every wheel is made for."""
    usual = ("musllinux_1_2_", "manylinux_2_28_", "manylinux2014_")
    platforms = dict.fromkeys(name for library in libraries for name in library.platforms(python))
    arguments = _arguments(libraries, python, [name for name in platforms if name.startswith(usual)])
    command = shlex.join(["pip", *arguments])
    return f"install hangdoctor there; or run `{command}` anywhere, and put the wheels in {cache_folder()}"


def _run(command: list[str], folder: str, limit_s: float) -> str | None:
    """Run pip, and return why it failed. Its temporary files go in the folder, so that none outlives a kill."""
    with subprocess.Popen(
        [*command, "--dest=.", "--quiet", "--no-input", "--disable-pip-version-check", "--retries=1"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        cwd=folder,
        env=os.environ | {"TMPDIR": folder},
        start_new_session=True,
        preexec_fn=terminate_with_parent,
    ) as pip:
        try:
            lines = pip.communicate(timeout=limit_s)[0].strip().splitlines()
        finally:
            if pip.returncode is None:
                os.killpg(pip.pid, signal.SIGKILL)
    if not pip.returncode:
        return None
    # Without a network pip ends on "no matching distribution", and gives the reason only in an earlier warning.
    why = lines[-1].removeprefix("ERROR: ")[:300] if lines else f"status {pip.returncode}"
    is_offline = any("connection broken" in line.lower() for line in lines)
    return f"it could not reach a package index; {why}" if is_offline else why


def _workplace() -> "tempfile.TemporaryDirectory[str]":
    """Return a folder in the cache, so that a rename can follow; or, if that is read-only, a temporary folder."""
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".pip-", dir=cache_folder(), ignore_cleanup_errors=True)
    except OSError:
        return tempfile.TemporaryDirectory(prefix="hangdoctor-pip-", ignore_cleanup_errors=True)


def fetch(libraries: Sequence[Library], python: Python, limit_s: float) -> Files:
    what, remedy = f"the wheels for its {python}", _by_hand(libraries, python)
    if (pip := _pip()) is None:
        raise TargetError(f"there is no pip here to get {what}", f"install pip here; or {remedy}")
    # One call, unless py-spy may have a platform that the modules may not.
    groups: dict[tuple[str, ...], list[Library]] = {}
    for library in libraries:
        groups.setdefault(tuple(library.platforms(python)), []).append(library)
    try:
        with _workplace() as folder:
            for platforms, group in groups.items():
                if why := _run([*pip, *_arguments(group, python, platforms)], folder, limit_s / len(groups)):
                    raise TargetError(f"pip could not get {what} ({why})", remedy)
            delivered = [read(library, python, Path(folder)) for library in libraries]
            if not all(delivered):
                raise TargetError(f"pip did not download all {what}", remedy)
            with contextlib.suppress(OSError):
                for wheel in Path(folder).glob("*.whl"):
                    wheel.replace(cache_folder() / wheel.name)
    except subprocess.TimeoutExpired:
        raise TargetError(
            f"pip did not get {what} in {limit_s:.0f} s", f"give a longer --deadline; or {remedy}"
        ) from None
    except OSError as error:
        raise TargetError(f"pip could not get {what} ({error})", remedy) from None
    return {name: data for files in delivered for name, data in files.items()}
