"""The `hangdoctor` program. What is done here has to come before the imports, which take a fifth of an attach."""

import gc
import sys


def main() -> None:
    if sys.argv[1:2] in (["attach"], ["analyze"]):
        # They end soon and free next to nothing before; on a large capture, collecting takes a third of the time.
        gc.disable()
    if sys.argv[1:2] == ["attach"]:
        from hangdoctor.observe import probe_child

        probe_child.start_spares(2)
    from hangdoctor import cli

    try:
        cli.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
