"""Print layouts.toml: `python tools/generate_layouts.py python3.8 python3.9 ...`.

Each interpreter's own headers are compiled, so no offset is typed by hand. Needs gcc for both processors, as from
Debian's gcc-x86-64-linux-gnu and gcc-aarch64-linux-gnu. One table serves both for as long as no field that we read
lies after a pthread mutex or the like, whose size differs; where one does, this refuses.
"""

import re
import subprocess
import sys

COMPILERS = ("x86_64-linux-gnu-gcc", "aarch64-linux-gnu-gcc")
_TYPE_FIELDS = ("name", "basicsize", "flags", "dict", "dictoffset", "iter", "iternext", "mro")
_FUNCTION_FIELDS = ("code", "globals", "closure", "defaults", "dict")

INCLUDES = """
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <internal/pycore_pystate.h>
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_runtime.h>
#include <internal/pycore_interp.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#include <internal/pycore_dict.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#endif
"""


def _by_version(minor: int, since: dict[int, str]) -> str:
    return since[max(first for first in since if first <= minor)]


def _fields(minor: int, free_threaded: bool) -> dict[str, tuple[str, str]]:
    """Return the structure and the field for each name in the layout."""
    frame = "_PyInterpreterFrame" if minor >= 11 else "PyFrameObject"
    top = _by_version(minor, {14: "stackpointer", 11: "stacktop", 10: "f_stackdepth", 8: "f_stacktop"})
    state = _by_version(minor, {11: "gi_frame_state", 10: "f_state", 8: "gi_running"})
    fields = {
        "ob_type": ("PyObject", "ob_type"),
        **{f"tp_{name}": ("PyTypeObject", f"tp_{name}") for name in _TYPE_FIELDS},
        "cached_keys": ("PyHeapTypeObject", "ht_cached_keys"),
        "dict_keys": ("PyDictObject", "ma_keys"),
        "dict_values": ("PyDictObject", "ma_values"),
        "tuple_items": ("PyTupleObject", "ob_item"),
        "list_items": ("PyListObject", "ob_item"),
        "bytes_data": ("PyBytesObject", "ob_sval"),
        "text_state": ("PyASCIIObject", "state"),
        **{f"function_{name}": ("PyFunctionObject", f"func_{name}") for name in _FUNCTION_FIELDS},
        "member_definition": ("PyMemberDescrObject", "d_member"),
        "bytearray_data": ("PyByteArrayObject", "ob_start"),
        "set_mask": ("PySetObject", "mask"),
        "set_table": ("PySetObject", "table"),
        "view_data": ("PyMemoryViewObject", "view.buf"),
        "view_size": ("PyMemoryViewObject", "view.len"),
        "interpreters": ("_PyRuntimeState", "interpreters.head"),
        "threads": ("PyInterpreterState", "threads.head" if minor >= 11 else "tstate_head"),
        "thread_next": ("PyThreadState", "next"),
        "thread_ident": ("PyThreadState", "thread_id"),
        "thread_exceptions": ("PyThreadState", "exc_info"),
        "thread_frame": ("PyThreadState", _by_version(minor, {13: "current_frame", 11: "cframe", 8: "frame"})),
        "frame_back": (frame, "previous" if minor >= 11 else "f_back"),
        "frame_code": (frame, "f_executable" if minor >= 13 else "f_code"),
        "frame_globals": (frame, "f_globals"),
        "frame_locals": (frame, "localsplus" if minor >= 11 else "f_localsplus"),
        "code_file": ("PyCodeObject", "co_filename"),
        "code_name": ("PyCodeObject", "co_name"),
        "code_full_name": ("PyCodeObject", "co_qualname" if minor >= 11 else "co_name"),
        "code_names": ("PyCodeObject", "co_names"),
        "code_constants": ("PyCodeObject", "co_consts"),
        "code_variables": ("PyCodeObject", "co_localsplusnames" if minor >= 11 else "co_varnames"),
        "code_lines": ("PyCodeObject", "co_linetable" if minor >= 10 else "co_lnotab"),
        "code_first_line": ("PyCodeObject", "co_firstlineno"),
        "frame_top": (frame, top),
        "generator_state": (frame if minor == 10 else "PyGenObject", state),
        "generator_frame": ("PyGenObject", "gi_iframe" if minor >= 11 else "gi_frame"),
    }
    if minor >= 11:
        fields |= {
            "thread_tid": ("PyThreadState", "native_thread_id"),
            "frame_instruction": (frame, "instr_ptr" if minor >= 13 else "prev_instr"),
            "code_slots": ("PyCodeObject", "co_nlocalsplus"),
            "code_handlers": ("PyCodeObject", "co_exceptiontable"),
            "code_bytes": ("PyCodeObject", "co_code_adaptive"),
            "keys_index_bytes": ("PyDictKeysObject", "dk_log2_index_bytes"),
            "keys_kind": ("PyDictKeysObject", "dk_kind"),
            "keys_count": ("PyDictKeysObject", "dk_nentries"),
            "keys_indices": ("PyDictKeysObject", "dk_indices"),
            "values_items": ("PyDictValues", "values"),
        }
    else:
        fields |= {
            "frame_instruction": (frame, "f_lasti"),
            "code_cells": ("PyCodeObject", "co_cellvars"),
            "code_free": ("PyCodeObject", "co_freevars"),
            "frame_stack": (frame, "f_valuestack"),
            "frame_block_count": (frame, "f_iblock"),
            "frame_blocks": (frame, "f_blockstack"),
        }
    if minor in (11, 12):
        fields["cframe_frame"] = ("_PyCFrame", "current_frame")
    if minor >= 13:
        fields["thread_status"] = ("PyThreadState", "state")
    else:
        fields |= {
            "gil": ("PyInterpreterState" if minor == 12 else "_PyRuntimeState", "ceval.gil"),
            "gil_holder": ("struct _gil_runtime_state", "last_holder"),
            "gil_locked": ("struct _gil_runtime_state", "locked"),
        }
    if free_threaded and minor >= 14:
        fields |= {"frame_copy_index": (frame, "tlbc_index"), "code_copies": ("PyCodeObject", "co_tlbc")}
    return fields


def expressions(minor: int, free_threaded: bool) -> dict[str, str]:
    sizes = {"header": "PyObject", "ascii_header": "PyASCIIObject", "compact_header": "PyCompactUnicodeObject"}
    return (
        {name: f"sizeof({kind})" for name, kind in sizes.items()}
        | {name: f"offsetof({kind}, {field})" for name, (kind, field) in _fields(minor, free_threaded).items()}
        | {"state_running": "(size_t)FRAME_EXECUTING" if minor >= 10 else "(size_t)1"}
    )


def _evaluated(compiler: str, include: str, wanted: dict[str, str]) -> dict[str, int]:
    """Return the values, read from the assembly so that nothing runs. 1 is added, as a zero is written differently."""
    source = INCLUDES + "".join(f"const size_t at_{name} = 1 + {value};\n" for name, value in wanted.items())
    folders = [f"-I{include}{below}" for below in ("", "/internal", "/internal/mimalloc")]
    assembly = subprocess.check_output([compiler, "-w", "-S", *folders, "-xc", "-", "-o-"], input=source, text=True)
    constants = dict(re.findall(r"^at_(\w+):\s+\.(?:quad|xword)\s+(\d+)", assembly, re.MULTILINE))
    return {name: int(constants[name]) - 1 for name in wanted}


def layout(python: str) -> str:
    ask = "import sys, sysconfig as c; print(*sys.version_info[1:3], c.get_config_var('Py_GIL_DISABLED') or 0, c.get_path('include'))"  # noqa: E501
    minor, micro, threaded, include = subprocess.check_output([python, "-c", ask], text=True).split(maxsplit=3)
    wanted = expressions(int(minor), threaded == "1")
    offsets, *others = (_evaluated(compiler, include.strip(), wanted) for compiler in COMPILERS)
    if differing := [name for name in wanted if any(other[name] != offsets[name] for other in others)]:
        sys.exit(f"{python}: the processors differ in {', '.join(differing)}; each now needs a table of its own")
    rows = {"minor": minor, "free_threaded": threaded, **offsets}
    title = f'["3.{minor}{"t" if threaded == "1" else ""}"]  # from 3.{minor}.{micro}\n'
    return title + "".join(f"{name} = {value}\n" for name, value in rows.items())


if __name__ == "__main__":
    print("# Offsets in CPython's structures on x86-64 and aarch64. Written by generate_layouts.py; do not edit.\n")
    print("\n".join(map(layout, sys.argv[1:])), end="")
