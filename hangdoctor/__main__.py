"""The `hangdoctor` program. What is done here has to come before the imports, which take a third of an attach."""

import _thread
import gc
import signal
import sys
import time

from hangdoctor.bundle.atomic_write import WRITER
from hangdoctor.observe.programs import READER
from hangdoctor.system.linux_only import on_linux
from hangdoctor.system.spawn import started_early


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
        name_process("hangdoctor")
    if sys.argv[1:2] in (["attach"], ["analyze"]):
        # These commands end soon and free next to nothing; on a large capture, collecting takes a third of the time.
        gc.disable()
    # Children start in two batches: with few cores, more at once would slow our own imports, which they wait for.
    first, second = ([READER, WRITER], [READER]) if sys.argv[1:2] == ["attach"] and on_linux() else ([], [])
    try:
        with started_early(*first):
            from hangdoctor import cli

            with started_early(*second):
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
