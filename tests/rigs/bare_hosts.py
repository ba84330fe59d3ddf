"""Hosts without hangdoctor, for --via. Each has its own mounts and PIDs, and a job of uid 1000 on a read-only root."""

import os
import shlex
import subprocess
from pathlib import Path

import psutil

from tests.rigs import roots
from tests.support.harness import wait_for

BOOT = """set -e
root=$0.root
mkdir "$root"
mount --bind {root} "$root"
mount -o remount,bind,ro "$root"
mount --bind {jobs} "$root/jobs"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
for folder in tmp dev/shm home/user; do mount -t tmpfs -o noexec,mode=1777 none "$root/$folder"; done
{setup}
exec chroot --userspec=1000:1000 "$root" /bin/env -i {variables} {python} -B /jobs/{job}
"""
HIDE = 'mount -t tmpfs -o mode=755 none "$root/opt"\n'
ENTER = """#!/bin/sh
echo "$1" >>launches
exec nsenter -t {pid} -m -p -r -w -S 1000 -G 1000 /bin/env -i {variables} "$@"
"""


class BareHosts:
    VIA = "./{host}.enter"

    def __init__(self, lab):
        self.lab, self.jobs = lab, {}
        lab.env["XDG_CACHE_HOME"] = str(lab.folder / "cache")

    def start(self, name, python=None, path=None, setup="", installed=False, job="deadlock.py"):
        """`python`, from this machine, is put in /opt/py. It runs the job, and is first on the usual PATH."""
        variables = f"PATH={path or '/opt/py/bin:' + roots.PATH} LD_LIBRARY_PATH=/opt/py/lib"
        if installed:
            setup += f'\nmount --bind {roots.package(self.lab.folder / name)} "$root{roots.PACKAGE}"'
        else:
            setup = HIDE + (_mount(python) if python else "") + setup
        interpreter = f"/opt/py/bin/{os.path.basename(python)}" if python else "/usr/bin/python3"
        words = {"root": roots.root(), "jobs": roots.JOBS, "variables": variables, "python": interpreter}
        script = BOOT.format(setup=setup, job=job, **words)
        unshare = self.lab.start("unshare", "-mpf", "--kill-child", "sh", "-c", script, name, log=f"{name}.log")

        def started():
            assert unshare.poll() is None, self.lab.text(f"{name}.log")
            return next((each for each in psutil.Process(unshare.pid).children() if "python" in each.name()), None)

        self.jobs[name] = process = wait_for(started, f"the job on {name}")
        (self.lab.folder / f"{name}.enter").write_text(ENTER.format(pid=process.pid, variables=variables))
        (self.lab.folder / f"{name}.enter").chmod(0o755)
        return process

    def arguments(self, *names):
        where = "--hosts", ",".join(names), "--match", "/jobs/", "--via", self.VIA
        return ["attach", *where, "--window", 1, "--timeout", 0]

    def left_on(self, name):
        """Every process but the job, and every file in a folder that can be written."""
        job = self.jobs[name].pid
        processes = [each for each in os.listdir(f"/proc/{job}/root/proc") if each.isdecimal() and each != "1"]
        folders = (Path(f"/proc/{job}/root", folder) for folder in ("tmp", "dev/shm", "home/user"))
        return processes + [str(path) for folder in folders for path in folder.iterdir()]


def _mount(python):
    prefix = subprocess.check_output([python, "-c", "import sys; print(sys.base_prefix)"], text=True).strip()
    return f'mkdir "$root/opt/py"\nmount --bind -o ro {shlex.quote(prefix)} "$root/opt/py"\n'
