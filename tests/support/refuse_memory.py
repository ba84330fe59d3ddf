"""Runs a command under a seccomp filter that refuses process_vm_readv, as Docker 20.10's profile does. x86-64 only."""

import ctypes
import errno
import os
import struct
import sys

PROCESS_VM_READV, SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 310, 38, 22, 2
LOAD_NUMBER, SKIP_UNLESS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000

if __name__ == "__main__":
    steps = [
        (LOAD_NUMBER, 0, 0, 0),
        (SKIP_UNLESS, 0, 1, PROCESS_VM_READV),
        (RETURN, 0, 0, FAIL | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, prctl = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None).prctl
    assert prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
    os.execvp(sys.argv[1], sys.argv[1:])
