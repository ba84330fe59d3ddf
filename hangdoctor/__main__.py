"""The `hangdoctor` program. What is done here has to come before the imports, which take a third of an attach."""

import _thread
import atexit
import contextlib
import gc
import os
import signal
import sys
import time

from hangdoctor.system.linux_only import on_linux


def _interrupt_soon() -> None:
    time.sleep(0.05)
    _thread.interrupt_main()


def _keep_interrupts(lost: "sys.UnraisableHookArgs") -> None:
    """Raise a Ctrl-C again that came inside a finalizer, where Python would print it and drop it."""
    if lost.exc_type is KeyboardInterrupt:
        _thread.start_new_thread(_interrupt_soon, ())
    else:
        sys.__unraisablehook__(lost)


def _is_brief() -> bool:
    return sys.argv[1:2] in (["attach"], ["analyze"])


def _run() -> None:
    sys.unraisablehook = _keep_interrupts
    if on_linux():
        from hangdoctor.system.libc import name_process

        # Our script runs Python by its own name, and hangdoctor's processes are recognised by their names.
        name_process("hangdoctor-dog" if sys.argv[1:2] == ["watch"] else "hangdoctor")
    if _is_brief():
        # These commands end soon and free next to nothing; on a large capture, collecting takes a third of the time.
        gc.disable()
        # While the main thread imports or analyses, each worker waits for its own thread to get the GIL.
        sys.setswitchinterval(0.0002)
    try:
        from hangdoctor import cli

        cli.main()
    finally:
        # During Python's shutdown a KeyboardInterrupt would be printed as a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()


class _QuickExit:
    """Ends the process after all other exit handlers, and before Python frees each of its 600 modules in turn."""

    def __init__(self) -> None:
        self.status: object = None
        atexit.register(self._exit)  # the handler that is registered first runs last

    def _exit(self) -> None:
        if isinstance(self.status, int):
            with contextlib.suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(self.status)


def main() -> None:
    quick_exit = _QuickExit()
    try:
        _run()
    except KeyboardInterrupt:  # it can come as late as the call that takes the handler away
        sys.exit(130)
    except SystemExit as ending:
        quick_exit.status = ending.code if _is_brief() else None
        raise


if __name__ == "__main__":
    main()
