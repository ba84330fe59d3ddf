"""The `hangdoctor` program. What is done here has to come before the imports, which take a third of an attach."""

import _thread
import gc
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


def _run() -> None:
    sys.unraisablehook = _keep_interrupts
    if on_linux():
        from hangdoctor.system.libc import name_process

        # Our script runs Python by its own name, and hangdoctor's processes are recognised by their names.
        name_process("hangdoctor-dog" if sys.argv[1:2] == ["watch"] else "hangdoctor")
    if sys.argv[1:2] in (["attach"], ["analyze"]):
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


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:  # it can come as late as the call that takes the handler away
        sys.exit(130)


if __name__ == "__main__":
    main()
