"""Seeded scripts built from ordinary parts: a healthy loop, its hung twin, and either one under other names.

Run one as `python job.py` in an empty folder. It creates `ready.0` just before its loop, and lasts over ten minutes.
In the tables, `$word` is a name or number drawn for each seed, and a line `@word` is a block of code.
"""

import ast
import random
import re
import string
import textwrap
from typing import NamedTuple


class Program(NamedTuple):
    source: str
    parts: str


class _State(NamedTuple):
    start: str  # what $state starts as
    update: str  # does nothing if it has a $by, and that is 0
    value: str = ""  # a number that rises, if there is one
    top: str = ""
    grows: bool = False  # or runs out: either way it cannot be updated millions of times


class _Loop(NamedTuple):
    code: str  # one that has a $value ends only through the state
    before: str = ""
    top: str = ""
    finite: bool = False


def _counter(start, place, top=""):
    return _State(start, f"{place} += $by", place, top)


_STATS = "class Stats:\n    def __init__(self):\n        self.$field = 0"
_SLOTS = _STATS.replace("\n", "\n    __slots__ = ('$field',)\n", 1)
_NESTED = _STATS + "\nclass Session:\n    def __init__(self):\n        self.$inner = Stats()"
_DATACLASS = "@dataclasses.dataclass\nclass Stats:\n    $field: int"
_CLOSURE = """def make():
    $field = 0
    def $inner(amount):
        nonlocal $field
        $field += amount
        return $field
    return $inner"""
_GENERATOR = "def $inner():\n    $field = 0\n    while True:\n        $field += 1\n        yield $field"
_INPUT = "with open('input.bin', 'wb') as blank:\n    blank.truncate(16_000_000)"
_DATABASE = """def $inner():
    db = sqlite3.connect('results.db', isolation_level=None, check_same_thread=False)
    db.execute('create table if not exists results (score)')
    return db"""
_ROWS = "$state.execute('select count(*) from results').fetchone()[0]"
_STATES = {
    "integer": _counter("0", "$state"),
    "float": _State("0.0", "$state = $state + 0.25 * $by", "$state"),
    "attribute": _counter("Stats()", "$state.$field", _STATS),
    "nested attribute": _counter("Session()", "$state.$inner.$field", _NESTED),
    "slots": _counter("Stats()", "$state.$field", _SLOTS),
    "class attribute": _State("Stats()", "Stats.$field += $by", "$state.$field", "class Stats:\n    $field = 0"),
    "dataclass": _counter("Stats($field=0)", "$state.$field", _DATACLASS),
    "function attribute": _counter("$inner", "$state.$field", "def $inner():\n    pass\n$inner.$field = 0"),
    "dict": _counter("{'$field': 0}", "$state['$field']"),
    "nested dict": _counter("{'seed': 7, '$inner': {'$field': 0}}", "$state['$inner']['$field']"),
    "list element": _counter("[0] * 8", "$state[5]"),
    "array": _counter("array.array('q', [0] * 64)", "$state[9]"),
    "numpy": _State("numpy.zeros((32, 32))", "$state += $by", "int($state[0, 0])"),
    "growing list": _State("[]", "$state.append(len($state) ** 2)", "len($state)", grows=True),
    "set": _State("{0}", "$state.add(len($state) - 1 + $by)", "len($state)", grows=True),
    "deque": _State("collections.deque([0] * 20, maxlen=20)", "$state.append($state[-1] + $by)", "$state[-1]"),
    "bytearray": _State("bytearray(1_000_000)", "$state[$state.find(0)] = $by", "$state.find(0)", grows=True),
    "string": _State("''", "$state += 'ab' * $by", "len($state)", grows=True),
    "digest": _State("b'seed'", "$state = hashlib.sha256($state).digest()"),
    "closure": _State("make()", "$state($by)", "$state(0)", _CLOSURE),
    "generator": _State("$inner()", "next($state)", top=_GENERATOR),
    "random": _State("random.Random(1)", "if $state.getrandbits(64) == 0:\n    print('found one')"),
    "file written": _State("open('out.txt', 'w', buffering=1)", "$state.write('a row\\n')", grows=True),
    "file read": _State("open('input.bin', 'rb')", "$state.read(128 * $by)", "$state.tell()", _INPUT, True),
    "mmap": _State("mmap.mmap(-1, 4_000_000)", "$state.write(b'record' * $by)", "$state.tell()", grows=True),
    "StringIO": _State("io.StringIO()", "$state.write('a row\\n' * $by)", "$state.tell()", grows=True),
    "sqlite": _State("$inner()", "$state.execute('insert into results values (1)')", _ROWS, _DATABASE, True),
}

_SOURCE = "def batches():\n    for offset in range(10**15):\n        yield [offset, offset + 1]"
_PLAN = """class Plan:
    def __init__(self, measure):
        self.measure = measure
    def finished(self):
        return self.measure() >= 10**15"""
_FILL = "todo = queue.Queue()\nfor entry in range(100_000):\n    todo.put(entry)"
_LOOPS = {
    "for range": _Loop("for $item in range(10**15):\n    @body"),
    "for count": _Loop("for $item in itertools.count():\n    @body"),
    "for repeat": _Loop("for $item in itertools.repeat('sample'):\n    @body"),
    "for list": _Loop("for $item in paths:\n    @body", "paths = ['%d.jpg' % k for k in range(100_000)]", finite=True),
    "for generator": _Loop("for $item in batches():\n    @body", top=_SOURCE),
    "for enumerate": _Loop("for $item, chunk in enumerate(batches()):\n    @body", top=_SOURCE),
    "while True": _Loop("while True:\n    @body"),
    "while True, break": _Loop("while True:\n    @body\n    if $value >= 10**15:\n        break"),
    "while not done": _Loop("while not done:\n    @body\n    done = $value >= 10**15", "done = False"),
    "while n < N": _Loop("while $value < LIMIT:\n    @body", top="LIMIT = 10**15"),
    "while not finished()": _Loop("while not plan.finished():\n    @body", "plan = Plan(lambda: $value)", _PLAN),
    "while not is_set()": _Loop("while not stop.is_set():\n    @body", top="stop = threading.Event()"),
    "while not wait(t)": _Loop("while not stop.wait($period):\n    @body", top="stop = threading.Event()"),
    "drain queue": _Loop("while not todo.empty():\n    $item = todo.get()\n    @body", _FILL, finite=True),
    "drain list": _Loop("while todo:\n    $item = todo.pop()\n    @body", "todo = list(range(100_000))", finite=True),
    "until stop file": _Loop("while not os.path.exists('STOP'):\n    @body"),
    "until deadline": _Loop("while time.monotonic() < deadline:\n    @body", "deadline = time.monotonic() + 86_400"),
}
_GUARDS = {
    "none": "@call",
    "try": "try:\n    @call\nexcept OSError:\n    pass",
    "retry": "for chance in range(3):\n    try:\n        @call\n        break\n    except OSError:\n        continue",
}

# The tables below hold (top of the script, code).
_PACES = {
    "sleep": ("", "time.sleep($period)"),
    "sleep in callee": ("def $nap():\n    time.sleep($period)", "$nap()"),
    "Event.wait": ("pause = threading.Event()", "pause.wait($period)"),
    "select": ("", "select.select([], [], [], $period)"),
    "queue.get": ("orders = queue.Queue()", "try:\n    orders.get(timeout=$period)\nexcept queue.Empty:\n    pass"),
}
_COMPUTE = "sum(k * k for k in range(500_000))"  # holds a busy loop to under 100 turns a second
_LOGGING = "logging.basicConfig(format='%(asctime)s %(message)s', level=logging.INFO)"
_OUTPUTS = {
    "silent": ("", ""),
    "print": ("", "print('$field', $value, flush=True)"),
    "logging": (_LOGGING, "logging.info('$field %s', $value)"),
}

_CLOSED = "closed = socket.socket()\nclosed.bind(('127.0.0.1', 0))"
_SILENT = "server = socket.create_server(('127.0.0.1', 0))\npeer = socket.create_connection(server.getsockname())"
_RETRY = """while True:
    try:
        open('shard.idx').close()
        break
    except OSError:
        @pace"""
_RECONNECT = """for $tries in itertools.count(1):
    try:
        socket.create_connection(closed.getsockname()).close()
        break
    except OSError as error:
        logging.warning('could not reach the store (%d): %s', $tries, error)
        @pace"""
_HANGS = {  # the work never gets past these
    "polls a flag": ("loaded = False", "while not loaded:\n    @pace"),
    "polls an event": ("loaded = threading.Event()", "while not loaded.is_set():\n    @pace"),
    "polls a file": ("", "while not os.path.exists('shard.done'):\n    @pace"),
    "retries": ("", _RETRY),
    "reconnects": (_LOGGING + "\n" + _CLOSED, _RECONNECT),
    "lock": ("guard = threading.Lock()\nguard.acquire()", "guard.acquire()"),
    "queue": ("slots = queue.Queue(1)\nslots.put('first')", "slots.put('second')"),
    "reply": ("asked, replies = queue.Queue(), queue.Queue()", "asked.put('shard')\nreplies.get()"),
    "socket": (_SILENT, "peer.sendall(b'GET shard')\npeer.recv(1)"),
}

_THREAD = "party = threading.Thread(target=$run, name='$thread')\nparty.start()\n"
_PROCESS = "party = multiprocessing.get_context('%s').Process(target=$run, name='$thread')\nparty.start()\n"
_FUTURE = "pool = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix='$thread')\nparty = pool.submit($run)\n"
_CHILD = "party = subprocess.Popen([sys.executable, __file__, 'child'])\n"
_IS_CHILD = "if sys.argv[1:]:\n    sys.exit($run())\n"
_SIGNALS = "def wrapper():\n    $run()\n    over.set()\nover = threading.Event()\n" + _THREAD.replace("$run", "wrapper")
_POLL = ":\n    time.sleep(0.2)\n    @tick"
_HOSTS = {
    "module": "@job",
    "main": "$run()",
    "thread, join": _THREAD + "party.join()",
    "thread, is_alive": _THREAD + "while party.is_alive()" + _POLL,
    "thread, timed join": _THREAD + "while party.is_alive():\n    party.join(0.5)\n    @tick",
    "thread, Event": _SIGNALS + "over.wait()",
    "thread, main returns": _THREAD,
    "thread, main sleeps": _THREAD.replace("name=", "daemon=True, name=") + "while True:\n    time.sleep(1)",
    "future, result": _FUTURE + "party.result()",
    "future, done": _FUTURE + "while not party.done()" + _POLL,
    "fork, join": _PROCESS % "fork" + "party.join()",
    "spawn, join": _PROCESS % "spawn" + "party.join()",
    "fork, is_alive": _PROCESS % "fork" + "while party.is_alive()" + _POLL,
    "subprocess, wait": _CHILD + "party.wait()",
    "subprocess, poll": _CHILD + "while party.poll() is None" + _POLL,
}

_HELPER = "def $helper():\n    @code\nthreading.Thread(target=$helper, name='$helper', daemon=True).start()"
_DRAW = "print('\\rWorking', %s, end='', file=sys.stderr, flush=True)"
_HELPERS = {
    "logger thread": _LOGGING + "\nwhile True:\n    time.sleep(0.5)\n    logging.info('load %.2f', os.getloadavg()[0])",
    "spinner thread": "for glyph in itertools.cycle('|/-'):\n    time.sleep(0.1)\n    " + _DRAW % "glyph",
}
_TICKS = {  # (before the parent's polling loop, in it)
    "parent's counter": ("$ticks = 0", "$ticks += 1"),
    "parent's bar": ("began = time.time()", _DRAW % "'[      ] 0% after', round(time.time() - began, 1)"),
}

_ROLES = ["state", "field", "inner", "item", "by", "work", "run", "nap", "thread", "helper", "tries", "ticks"]
_WORDS = {
    "neutral": "data acc box thing value obj ctx store handle apply alpha beta gamma delta node part unit cell",
    "step-like": "step steps epoch iteration count progress processed batch index train advance total seen global_step",
    "misleading": "attempt attempts retry retries wait waited poll polls monitor heartbeat metrics watchdog backoff"
    " keepalive spinner idle failures elapsed reporter ping",
}
_MODULES = (
    "array collections concurrent.futures dataclasses hashlib io itertools logging mmap multiprocessing numpy os queue"
    " random select socket sqlite3 subprocess sys threading time"
)


def healthy(seed):
    return _build(seed, hung=False)


def hung_twin(seed):
    return _build(seed, hung=True)


def _lines(*blocks):
    return "\n".join(block for block in blocks if block)


def _fill(template, **blocks):
    def indented(match):
        return textwrap.indent(blocks[match[2]], match[1])

    return re.sub(rf"(?m)^( *)@({'|'.join(blocks)})$", indented, template)


def _draw(seed):
    """The parts that a healthy program and its twin share."""
    rng = random.Random(f"parts {seed}")
    loop = rng.choice(list(_LOOPS))
    own = _LOOPS[loop].code + _LOOPS[loop].before
    busy = rng.random() < 0.15 and "$period" not in own
    return {
        "loop": loop,
        "state": rng.choice([name for name, state in _STATES.items() if state.value or "$value" not in own]),
        "scope": rng.choice(["local", "local", "global"]),
        "work": rng.choice(["inline", "function", "method"]),
        "guard": rng.choice(["none", "none", *_GUARDS]),
        "pace": "busy" if busy else rng.choice(list(_PACES)),
        "period": rng.choice([0.02, 0.05, 0.1, 0.2, 0.3, 0.5]),
        "output": rng.choice(["silent"] * (3 if busy else 1) + list(_OUTPUTS)),
        "names": rng.choice(list(_WORDS)),
        "host": rng.choice(["module", "module", "main", "main", "main", *_HOSTS]),
    }


def _draw_fault(seed, parts, computes):
    rng = random.Random(f"fault {seed}")
    loop, busy = _LOOPS[parts["loop"]], parts["pace"] == "busy"
    hangs = [name for name in _HANGS if not (busy and name == "reconnects")]
    # Any other loop would still advance, or be an idle service, if only its update were lost.
    if "$value" in loop.code + loop.before:
        hangs += ["never reached"] * 4
        hangs += ["no-op"] * 8 * ("$by" in _STATES[parts["state"]].update and not computes)
        hangs += ["error swallowed"] * 4 * (parts["guard"] != "none" and not (busy and parts["output"] != "silent"))
    bystanders = [*_HELPERS, *(list(_TICKS) * 2 if "@tick" in _HOSTS[parts["host"]] else [])]
    return {"hang": rng.choice(hangs), "bystander": rng.choice(bystanders) if rng.random() < 0.35 else "none"}


def _place_work(parts, code):
    """Returns what defines the work, what calls it, and what the loop's function must declare."""
    rebinds = re.match(r"\$state \+?=", _STATES[parts["state"]].update)
    shared = parts["scope"] == "global"
    declare = "global $state" if shared and rebinds else ""
    if parts["work"] == "inline":
        return "", code, declare
    argument, returns = "" if shared else "$state", rebinds and not shared
    body = _lines(declare, code, "return $state" if returns else "")
    if parts["work"] == "function":
        top, call = f"def $work({argument}):\n    @body", f"$work({argument})"
    else:
        top = f"class Engine:\n    def $work(self{argument and ', $state'}):\n        @body\nengine = Engine()"
        call = f"engine.$work({argument})"
    return _fill(top, body=body), f"$state = {call}" if returns else call, ""


def _build(seed, hung):
    parts = _draw(seed)
    loop, state = _LOOPS[parts["loop"]], _STATES[parts["state"]]
    computes = parts["pace"] == "busy" and (state.grows or loop.finite or parts["output"] != "silent")
    if hung:
        parts |= _draw_fault(seed, parts, computes)
    hang, bystander = parts.get("hang"), parts.get("bystander")
    pace_top, pace = _PACES.get(parts["pace"], ("", ""))
    output_top, output = _OUTPUTS[parts["output"]]

    hang_top, stuck = _HANGS.get(hang, ("", ""))
    stuck = "open('shard.idx').close()" if hang == "error swallowed" else _fill(stuck, pace=pace or "pass")
    skip = ""
    if hang == "never reached":
        hang_top, skip = "warmed_up = False", _fill("if not warmed_up:\n    @skip", skip=_lines(pace, "continue"))
    stride = ("$by = 4 // 8" if hang == "no-op" else "$by = 1") if "$by" in state.update else ""

    work_top, call, declare = _place_work(parts, _lines(stuck, _COMPUTE if computes else "", state.update))
    body = _lines(skip, _fill(_GUARDS[parts["guard"]], call=call), output, "" if "$period" in loop.code else pace)
    start = f"$state = {state.start}"
    local, shared = (start, "") if parts["scope"] == "local" else ("", start)
    job = _lines(local, loop.before, "open('ready.0', 'w').close()", _fill(loop.code, body=body))
    run = "" if parts["host"] == "module" else _fill("def $run():\n    @job", job=_lines(declare, job))

    before, tick = _TICKS.get(bystander, ("", ""))
    helper = _fill(_HELPER, code=_HELPERS[bystander]) if bystander in _HELPERS else ""
    host = _fill(_HOSTS[parts["host"]], job=job, tick=tick)
    main = _lines(_IS_CHILD if _CHILD in host else "", helper, before, host)
    tops = dict.fromkeys([stride, output_top, state.top, shared, loop.top, pace_top, hang_top, work_top, run])
    text = _lines(*tops, _fill("if __name__ == '__main__':\n    @main", main=main))

    words = random.Random(f"names {seed}").sample(pool := _WORDS[parts["names"]].split(), len(pool))
    # A name that the script uses anyway, as in `stop.wait`, gets a suffix, so that each word has one meaning.
    taken = set(re.findall(r"(?<![$\w])\w+", text))
    names = {role: f"{word}_{role}" if word in taken else word for role, word in zip(_ROLES, words, strict=False)}
    text = text.replace("$value", state.value or "'ok'")
    text = string.Template(text).substitute(names, period=parts["period"])
    imports = [f"import {name}" for name in _MODULES.split() if re.search(rf"(?<![\w.]){name}\.", text)]
    source = ast.unparse(ast.parse(_lines(*imports, text))) + "\n"
    return Program(source, f"seed {seed}: " + "; ".join(f"{key}: {value}" for key, value in parts.items()))


_NAMED_BY = {
    ast.Name: "id",
    ast.arg: "arg",
    ast.FunctionDef: "name",
    ast.ClassDef: "name",
    ast.ExceptHandler: "name",
}


def _is_stored(node, kind):
    return isinstance(node, kind) and isinstance(node.ctx, ast.Store)


def _own_names(nodes):
    """What a script defines: as variables, functions or classes, and as attributes."""
    bound = [node for node in nodes if type(node) in _NAMED_BY and not isinstance(getattr(node, "ctx", 0), ast.Load)]
    variables = {getattr(node, _NAMED_BY[type(node)]) for node in bound} - {None}
    attributes = {node.attr for node in nodes if _is_stored(node, ast.Attribute)}
    for member in (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body):
        if isinstance(member, ast.FunctionDef):
            attributes.add(member.name)
        else:
            attributes |= {node.id for node in ast.walk(member) if _is_stored(node, ast.Name)}
    return variables, attributes


def renamed(program, seed):
    """The same script with other names for all that it defines. Dict keys and printed text stay."""
    rng = random.Random(f"rename {seed}")
    tree = ast.parse(program.source)
    nodes = list(ast.walk(tree))
    variables, attributes = _own_names(nodes)
    taken, chosen = set(re.findall(r"\w+", program.source)), {}

    def new(old):
        if old.startswith("__"):
            return old
        while old not in chosen:
            meaningless = "".join(rng.choices("bcdfghjklmqvwxz", k=rng.randint(1, 4)))
            name = rng.choice([meaningless, rng.choice(_WORDS["misleading"].split())])
            if name not in taken:
                taken.add(name)
                chosen[old] = name
        return chosen[old]

    # The walk meets a call before its children, so the name of what is called is still the old one.
    for node in nodes:
        field = _NAMED_BY.get(type(node))
        if field and getattr(node, field) in variables:
            setattr(node, field, new(getattr(node, field)))
        elif isinstance(node, ast.Attribute) and node.attr in attributes:
            node.attr = new(node.attr)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [new(name) for name in node.names]
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "__slots__":
            for slot in node.value.elts:
                slot.value = new(slot.value)
        elif isinstance(node, ast.Call):
            own = getattr(node.func, "id", "") in variables or getattr(node.func, "attr", "") in attributes
            for keyword in node.keywords:
                if own:
                    keyword.arg = new(keyword.arg)
                elif keyword.arg in ("name", "thread_name_prefix"):
                    keyword.value.value = new(keyword.value.value)
    return Program(ast.unparse(tree) + "\n", f"{program.parts}; renamed: {seed}")
