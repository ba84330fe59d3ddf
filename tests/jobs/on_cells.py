"""A notebook's cells, in a real kernel."""

import os
import sys
import threading

from scenario import main, ready, scenario


def notebook(*cells):
    """Becomes the kernel. The front end is no part of the job."""
    os.environ.update(IPYTHONDIR=os.path.abspath("ipython"), JUPYTER_RUNTIME_DIR=os.getcwd())
    from jupyter_client import BlockingKernelClient, write_connection_file

    connection, _ = write_connection_file("kernel.json", ip="127.0.0.1")
    if not os.fork():
        if os.fork():
            os._exit(0)
        client = BlockingKernelClient(connection_file=connection)
        client.load_connection_file()
        client.start_channels(hb=False)
        client.wait_for_ready()
        for cell in cells[:-1]:
            client.execute_interactive(cell)
        client.execute(cells[-1])
        while not os.path.exists("started"):
            threading.Event().wait(0.1)
        ready()
        threading.Event().wait()
    os.wait()
    os.execv(sys.executable, [sys.executable, "-m", "ipykernel_launcher", "-f", connection])


FOLD = """def fold(number):
    open("started", "w").close()
    while not os.path.exists("features.npy"):
        time.sleep({})
"""


@scenario(cause="sleeping", spins=True, no_line="the line is a cell's", says="Cell In[3]:")
def sends_a_function_that_polls():
    """The function's cell was edited and run again."""
    notebook(
        "import os, time\nfrom joblib import Parallel, delayed",
        FOLD.format("0.1").replace("time.sleep", "print"),
        FOLD.format("0.2"),
        "Parallel(n_jobs=2)(delayed(fold)(each) for each in range(2))",
    )


if __name__ == "__main__":
    main(globals())
