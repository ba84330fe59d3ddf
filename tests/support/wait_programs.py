"""Seeded scripts that wait in ordinary ways: a healthy one, and a hung twin that differs from it in one fact.

A healthy script takes one step in each period, for days. Its twin never takes a step, and never ends.
Each creates `ready.0` just before its first wait. Use `start` to run one, since some need a second script.
In the tables, `$word` is a name or number drawn for each script, and a line `@word` is a block of code.
"""

import ast
import functools
import math
import os
import random
import re
import string
import subprocess
import sys
import textwrap
from typing import NamedTuple


class Program(NamedTuple):
    source: str
    parts: str
    period: float
    helper: str  # the text of helper.py, if there is one
    helper_is_outside: bool  # or else the job starts it


class _Wait(NamedTuple):
    """A way to wait. The "waker" is the other party: a producer, a lock's holder, a server, a worker."""

    wakers: tuple[str, ...]  # where the waker can run
    make: str = ""  # at the top of the script
    take: str = ""  # the wait with no timeout; if there is none, `then` is the wait
    timed: str = ""  # the wait with a timeout of $limit
    raises: str = ""  # what `timed` raises at its timeout
    done: str = ""  # or an expression that is true if the wait did not time out
    then: str = ""  # after a wait that succeeded
    cancel: str = ""  # after a wait that was given up
    around: str = "@wait"
    connect: str = ""  # in the waiter, once the waker is started
    serve: str = ""  # in the waker, before its loop
    give: str = ""  # ends one wait, and never blocks for long
    turn: str = "@pause\n@give"  # one iteration of the waker's loop
    death: str = "raise RuntimeError('bad record')"  # empty if the waker's death would end the wait
    is_per_step: bool = False  # `around` starts a waker for each step, and the wait is for its end
    is_async: bool = False
    is_signal_safe: bool = False  # a signal handler may run `give`
    can_rearm: bool = True  # a timeout does no harm to the waker


_THREAD = ("thread",)
_INHERITED = ("thread", "forked child")
_ANYWHERE = ("thread", "forked child", "subprocess", "outside process")
_FORK = "context = multiprocessing.get_context('fork')"
_AWAIT_FILE = "while not os.path.exists('serving'):\n    time.sleep(0.02)"
_ANNOUNCE = "open('serving', 'w').close()"
_LISTEN = """server = socket.create_server(('127.0.0.1', 0))
pathlib.Path('port').write_text(str(server.getsockname()[1]))
open('serving', 'w').close()
client, _ = server.accept()"""
_LISTEN_UNIX = """server = socket.socket(socket.AF_UNIX)
server.bind('service.sock')
server.listen()
open('serving', 'w').close()
client, _ = server.accept()"""
_PORT = _AWAIT_FILE + "\nport = int(pathlib.Path('port').read_text())"
_ANSWER = "client.recv(64)\n@pause\nclient.sendall(b'result\\n')"
_POLL = """deadline = time.monotonic() + $limit
while time.monotonic() < deadline and not os.path.exists('batch.bin'):
    time.sleep($moment)"""
_HELPER = "sys.executable, 'helper.py'"


def _queue(make, wakers=_THREAD, **more):
    timed = "$chan.get(timeout=$limit)"
    return _Wait(wakers, make, "$chan.get()", timed, "queue.Empty", give="$chan.put([1, 2, 3])", **more)


def _event(make, wakers=_THREAD):
    return _Wait(wakers, make, "$chan.wait()", done="$chan.wait($limit)", then="$chan.clear()", give="$chan.set()")


def _semaphore(make, wakers=_THREAD):
    return _Wait(wakers, make, "$chan.acquire()", done="$chan.acquire(timeout=$limit)", give="$chan.release()")


def _lock(make, wakers=_THREAD):
    """Returns a wait for a lock. Each side pauses after its release, so that the other gets its turn."""
    return _Wait(
        wakers,
        make,
        take="$chan.acquire()",
        done="$chan.acquire(timeout=$limit)",
        then="$chan.release()\ntime.sleep(0.3)",
        connect=_AWAIT_FILE,
        serve=f"$chan.acquire()\n{_ANNOUNCE}",
        turn="@pause\n$chan.release()\ntime.sleep(0.1)\n$chan.acquire()",
    )


def _socket(wakers, **more):
    timed = "$chan.settimeout($limit)\n$chan.recv(64)"
    return _Wait(wakers, take="$chan.recv(64)", timed=timed, raises="socket.timeout", **more)


def _request(connect, serve):
    around = "$chan.sendall(b'next\\n')\n@wait"
    return _socket(_ANYWHERE, connect=connect, serve=serve, around=around, turn=_ANSWER, death="")


def _per_step(waker, begin, take, timed, death="", **more):
    return _Wait((waker,), around=f"{begin}\n@wait", take=take, timed=timed, death=death, is_per_step=True, **more)


def _join(waker, begin, **more):
    begin += "\nrunning.start()"
    return _per_step(waker, begin, "running.join()", "running.join($limit)", done="not running.is_alive()", **more)


def _future(waker, make):
    begin, timed = "future = $chan.submit($waker)", "future.result(timeout=$limit)"
    raises = "concurrent.futures.TimeoutError"
    return _per_step(waker, begin, "future.result()", timed, raises=raises, cancel="future.cancel()", make=make)


def _command(method, options=""):
    return _per_step(
        "subprocess",
        f"command = subprocess.Popen([{_HELPER}]{options})",
        take=f"command.{method}()",
        timed=f"command.{method}(timeout=$limit)",
        raises="subprocess.TimeoutExpired",
        cancel="command.kill()\ncommand.wait()",
    )


def _awaited(what, wakers=("task", "thread"), shield=False, **more):
    guarded = f"asyncio.shield({what})" if shield else what
    timed = f"await asyncio.wait_for({guarded}, $limit)"
    return _Wait(wakers, take=f"await {what}", timed=timed, raises="asyncio.TimeoutError", is_async=True, **more)


def _awaited_per_step(waker, begin, what="running", **more):
    return _awaited(what, (waker,), around=f"{begin}\n@wait", death="", is_per_step=True, **more)


_WAITS = {
    "Queue.get": _queue("$chan = queue.Queue()"),
    "Queue.put": _Wait(
        _THREAD,
        make="$chan = queue.Queue(maxsize=1)\n$chan.put([0])",
        take="$chan.put([1, 2, 3])",
        timed="$chan.put([1, 2, 3], timeout=$limit)",
        raises="queue.Full",
        give="$chan.get()",
    ),
    "Queue.join": _Wait(
        _THREAD,
        make="$chan = queue.Queue()",
        take="$chan.join()",
        around="$chan.put([1, 2, 3])\n@wait",
        give="$chan.get()\n$chan.task_done()",
        turn="$chan.get()\n@pause\n$chan.task_done()",
    ),
    "SimpleQueue": _queue("$chan = queue.SimpleQueue()", is_signal_safe=True),
    "Event": _event("$chan = threading.Event()"),
    "Condition": _Wait(
        _THREAD,
        make="$chan = threading.Condition()\nitems = []",
        take="while not items:\n    $chan.wait()",
        done="$chan.wait_for(lambda: items, $limit)",
        then="items.pop()",
        around="with $chan:\n    @wait",
        give="with $chan:\n    items.append(1)\n    $chan.notify()",
    ),
    "Semaphore": _semaphore("$chan = threading.Semaphore(0)"),
    "Lock": _lock("$chan = threading.Lock()"),
    "RLock": _lock("$chan = threading.RLock()"),
    "Barrier": _Wait(
        _THREAD,
        make="$chan = threading.Barrier(2)",
        take="$chan.wait()",
        timed="$chan.reset()\n$chan.wait($limit)",
        raises="threading.BrokenBarrierError",
        give="$chan.wait()",
        can_rearm=False,
    ),
    "Thread.join": _join("thread", "running = threading.Thread(target=$waker, name='$label', daemon=True)"),
    "thread pool": _future("thread", "$chan = concurrent.futures.ThreadPoolExecutor(2, thread_name_prefix='$label')"),
    "process pool": _future("forked child", "$chan = concurrent.futures.ProcessPoolExecutor(2, mp_context=context)"),
    "multiprocessing Queue": _queue("$chan = context.Queue()", _INHERITED),
    "multiprocessing Pipe": _Wait(
        _INHERITED,
        make="$chan, far_end = context.Pipe()",
        done="$chan.poll($limit)",
        then="$chan.recv()",
        give="far_end.send([1, 2, 3])",
    ),
    "multiprocessing Event": _event("$chan = context.Event()", _INHERITED),
    "multiprocessing Semaphore": _semaphore("$chan = context.Semaphore(0)", _INHERITED),
    "multiprocessing Lock": _lock("$chan = context.Lock()", _INHERITED),
    "multiprocessing Pool": _per_step(
        "forked child",
        "result = $chan.apply_async($waker)",
        take="result.get()",
        timed="result.get($limit)",
        raises="multiprocessing.TimeoutError",
        connect="$chan = context.Pool(2)",
        death="os._exit(1)",  # the pool replaces the worker, and loses its task
    ),
    "Process.join": _join(
        "forked child",
        "running = context.Process(target=$waker, name='$label', daemon=True)",
        cancel="running.kill()\nrunning.join()",
    ),
    "subprocess wait": _command("wait"),
    "subprocess communicate": _command("communicate", ", stdout=subprocess.PIPE"),
    "subprocess readline": _Wait(
        ("piped subprocess",),
        done="select.select([child.stdout], [], [], $limit)[0]",
        then="child.stdout.readline()",
        serve="sys.stdout.reconfigure(line_buffering=True)",
        turn="@pause\nprint('a row')",
        death="",
    ),
    "os.pipe": _Wait(
        _INHERITED,
        make="$chan, far_end = os.pipe()",
        then="os.read($chan, 64)",
        give="os.write(far_end, b'row')",
        is_signal_safe=True,
    ),
    "named pipe": _Wait(
        _ANYWHERE,
        then="$chan.readline()",
        connect=f"{_AWAIT_FILE}\n$chan = open('rows.fifo')",
        serve=f"os.mkfifo('rows.fifo')\n{_ANNOUNCE}\nsink = open('rows.fifo', 'w', buffering=1)",
        turn="@pause\nsink.write('a row\\n')",
        death="",
    ),
    "socketpair": _socket(
        _INHERITED, make="$chan, far_end = socket.socketpair()", give="far_end.sendall(b'row')", is_signal_safe=True
    ),
    "TCP": _request(f"{_PORT}\n$chan = socket.create_connection(('127.0.0.1', port))", _LISTEN),
    "Unix socket": _request(
        f"{_AWAIT_FILE}\n$chan = socket.socket(socket.AF_UNIX)\n$chan.connect('service.sock')", _LISTEN_UNIX
    ),
    "select": _Wait(
        _INHERITED,
        make="$chan, far_end = os.pipe()",
        take="select.select([$chan], [], [])",
        done="select.select([$chan], [], [], $limit)[0]",
        then="os.read($chan, 64)",
        give="os.write(far_end, b'row')",
        is_signal_safe=True,
    ),
    "selectors": _Wait(
        _INHERITED,
        make="near_end, far_end = socket.socketpair()\n$chan = selectors.DefaultSelector()",
        connect="$chan.register(near_end, selectors.EVENT_READ)",
        take="$chan.select()",
        done="$chan.select($limit)",
        then="near_end.recv(64)",
        give="far_end.sendall(b'row')",
        is_signal_safe=True,
    ),
    "flock": _Wait(
        _ANYWHERE,
        take="fcntl.flock($chan, fcntl.LOCK_EX)",
        then="fcntl.flock($chan, fcntl.LOCK_UN)\ntime.sleep(0.3)",
        connect=f"{_AWAIT_FILE}\n$chan = open('cache.lock')",
        serve=f"held = open('cache.lock', 'w')\nfcntl.flock(held, fcntl.LOCK_EX)\n{_ANNOUNCE}",
        turn="@pause\nfcntl.flock(held, fcntl.LOCK_UN)\ntime.sleep(0.1)\nfcntl.flock(held, fcntl.LOCK_EX)",
        death="",
    ),
    "polling for a file": _Wait(
        _ANYWHERE,
        take="while not os.path.exists('batch.bin'):\n    time.sleep($moment)",
        timed=_POLL,
        done="os.path.exists('batch.bin')",
        then="os.remove('batch.bin')",
        give="pathlib.Path('batch.bin').write_bytes(b'rows')",
        is_signal_safe=True,
    ),
    "asyncio Queue.get": _awaited("$chan.get()", make="$chan = asyncio.Queue()", give="$chan.put_nowait([1, 2, 3])"),
    "asyncio Queue.put": _awaited(
        "$chan.put([1, 2, 3])",
        make="$chan = asyncio.Queue(maxsize=1)\n$chan.put_nowait([0])",
        give="if $chan.full():\n    $chan.get_nowait()",
    ),
    "asyncio Event": _awaited("$chan.wait()", make="$chan = asyncio.Event()", then="$chan.clear()", give="$chan.set()"),
    "asyncio Semaphore": _awaited("$chan.acquire()", make="$chan = asyncio.Semaphore(0)", give="$chan.release()"),
    "asyncio Lock": _awaited(
        "$chan.acquire()",
        ("task",),
        make="$chan = asyncio.Lock()",
        then="$chan.release()\nawait asyncio.sleep(0.3)",
        connect="while not $chan.locked():\n    await asyncio.sleep(0.02)",
        serve="await $chan.acquire()",
        turn="@pause\n$chan.release()\nawait asyncio.sleep(0.1)\nawait $chan.acquire()",
    ),
    "asyncio Future": _awaited(
        "future",
        shield=True,
        make="$chan = []",
        around="future = asyncio.get_running_loop().create_future()\n$chan.append(future)\n@wait",
        give="while $chan:\n    $chan.pop().set_result([1, 2, 3])",
        cancel="$chan.remove(future)",
    ),
    "asyncio streams": _awaited(
        "$chan.readline()",
        _ANYWHERE,
        connect=f"{_PORT}\n$chan, writer = await asyncio.open_connection('127.0.0.1', port)",
        around="writer.write(b'next\\n')\nawait writer.drain()\n@wait",
        serve=_LISTEN,
        turn=_ANSWER,
        death="",
    ),
    "asyncio Task": _awaited_per_step(
        "task", "running = asyncio.create_task($waker(), name='$label')", shield=True, cancel="running.cancel()"
    ),
    "asyncio executor": _awaited_per_step(
        "thread",
        "running = asyncio.get_running_loop().run_in_executor(None, $waker)",
        shield=True,
        cancel="running.cancel()",
    ),
    "asyncio subprocess": _awaited_per_step(
        "subprocess",
        f"command = await asyncio.create_subprocess_exec({_HELPER})",
        "command.wait()",
        cancel="command.kill()\nawait command.wait()",
    ),
}

_STARTS = {
    "thread": "threading.Thread(target=$waker, name='$label', daemon=True).start()",
    "task": "background = asyncio.create_task($waker(), name='$label')",
    "forked child": "context.Process(target=$waker, name='$label', daemon=True).start()",
    "subprocess": f"child = subprocess.Popen([{_HELPER}])",
    "piped subprocess": f"child = subprocess.Popen([{_HELPER}], stdout=subprocess.PIPE)",
    "outside process": "",
}
_IN_HELPER = ("subprocess", "piped subprocess", "outside process")

# The next two tables hold (code for a thread or a process, code for a task).
_COMPUTE = "score = 0\nfor piece in range(10):\n    score += sum(k * k for k in range(2000 + piece))\n"
_TIMED_EVENT = """try:
    await asyncio.wait_for(closing.wait(), $period)
except asyncio.TimeoutError:
    pass"""
_PAUSES = {
    "sleeps": ("time.sleep($period)", "await asyncio.sleep($period)"),
    "timed event": ("stopping.wait($period)", _TIMED_EVENT),
    "computes": (_COMPUTE + "    time.sleep($tenth)", _COMPUTE + "    await asyncio.sleep($tenth)"),
}
_RETRY = "while True:\n    try:\n        open('shard.idx').close()\n        break\n    except OSError:\n"
_BLOCKS = {
    "event that nobody sets": ("configured.wait()", "await connected.wait()"),
    "queue that nobody fills": ("orders.get()", "await requests.get()"),
    "deadlock": (
        "with guard:\n    with guard:\n        pass",
        "async with mutex:\n    async with mutex:\n        pass",
    ),
    "endless retry": (_RETRY + "        time.sleep($tenth)", _RETRY + "        await asyncio.sleep($tenth)"),
}
_NO_ORDERS = "queue that nobody fills"

# A script defines each of these only if it uses it.
_GLOBALS = {
    "context": _FORK,
    "stopping": "stopping = threading.Event()",
    "closing": "closing = asyncio.Event()",
    "configured": "configured = threading.Event()",
    "connected": "connected = asyncio.Event()",
    "orders": "orders = queue.Queue()",
    "requests": "requests = asyncio.Queue()",
    "guard": "guard = threading.Lock()",
    "mutex": "mutex = asyncio.Lock()",
    "logging": "logging.basicConfig(format='%(asctime)s %(message)s', level=logging.INFO)",
}
_MODULES = """asyncio concurrent.futures fcntl logging multiprocessing os pathlib queue select selectors signal socket
subprocess sys threading time"""

# A timer whose callback ends the wait: how it is armed.
_CALLBACKS = {
    "threading.Timer": "threading.Timer($period, $waker).start()",
    "call_later": "asyncio.get_running_loop().call_later($period, $waker)",
    "signal handler": "signal.setitimer(signal.ITIMER_REAL, $period)",
}
# An alarm whose handler raises: how it is armed, and how it is disarmed.
_ALARMS = {
    "alarm": ("signal.alarm($seconds)", "signal.alarm(0)"),
    "setitimer": ("signal.setitimer(signal.ITIMER_REAL, $period)", "signal.setitimer(signal.ITIMER_REAL, 0)"),
}
_OVERRUN = """class Overrun(Exception):
    pass
def $callback(number, frame):
    raise Overrun
signal.signal(signal.SIGALRM, $callback)"""
_ENDINGS = {  # with their weights
    "waker": 22,
    "own timeout": 5,
    "threading.Timer": 3,
    "call_later": 2,
    "signal handler": 1,
    "alarm": 2,
    "setitimer": 2,
    "parent's timed join": 3,
}

_LOOPS = {
    "for": "for step in range(100_000):\n    @body",
    "while with a counter": "step = 0\nwhile step < 100_000:\n    @body\n    step += 1",
    "while True": "while True:\n    @body",
}
_HOMES = {  # (what holds the loop, what calls it)
    "function": ("$def $run():\n    @begin\n    @loop", "$run()"),
    "method": ("class Job:\n    $def $run(self):\n        @begin\n        @loop", "Job().$run()"),
    "nested function": ("$def main():\n    @begin\n    $def $run():\n        @loop\n    $await $run()", "main()"),
}
_WORK = {  # (before the loop, in each step)
    "silent": ("total = 0", "total += sum(range(500))"),
    "keeps results": ("results = []", "results.append(len(results) ** 2)"),
    "prints": ("total = 0", "total += 32\nprint('samples', total, flush=True)"),
    "logs": ("loss = 4.0", "loss *= 0.999\nlogging.info('loss %.4f', loss)"),
    "writes a file": (
        "total = 0",
        "total += 32\nwith open('metrics.csv', 'a') as table:\n    print(total, file=table)",
    ),
}
_WITNESS = "with open('steps', 'a') as witness:\n    witness.write('.')"
_BYSTANDERS = {
    "logs": "while True:\n    @nap\n    logging.info('still alive')",
    "logs the time": "began = time.time()\nwhile True:\n    @nap\n    logging.info('up %d s', time.time() - began)",
}

_ROLES = ("run", "waker", "label", "chan", "fetch", "callback", "attempt")
_PLAIN = "produce feed load prepare handle process build convert gather advance supply compute"
_MISLEADING = """report_progress heartbeat monitor watchdog log_metrics keepalive telemetry idle_loop poll_status
flush_logs health_check stats_reporter"""
_NAMES = {  # (for the parties that work, for the bystander)
    "neutral": (_PLAIN, "announce note remark"),
    "misleading": (_MISLEADING, "producer train_worker data_loader"),
}


def pair(seed, index, period=None, witness=False):
    """Returns a healthy program and its twin. With `witness`, each step also adds a byte to the file `steps`."""
    parts, fault = _draw(random.Random(f"waits {seed} {index}"))
    parts["period"] = period or parts["period"]
    words = _draw_words(random.Random(f"names {seed} {index}"), parts)
    return _build(parts, words, None, witness), _build(parts, words, fault, witness)


def start(lab, program):
    """Returns the job's process, once it is ready. The lab ends it, and the process outside it, if there is one."""
    before = network(lab)
    if program.helper:
        (lab.folder / "helper.py").write_text(program.helper)
    if program.helper_is_outside:
        lab.start(*before, sys.executable, "helper.py", log="helper.log")
    return lab.program(program.source, before=before)


def network(lab):
    """Returns the words that start a command in the lab's own network, or none if this user cannot make one."""
    return lab.own_network() if _can_make_networks() else []


@functools.cache
def _can_make_networks():
    if os.geteuid():
        return False
    return subprocess.run("unshare --net ip link set lo up", shell=True, capture_output=True).returncode == 0


def _suits(ending, wait):
    if ending == "waker":
        return True
    if ending == "own timeout":
        return bool(wait.timed or wait.done)
    if ending == "threading.Timer":
        return bool(wait.give) and not wait.is_async
    if ending == "call_later":
        return bool(wait.give) and wait.is_async
    if ending == "signal handler":
        return wait.is_signal_safe
    if ending in _ALARMS:
        return not wait.is_async
    return not wait.is_async and not wait.is_per_step


def _draw(rng):
    """Returns the healthy program's parts, and the one fact in which its twin differs."""
    (ending,) = rng.choices(list(_ENDINGS), list(_ENDINGS.values()))
    suitable = [name for name, wait in _WAITS.items() if _suits(ending, wait)]
    # A wait whose waker can run in more places has more to cross.
    (name,) = rng.choices(suitable, [1 + len(_WAITS[name].wakers) for name in suitable])
    wait = _WAITS[name]
    parts = {"wait": name, "ended by": ending}

    if ending == "waker":
        parts["waker"] = rng.choice(wait.wakers)
        parts["pause"] = rng.choice(list(_PAUSES))
        faults = [*_BLOCKS, *["waker dies"] * 2 * bool(wait.death)]
    elif ending in _CALLBACKS:
        faults = ["no timer", "only re-arms"]
        if ending != "signal handler":  # a handler's error would end the job
            faults.append("callback dies")
    else:
        faults = ["no timer", "only re-arms"]
        if ending in _ALARMS and name == "Thread.join":
            faults.remove("only re-arms")  # once a handler has raised in a join, CPython lets the next one return
        if wait.serve or wait.is_per_step:
            parts["silent party"] = rng.choice(wait.wakers)

    is_woken = ending == "waker" or ending in _CALLBACKS
    if is_woken and _suits("own timeout", wait) and wait.can_rearm:
        parts["timeout"] = rng.choice(["none", "none", "short", "long"])
    parts["on a retry"] = rng.choice(["silent", "silent", "warns"])
    parts["loop"] = rng.choice(list(_LOOPS))
    parts["home"] = rng.choice(list(_HOMES))
    parts["wait is"] = rng.choice(["inline", "in a callee"])
    parts["work"] = rng.choice(list(_WORK))
    parts["names"] = rng.choice(list(_NAMES))
    parts["bystander"] = rng.choice(["none"] * 4 + list(_BYSTANDERS))
    parts["period"] = round(rng.uniform(5, 15), 1)
    return parts, rng.choice(faults)


def _draw_words(rng, parts):
    """Returns the value of each `$word`."""
    working, standing_by = _NAMES[parts["names"]]
    period, is_async = parts["period"], _WAITS[parts["wait"]].is_async
    limits = {"short": round(period / rng.choice([4, 7, 20]), 3), "long": rng.choice([600, 1800, 3600])}
    return {
        **dict(zip(_ROLES, rng.sample(working.split(), len(_ROLES)), strict=True)),
        "bystander": rng.choice(standing_by.split()),
        "interval": rng.choice([0.5, 1, 2, 10]),
        "period": period,
        "seconds": math.ceil(period),
        "tenth": round(period / 10, 3),
        "moment": round(period / 25, 3),
        "limit": limits.get(parts.get("timeout"), period),
        "def": "async def" if is_async else "def",
        "await": "await" if is_async else "",
    }


def _lines(*blocks):
    return "\n".join(block for block in blocks if block)


def _fill(template, **blocks):
    """Returns the template with each line `@word` replaced by that block, at the line's depth."""

    def indented(match):
        return textwrap.indent(blocks[match[2]], match[1])

    return re.sub(r"^( *)@(\w+)$", indented, template, flags=re.MULTILINE)


def _untimed(wait):
    return _lines(wait.take, wait.then)


def _timed_once(wait):
    """Returns code that waits until its timeout at most, and goes on either way."""
    if wait.raises:
        template = f"try:\n    @timed\n    @then\nexcept {wait.raises}:\n    @cancel"
        return _fill(template, timed=wait.timed, then=wait.then, cancel=wait.cancel or "pass")
    if wait.cancel:
        template = f"@timed\nif {wait.done}:\n    @then\nelse:\n    @cancel"
    elif wait.then:
        template = f"@timed\nif {wait.done}:\n    @then"
    else:
        return wait.timed or wait.done
    return _fill(template, timed=wait.timed, then=wait.then or "pass", cancel=wait.cancel)


def _timed_again(wait, parts):
    """Returns code that waits again after each timeout."""
    if wait.raises:
        template = f"while True:\n    try:\n        @timed\n        break\n    except {wait.raises}:\n        @retry"
    elif wait.timed:
        template = f"while True:\n    @timed\n    if {wait.done}:\n        break\n    @retry"
    else:
        template = f"while not {wait.done}:\n    @retry"
    retry = "logging.warning('still waiting')" if parts["on a retry"] == "warns" else "continue"
    return _lines(_fill(template, timed=wait.timed, retry=retry), wait.then)


def _ended_by_timeout(wait, parts, fault):
    if fault == "no timer":
        code = _untimed(wait)
    elif fault == "only re-arms":
        code = _timed_again(wait, parts)
    else:
        code = _timed_once(wait)
    return _fill(wait.around, wait=code)


def _woken(wait, parts):
    is_timed = parts.get("timeout", "none") != "none"
    return _fill(wait.around, wait=_timed_again(wait, parts) if is_timed else _untimed(wait))


def _callback(wait, ending, fault):
    """Returns the definition of a timer's callback, and the code that arms the timer."""
    arm, body = _CALLBACKS[ending], wait.give
    if fault == "callback dies":
        body = _lines(wait.death, body)
    body = _lines(f"if paused:\n    {arm}\n    return", body)
    top = _fill(f"paused = {fault == 'only re-arms'}\ndef $waker(*_):\n    @body", body=body)
    if ending == "signal handler":
        top += "\nsignal.signal(signal.SIGALRM, $waker)"
    return top, "" if fault == "no timer" else arm


def _step(wait, parts, fault):
    """Returns what the wait needs at the top of the script, and the code that waits in each step."""
    ending = parts["ended by"]
    if ending == "waker":
        return "", _woken(wait, parts)
    if ending in _CALLBACKS:
        top, arm = _callback(wait, ending, fault)
        return top, _lines(arm, _woken(wait, parts))
    if ending == "own timeout":
        return "", _ended_by_timeout(wait, parts, fault)
    if ending in _ALARMS:
        arm, disarm = _ALARMS[ending]
        code = _untimed(wait)
        alarmed = wait._replace(take=code, timed=_lines(arm, code, disarm), raises="Overrun", then="")
        return _OVERRUN, _ended_by_timeout(alarmed, parts, fault)
    attempt = _fill("def $attempt():\n    @wait", wait=_woken(wait, parts))
    join = _ended_by_timeout(_WAITS["Process.join"], parts, fault)
    return "", _lines(attempt, join.replace("$waker", "$attempt"))


def _waker(wait, parts, fault, place):
    """Returns the definition of the other party, and the code that starts it."""
    in_task = place == "task"
    if "silent party" in parts:
        pause = _BLOCKS[_NO_ORDERS][in_task]
    else:
        pause = _PAUSES[parts["pause"]][in_task]
        if fault == "waker dies":
            pause = _lines(wait.death, pause)
        elif fault:
            pause = _lines(_BLOCKS[fault][in_task], pause)

    header = "async def $waker():" if in_task else "def $waker():"
    if wait.is_per_step:
        return _fill(header + "\n    @pause", pause=pause), ""

    top, give, begin = "", wait.give, _STARTS[place]
    if wait.is_async and give and not in_task:
        top = _fill("def $callback():\n    @give", give=give)
        header, give = "def $waker(loop):", "loop.call_soon_threadsafe($callback)"
        begin = begin.replace("$waker", "$waker, args=(asyncio.get_running_loop(),)")
    turn = _fill(wait.turn, pause=pause, give=give)
    definition = _fill(header + "\n    @serve\n    while True:\n        @turn", serve=wait.serve, turn=turn)
    return _lines(top, definition), begin


def _bystander(wait, parts):
    """Returns the definition of a thread or task that only logs, and the code that starts it."""
    if parts["bystander"] == "none":
        return "", ""
    if wait.is_async:
        nap, begin = "await asyncio.sleep($interval)", "aside = asyncio.create_task($bystander(), name='$bystander')"
    else:
        nap, begin = "time.sleep($interval)", _STARTS["thread"]
        begin = begin.replace("$waker", "$bystander").replace("$label", "$bystander")
    return _fill("$def $bystander():\n    @body", body=_fill(_BYSTANDERS[parts["bystander"]], nap=nap)), begin


def _script(words, *blocks, main):
    text = _lines(*blocks, f"if __name__ == '__main__':\n    {main}")
    text = re.sub(r"\$await ", "await " if words["await"] else "", text)
    text = string.Template(text).substitute(words)
    used = [code for name, code in _GLOBALS.items() if re.search(rf"\b{name}\b", text)]
    text = _lines(*used, text)
    imports = [f"import {name}" for name in _MODULES.split() if re.search(rf"(?<![\w.]){name}\.", text)]
    return ast.unparse(ast.parse(_lines(*imports, text))) + "\n"


def _build(parts, words, fault, witness):
    wait = _WAITS[parts["wait"]]
    place = parts.get("waker") or parts.get("silent party")
    waker, start_waker, helper = "", "", ""
    if place:
        waker, start_waker = _waker(wait, parts, fault, place)
    if place in _IN_HELPER:
        waker, helper = "", _script(words, waker, main="$waker()")
    bystander, start_bystander = _bystander(wait, parts)

    top, waiting = _step(wait, parts, fault)
    callee = ""
    if parts["wait is"] == "in a callee":
        callee, waiting = _fill("$def $fetch():\n    @wait", wait=waiting), "$await $fetch()"
    state, work = _WORK[parts["work"]]
    body = _lines(waiting, work, _WITNESS if witness else "")
    loop = _lines(callee, state, "open('ready.0', 'w').close()", _fill(_LOOPS[parts["loop"]], body=body))

    home, call = _HOMES[parts["home"]]
    home = _fill(home, begin=_lines(start_waker, wait.connect, start_bystander), loop=loop)
    main = f"asyncio.run({call})" if wait.is_async else call
    source = _script(words, wait.make, top, waker, bystander, home, main=main)

    described = {**parts, "fault": fault} if fault else parts
    description = "; ".join(f"{key}: {value}" for key, value in described.items())
    return Program(source, description, parts["period"], helper, place == "outside process")


def count_steps(lab):
    """Returns how many steps a program with a witness has taken."""
    return len(lab.text("steps"))
