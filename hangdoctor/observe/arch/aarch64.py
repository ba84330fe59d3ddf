"""64-bit Arm. Only its system calls are known so far."""

from hangdoctor.observe.arch.processor import Processor

# From the kernel's include/uapi/asm-generic/unistd.h.
_SYSTEM_CALLS = {
    22: "epoll_pwait", 25: "fcntl", 29: "ioctl", 32: "flock", 34: "mkdirat", 35: "unlinkat", 38: "renameat",
    43: "statfs", 48: "faccessat", 56: "openat", 57: "close", 61: "getdents", 63: "read", 64: "write", 65: "readv",
    66: "writev", 67: "pread", 68: "pwrite", 71: "sendfile", 72: "pselect", 73: "ppoll", 79: "fstatat", 80: "fstat",
    82: "fsync", 83: "fdatasync", 95: "waitid", 98: "futex", 101: "nanosleep", 115: "clock_nanosleep",
    124: "sched_yield", 128: "restart_syscall", 133: "sigsuspend", 137: "sigtimedwait", 202: "accept", 203: "connect",
    206: "sendto", 207: "recvfrom", 211: "sendmsg", 212: "recvmsg", 220: "clone", 242: "accept4", 260: "wait4",
    285: "copy_file_range", 291: "statx", 441: "epoll_pwait2",
}  # fmt: skip

PROCESSOR = Processor(_SYSTEM_CALLS)
