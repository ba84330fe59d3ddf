"""x86-64."""

from hangdoctor.observe.arch.processor import Processor, Unwinding

# From the kernel's arch/x86/entry/syscalls/syscall_64.tbl.
_SYSTEM_CALLS = {
    0: "read", 1: "write", 2: "open", 3: "close", 4: "stat", 5: "fstat", 6: "lstat", 7: "poll", 16: "ioctl",
    17: "pread", 18: "pwrite", 19: "readv", 20: "writev", 21: "access", 23: "select", 24: "sched_yield", 34: "pause",
    35: "nanosleep", 40: "sendfile", 42: "connect", 43: "accept", 44: "sendto", 45: "recvfrom", 46: "sendmsg",
    47: "recvmsg", 56: "clone", 58: "vfork", 61: "wait4", 72: "fcntl", 73: "flock", 74: "fsync", 75: "fdatasync",
    82: "rename", 83: "mkdir", 87: "unlink", 128: "sigtimedwait", 130: "sigsuspend", 137: "statfs", 202: "futex",
    217: "getdents", 219: "restart_syscall", 230: "clock_nanosleep", 232: "epoll_wait", 247: "waitid", 257: "openat",
    258: "mkdirat", 262: "fstatat", 263: "unlinkat", 264: "renameat", 269: "faccessat", 270: "pselect", 271: "ppoll",
    281: "epoll_pwait", 288: "accept4", 326: "copy_file_range", 332: "statx", 441: "epoll_pwait2",
}  # fmt: skip


def _ends_in_a_call(code: bytes) -> bool:
    # A direct call is E8 and four bytes. An indirect call is FF /2, and 2 to 7 bytes long.
    return code[-5] == 0xE8 or any(code[-size] == 0xFF and code[1 - size] >> 3 & 7 == 2 for size in (2, 3, 4, 6, 7))


PROCESSOR = Processor(
    _SYSTEM_CALLS,
    elf_machine=62,
    glibc_tid_offset=0x2D0,  # glibc 2.17 to 2.41
    glibc_mutex_size=40,
    unwinding=Unwinding(
        frame_pointer=6,
        stack_pointer=7,
        return_address=16,
        entry_offset=8,
        perf_event_open=298,
        perf_registers={"bp": 6, "sp": 7, "pc": 8},
        longest_call=7,
        ends_in_a_call=_ends_in_a_call,
    ),
)
