"""The versions of the packages that a job has imported."""

import os
import re
from collections.abc import Iterator

from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.files.job_files import contents, listing
from hangdoctor.system.child_main import Operation

_NATIVE = AnyOf(lambda library: library.native_packages)
_SITE_FOLDER = re.compile(r".*/(?:site|dist)-packages(?=/|$)")
_DISTRIBUTION = re.compile(r"(\w+)-([\w.+!]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info", re.A)
_MODULE_FILE = re.compile(r"^(\w[\w/]*?)(?:/__init__\.py|\.py|\.[\w.-]*so),", re.M)
_MOST_RECORD_BYTES = 4 << 20


def _provided_modules(pid: int, folder: str) -> set[str]:
    """Return the outermost modules of a distribution. A shared folder, such as `google`, is no module."""
    paths = _MODULE_FILE.findall(contents(pid, f"{folder}/RECORD", _MOST_RECORD_BYTES).decode(errors="replace"))
    least = min((path.count("/") for path in paths), default=0)
    return {path.replace("/", ".") for path in paths if path.count("/") == least}


def _is_imported(pid: int, site: str, entry: str, imported: set[str], site_modules: set[str]) -> bool:
    """Return whether a distribution has one of the imported modules. Its name mostly shows that without a read."""
    name = entry.partition("-")[0]
    if name in imported or name.lower() in imported:
        return True
    return name not in site_modules and not imported.isdisjoint(_provided_modules(pid, f"{site}/{entry}"))


def read_packages(pids: list[int], files: list[str]) -> Iterator[dict[str, str] | Operation]:
    """Yield the versions by name. Where sys.modules cannot be read, the `files` of the frames show what is used."""
    yield Operation("the job's package versions")
    imported: set[str] = set()
    paths = list(files)
    for pid in pids:
        if imports := modules.read_imports(pid):
            imported.update(imports.modules)
            paths += imports.search_path
    for file in files:
        if site := _SITE_FOLDER.match(file):
            imported.add(os.path.splitext(file[site.end() + 1 :].partition("/")[0])[0])
    versions: dict[str, str] = {}
    for folder in dict.fromkeys(site[0] for site in map(_SITE_FOLDER.match, paths) if site):
        entries = listing(pids[0], folder)
        site_modules = {entry.removesuffix(".py") for entry in entries}
        for distribution in filter(None, map(_DISTRIBUTION.fullmatch, entries)):
            name, version = distribution.groups()
            if _NATIVE.fullmatch(name) or _is_imported(pids[0], folder, distribution[0], imported, site_modules):
                versions.setdefault(name, version)
    yield dict(sorted(versions.items()))
