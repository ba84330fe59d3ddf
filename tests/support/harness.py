"""Starts real jobs, runs the real command on them, and ends only what it started."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
import zipfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests/jobs"
HANGDOCTOR = str(Path(sys.executable).with_name("hangdoctor"))
EXIT_CODES = {"progressing": 0, "idle": 0, "hung": 3, "slow": 4, "unknown": 5}
_MARK = "STARTED_BY_TEST"
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
YAMA_SCOPE = int(_YAMA.read_text()) if os.geteuid() and _YAMA.exists() else 0
"""As it applies to this user."""
_WAY_IN_S = 0.1
# The driver in tests/standin/torch gives a new reading every 0.5 to 0.6 s.
_TWO_GPU_READINGS_S = 1.3


def wait_for(condition, what, limit_s=90):
    until = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < until, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE or psutil.Process(pid).num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def members(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


class Lab:
    """A folder, and every process started from it. They are known by a variable, so that orphans are found too."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.mark = uuid.uuid4().hex
        self.env = {
            **os.environ,
            _MARK: self.mark,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.folder / "tmp"),
        }
        self.env["HANGDOCTOR_DEBUG"] = "1"
        if YAMA_SCOPE == 1:
            self.env |= {"PYTHONPATH": str(ROOT / "tests/support/consent"), "TEST_READER": str(os.getpid())}
        (self.folder / "tmp").mkdir()
        self._started = []
        self._network = None

    def use_standin(self, libraries):
        self.env |= {"LD_LIBRARY_PATH": str(libraries), "STANDIN_STATE": str(self.folder / "devices")}

    def own_network(self):
        """The words that start a command in this lab's own network, which has nothing but loopback."""
        if self._network is None:
            script = "ip link set lo up && echo up && exec sleep infinity"
            holder = self.start("unshare", "--net", "sh", "-c", script, stdout=subprocess.PIPE)
            assert holder.stdout.readline() == b"up\n", self.text()
            # While this is open, no other namespace can get its number.
            self._network = os.open(f"/proc/{holder.pid}/ns/net", os.O_RDONLY)
        return ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._network}"]

    def _is_in_own_network(self, pid):
        return self._network is not None and os.path.samestat(os.fstat(self._network), os.stat(f"/proc/{pid}/ns/net"))

    def start(self, *command, env=None, log="job.log", **options):
        with open(self.folder / log, "ab") as output:
            defaults = {
                "stdin": subprocess.PIPE,
                "stdout": output,
                "stderr": output,
                "cwd": self.folder,
                "start_new_session": True,
            }
            process = subprocess.Popen(
                list(map(os.fsdecode, map(_word, command))), env=self.env | (env or {}), **defaults | options
            )
        self._started.append(process)
        return process

    def text(self, name="job.log"):
        try:
            return (self.folder / name).read_text(errors="replace")
        except (FileNotFoundError, ProcessLookupError):  # also of a process's file, as that process ends
            return ""

    def wait_for_text(self, text, name="job.log", count=1):
        wait_for(
            lambda: self.text(name).count(text) >= count, lambda: f"{text!r} in {name}:\n{self.text(name)[-3000:]}"
        )

    def wait_until_ready(self, count=1, still=True):
        wait_for(
            lambda: len(list(self.folder.glob("ready.*"))) >= count, lambda: f"the job:\n{self.text()[-2000:]}", 180
        )
        if still:
            self.wait_until_still()
        else:
            self.wait_until_under_way()

    def _threads(self):
        """Return for each thread whether it runs, and the CPU time that it has used."""
        found = {}
        for pid in self.pids():
            with contextlib.suppress(OSError):
                for task in Path(f"/proc/{pid}/task").iterdir():
                    row = (task / "stat").read_bytes().rpartition(b")")[2].split()
                    found[task.name] = row[0] == b"R", (int(row[11]) + int(row[12])) / os.sysconf("SC_CLK_TCK")
        return found

    def wait_until_still(self):
        def is_still():
            return not any(runs for _ in range(3) for runs, _ in self._threads().values())

        wait_for(is_still, "the job to stop running")

    def wait_until_under_way(self):
        """A job says that it is ready just before its spin or loop. A thread that has run for a while is in it."""
        until = {tid: used_s + _WAY_IN_S for tid, (_, used_s) in self._threads().items()}

        def is_under_way():
            return not any(runs and used_s < until.get(tid, 0) for tid, (runs, used_s) in self._threads().items())

        wait_for(is_under_way, "the job to reach its spin or loop")

    def wait_until_gpus_are_level(self):
        """NVML's readings cover the period that has just ended, so they show a hang only some time after its start."""
        path, first_seen = Path(self.env["STANDIN_STATE"]), {}

        def is_level():
            if (readings := path.read_text()) not in first_seen:
                first_seen.clear()
            return time.monotonic() - first_seen.setdefault(readings, time.monotonic()) > _TWO_GPU_READINGS_S

        wait_for(is_level, lambda: f"level readings:\n{path.read_text()}")

    def scenario(self, name, python=sys.executable, ready=1, still=True, before=(), **options):
        module, function = name.split(".")
        process = self.start(*before, python, JOBS / f"{module}.py", function, **options)
        self.wait_until_ready(ready, still)
        return process

    def script(self, code, *arguments, name="train.py", before=(), still=True, **options):
        """The code calls ready() just before it gets into its state."""
        self.write(code, name)
        process = self.start(*before, sys.executable, name, *arguments, **options)
        self.wait_until_ready(still=still)
        return process

    def program(self, source, python=sys.executable, before=()):
        """A whole script that creates ready.0 itself, and may never stop running."""
        (self.folder / "job.py").write_text(source)
        process = self.start(*before, python, "job.py")
        self.wait_until_ready(still=False)
        return process

    def write(self, code, name="train.py"):
        (self.folder / name).write_text("ready = lambda: open('ready.0', 'w').close()\n" + code)
        return [sys.executable, "-u", name]

    def run(self, *arguments, env=None, before=(), **options):
        command = [*map(_word, before), HANGDOCTOR, *map(_word, arguments)]
        defaults = {"capture_output": True, "text": True, "errors": "replace", "cwd": self.folder, "timeout": 90}
        done = subprocess.run(
            command,
            env=self.env | (env or {}),
            **defaults | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options,
        )
        assert "\nTraceback (most" not in f"\n{done.stderr or ''}", done.stderr
        return done

    def verdict(self, *arguments, **options):
        done = self.run(*arguments, "--json", **options)
        assert done.stdout, done.stderr
        verdict = json.loads(done.stdout)
        assert done.returncode == EXIT_CODES[verdict["state"]]
        return verdict

    def attach(self, process, *arguments, window=1, **options):
        """The tests' stalls are seconds old, so any age will do."""
        pid = getattr(process, "pid", process)
        return self.verdict("attach", pid, "--window", window, "--timeout", 0, *arguments, **options)

    def bundles(self, folder="."):
        return sorted((self.folder / folder).glob("*.zip"))

    def pids(self):
        wanted, found = f"{_MARK}={self.mark}".encode(), []
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                # A zombie leader's own entry is empty.
                task = max(os.listdir(f"/proc/{pid}/task"), key=int, default=pid)
                if wanted in Path(f"/proc/{pid}/task/{task}/environ").read_bytes() or self._is_in_own_network(pid):
                    found.append(pid)
        return found

    def own_processes(self):
        """hangdoctor's, of this test."""
        names = {}
        for pid in self.pids():
            with contextlib.suppress(psutil.Error):
                names[pid] = psutil.Process(pid).name()
        return {pid: name for pid, name in names.items() if name.startswith(("hangdoctor", "py-spy"))}

    def close(self):
        # A process that sets its title overwrites its environment, but stays in its group.
        for process in self._started:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, 9)

        def end_all():
            pids = [*self.pids(), *(each.pid for each in self._started if each.poll() is None)]
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)
            return not pids

        wait_for(end_all, "the test's processes to end", 20)
        if self._network is not None:
            os.close(self._network)
            self._network = None
        for process in self._started:
            for stream in (process.stdin, process.stdout, process.stderr):
                if stream:
                    with contextlib.suppress(OSError):
                        stream.close()


def _word(value):
    return value if isinstance(value, bytes) else str(value)


def build_standin(folder):
    for source, name in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1"), ("nccl.c", "libnccl.so.2")):
        subprocess.run(
            [
                "cc",
                "-O1",
                "-shared",
                "-fPIC",
                "-pthread",
                f"-Wl,-soname,{name}",
                "-o",
                folder / name,
                ROOT / "tests/standin" / source,
            ],
            check=True,
        )
    return folder


def marked_lines(file):
    return [number for number, line in enumerate(Path(file).read_text().splitlines(), 1) if line.endswith("# here")]
