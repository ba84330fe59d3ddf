"""Runs on a host, alone. It puts what was sent into memory files, and starts the collector from them.

The files end with this process. Its children reach them as /proc/PID/fd/N, so they start as they do from a disk.
"""

import binascii
import ctypes
import errno
import importlib.util
import marshal
import os
import sys
import zipfile
import zlib

_PR_SET_NAME, _MFD_CLOEXEC, _MFD_EXEC = 15, 0x1, 0x10
# PEP 552: bytecode that is not checked against a source.
_HEADER = importlib.util.MAGIC_NUMBER + b"\1" + bytes(11)
# zipimport cannot load a compiled module, so this stands in its place.
_EXTENSION = """
import importlib.machinery, importlib.util, sys
spec = importlib.util.spec_from_loader(__name__, importlib.machinery.ExtensionFileLoader(__name__, {path!r}))
sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
"""
_libc = ctypes.CDLL(None, use_errno=True)


def _memory_file(data: bytes = b"") -> str:
    """Return a new memory file's path. A Python built for an old glibc, as conda's is, has no os.memfd_create."""
    fd = _libc.memfd_create(b"hangdoctor", _MFD_CLOEXEC | _MFD_EXEC)
    if fd < 0 and ctypes.get_errno() == errno.EINVAL:
        fd = _libc.memfd_create(b"hangdoctor", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    with open(fd, "wb") as file:
        file.write(data)
        # A file that is open for writing cannot be run.
        return f"/proc/{os.getpid()}/fd/{os.open(f'/proc/self/fd/{fd}', os.O_RDONLY)}"


def _unpack(files: dict[str, bytes]) -> None:
    os.environ["HANGDOCTOR_PY_SPY"] = _memory_file(files.pop("py-spy"))
    home = _memory_file()
    with zipfile.ZipFile(home, "w") as archive:
        for name, data in files.items():
            if name.endswith(".so"):
                name, data = name.partition(".")[0] + ".py", _EXTENSION.format(path=_memory_file(data)).encode()
            # Compile it once here, or every child would compile it again.
            if name.endswith(".py"):
                name, data = name + "c", marshal.dumps(compile(data, name, "exec", dont_inherit=True))
            archive.writestr(name, _HEADER + data if name.endswith(".pyc") else data)
    sys.path.insert(0, home)


def main(request: str, magic: str, packed: bytes) -> None:
    _libc.prctl(_PR_SET_NAME, b"hangdoctor-node", 0, 0, 0)
    try:
        if magic != importlib.util.MAGIC_NUMBER.hex():
            raise ImportError("its Python has been replaced")
        _unpack(marshal.loads(zlib.decompress(binascii.a2b_base64(packed))))
        from hangdoctor.cluster.collector import collect
    except Exception as error:
        print("hangdoctor:error the collector that was sent did not start:", *str(error).split())
    else:
        collect(request)
