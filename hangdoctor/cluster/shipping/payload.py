"""The scripts that a host's Python is given: one that describes it, and one that holds the collector."""

import base64
import importlib.machinery
import importlib.util
import marshal
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hangdoctor.cluster.protocol import Python, Request
from hangdoctor.cluster.shipping import libraries, wheels
from hangdoctor.cluster.shipping.libraries import Library
from hangdoctor.cluster.shipping.wheels import Files
from hangdoctor.errors import TargetError

# The script comes on standard input, since no `-c CODE` is the same word with a shell in between and without.
# -B keeps Python from writing bytecode beside its own library. The last word is for whoever reads `ps`.
PYTHON_FLAGS = ("-I", "-S", "-B", "-", "hangdoctor-node")

_HERE = Path(__file__).parent
_PACKAGE = _HERE.parents[1]
# The collector, and the layers below it that it imports.
_OF_CLUSTER = ("cluster/__init__", "cluster/collector", "cluster/protocol")
_MODULES = ("__init__", "errors", "phrases", "version", *_OF_CLUSTER)
_FOLDERS = ("observe", "formats", "knowledge", "redact", "system", "model")
# Every Python from 3.4 reads this version of plain data.
_MARSHAL_VERSION = 4


def survey_script() -> bytes:
    return (_HERE / "survey.py").read_bytes() + b"\nmain()\n"


@dataclass(frozen=True, eq=False)
class Payload:
    python: Python
    packed: bytes

    def script(self, request: Request) -> bytes:
        call = f"\nmain({request.word()!r}, {self.python.magic!r}, b'".encode()
        return b"".join(((_HERE / "bootstrap.py").read_bytes(), call, self.packed, b"')\n"))


def own_files() -> dict[str, Path]:
    paths = [_PACKAGE / f"{name}.py" for name in _MODULES]
    paths += [path for name in _FOLDERS for kind in ("py", "toml") for path in (_PACKAGE / name).rglob(f"[!.]*.{kind}")]
    return {str(path.relative_to(_PACKAGE.parent)): path for path in paths}


def _read(paths: dict[str, Path], python: Python) -> Files:
    """Return the files' contents, as bytecode if that Python reads ours, which saves it a second of compiling."""
    files = {}
    try:
        for name, path in paths.items():
            if name.endswith(".py") and python.magic == importlib.util.MAGIC_NUMBER.hex():
                files[f"{name}c"] = marshal.dumps(importlib.machinery.SourceFileLoader(name, str(path)).get_code(name))
            else:
                files[name] = path.read_bytes()
    except OSError as error:
        raise TargetError(f"{error.filename} cannot be read here ({error.strerror})", "reinstall hangdoctor") from None
    return files


def build(python: Python, fetch: Callable[[Sequence[Library]], Files]) -> Payload:
    """Pack the collector. `fetch` gets the libraries that are neither installed in a fitting form nor cached."""
    files, lacking = _read(own_files(), python), []
    for library in libraries.NEEDED:
        installed = _read(libraries.installed_files(library, python), python)
        library_files = installed or wheels.read(library, python, wheels.cache_folder())
        files |= library_files
        if not library_files:
            lacking.append(library)
    if lacking:
        files |= fetch(lacking)
    return Payload(python, base64.b64encode(zlib.compress(marshal.dumps(files, _MARSHAL_VERSION), 3)))
