"""Code that has no file of its own: a notebook's cell, and a function that cloudpickle has sent."""

import hangdoctor
from tests.support.harness import members
from tests.support.secrets import TOKENS

# As IPython runs a cell.
KERNEL = """
import linecache, time, types
name = "/tmp/ipykernel_1/2362152596.py"
cell = open("cell.txt").read()
linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name

class Plain:
    def get_ipython(self):
        return self

shell = Plain()
shell.compile = Plain()
shell.compile._filename_map = {name: 7}
get_ipython = shell.get_ipython
exec(compile(cell, name, "exec"))
"""
# As cloudpickle leaves a function.
WORKER = """
import threading, types
def fold(lock):
    with lock:
        ready()
        lock.acquire()
code = fold.__code__.replace(co_filename="<dynamic-code>")
types.FunctionType(code, {"__file__": __file__, "ready": ready, "__builtins__": __builtins__})(threading.Lock())
"""


def test_a_cell_has_its_number_and_source_and_keeps_its_secrets(lab):
    token = TOKENS[0]
    (lab.folder / "cell.txt").write_text(f"import queue\nready()\nqueue.Queue().get()  # unfed {token}\n")
    verdict = lab.attach(lab.script(KERNEL), "--full", "-o", "whole.zip")
    assert (verdict["culprit"]["file"], verdict["culprit"]["line"]) == ("/tmp/ipykernel_1/Cell In[7]", 3)
    assert verdict["chain"][0]["source"].startswith("queue.Queue().get()  # unfed")
    assert token not in "".join(members(lab.folder / "whole.zip").values())

    bare = hangdoctor.save(hangdoctor.load(lab.folder / "whole.zip"), lab.folder / "bare.zip", source=False, full=True)
    assert "# unfed" not in "".join(members(bare).values())


def test_a_sent_function_is_found_in_the_senders_script(lab):
    verdict = lab.attach(lab.script(WORKER))
    culprit = verdict["culprit"]
    assert (culprit["file"], culprit["function"]) == (str(lab.folder / "train.py"), "fold")
    assert verdict["chain"][0]["source"] == "lock.acquire()"
