"""What is sent to a host, and where its libraries come from."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from hangdoctor.cluster.protocol import Python
from hangdoctor.cluster.shipping import libraries, payload, wheels
from hangdoctor.errors import TargetError


def python(minor=12, flags="", machine="x86_64", glibc=35):
    return Python((3, minor), flags, machine, glibc, "00000d0a")


LIBRARIES = {library.name: library for library in libraries.NEEDED}
MSGSPEC = LIBRARIES["msgspec"]


def imports(path):
    """Wherever they are in the file, unless they are for the type checker alone."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def test_all_that_the_collector_imports_or_reads_is_sent():
    sent = payload.own_files()
    top = sent["hangdoctor/__init__.py"].parents[1]
    available = {*sys.stdlib_module_names, "hangdoctor", *(library.module for library in LIBRARIES.values())}
    for module in {module for name, path in sent.items() if name.endswith(".py") for module in imports(path)}:
        assert module.partition(".")[0] in available
        for name in (f"{module.replace('.', '/')}.py", f"{module.replace('.', '/')}/__init__.py"):
            assert name in sent or not (top / name).exists()
    folders = {path.parent for path in sent.values()} - {top / "hangdoctor", top / "hangdoctor/cluster"}
    data = {path for folder in folders for path in folder.glob("[!.]*") if path.is_file()}
    assert data <= set(sent.values())


@pytest.mark.parametrize("script", ["survey.py", "bootstrap.py"])
def test_the_scripts_stand_alone(script):
    path = Path(payload.__file__).with_name(script)
    others = {module for module in imports(path) if module.partition(".")[0] not in sys.stdlib_module_names}
    assert all(module.startswith("hangdoctor.cluster.collector") for module in others)


@pytest.mark.parametrize(
    ("name", "tag", "there", "fits"),
    [
        ("msgspec", "cp312-cp312-manylinux_2_17_x86_64.manylinux2014_x86_64", python(), True),
        ("msgspec", "cp311-cp311-manylinux2014_x86_64", python(), False),
        ("msgspec", "cp312-cp312-manylinux2014_x86_64", python(machine="aarch64"), False),
        ("msgspec", "cp312-cp312-manylinux_2_28_x86_64", python(glibc=27), False),
        ("msgspec", "cp312-cp312-manylinux2014_x86_64", python(glibc=0), False),
        ("msgspec", "cp312-cp312-musllinux_1_2_x86_64", python(glibc=0), True),
        ("msgspec", "cp312-cp312-musllinux_1_2_x86_64", python(), False),
        ("msgspec", "cp314-cp314-manylinux2014_x86_64", python(14, "t"), False),
        ("msgspec", "cp314-cp314t-manylinux2014_x86_64", python(14, "t"), True),
        ("psutil", "cp36-abi3-manylinux2010_x86_64", python(), True),
        ("psutil", "cp36-abi3-manylinux2010_x86_64", python(14, "t"), False),
        ("psutil", "cp313-abi3-manylinux2010_x86_64", python(), False),
        ("py-spy", "py2.py3-none-manylinux1_x86_64", python(glibc=0), True),
        ("py-spy", "py2.py3-none-manylinux2014_aarch64", python(machine="aarch64", glibc=0), False),
        ("nvidia-ml-py", "py3-none-any", python(14, "t", "aarch64", 0), True),
        ("nvidia-ml-py", "nonsense", python(), False),
    ],
)
def test_which_wheels_fit(name, tag, there, fits):
    assert libraries.tag_fits(tag, there, LIBRARIES[name].platforms(there)) == fits


def test_only_what_would_not_run_there_is_fetched(cache):
    here, asked = python(sys.version_info.minor, machine=os.uname().machine, glibc=99), []
    assert all(libraries.installed_files(library, here) for library in libraries.NEEDED)
    payload.build(python(machine="riscv64"), lambda lacking: asked.extend(lacking) or {})
    assert [library.name for library in asked] == ["msgspec", "psutil", "py-spy"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hangdoctor/wheels"


def wheel(folder, version=MSGSPEC.version):
    path = Path(folder, f"msgspec-{version}-cp312-cp312-manylinux2014_x86_64.whl")
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("msgspec/__init__.py", "msgspec/_core.cpython-312-x86_64-linux-gnu.so", "msgspec/json.pyi"):
            archive.writestr(name, "sound")
    return path


def pip_does(monkeypatch, action):
    monkeypatch.setattr(wheels, "_pip", lambda: ["pip"])
    monkeypatch.setattr(wheels, "_run", lambda command, folder, limit_s: action(folder))


def delivers(folder):
    wheel(folder)


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data.replace(b"sound", b"rusty")])
def test_a_wheel_is_kept_and_a_damaged_one_replaced(cache, monkeypatch, damage):
    pip_does(monkeypatch, delivers)
    files = wheels.fetch([MSGSPEC], python(), 9)
    (kept,) = cache.iterdir()
    assert len(files) == 2 and wheels.read(MSGSPEC, python(), cache) == files
    kept.write_bytes(damage(kept.read_bytes()))
    wheel(cache, "0.0.1")
    (cache / "not-a-wheel.whl").touch()
    assert wheels.read(MSGSPEC, python(), cache) == {} == wheels.read(MSGSPEC, python(13), cache)
    assert wheels.fetch([MSGSPEC], python(), 9) == files == wheels.read(MSGSPEC, python(), cache)


def test_another_run_sees_nothing_of_a_download_until_it_is_whole(cache, monkeypatch):
    def beside_another_run(folder):
        wheel(folder)
        assert wheels.read(MSGSPEC, python(), cache) == {}
        pip_does(monkeypatch, delivers)
        assert wheels.fetch([MSGSPEC], python(), 9)

    pip_does(monkeypatch, beside_another_run)
    assert wheels.fetch([MSGSPEC], python(), 9) and len(list(cache.iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_done_without(cache, monkeypatch):
    cache.parent.touch()
    pip_does(monkeypatch, delivers)
    assert wheels.read(MSGSPEC, python(), cache) == {} and wheels.fetch([MSGSPEC], python(), 9)


def times_out(folder):
    wheel(folder)
    raise subprocess.TimeoutExpired("pip", 9)


@pytest.mark.parametrize(
    ("action", "says"),
    [
        (None, "no pip here"),
        (times_out, "in 9 s"),
        (lambda _: "No such version", "No such"),
        (lambda _: None, "not download"),
    ],
)
def test_a_failed_download_leaves_nothing_and_gives_the_command(cache, monkeypatch, action, says):
    pip_does(monkeypatch, action)
    if action is None:
        monkeypatch.setattr(wheels, "_pip", lambda: None)
    with pytest.raises(TargetError, match=says) as raised:
        wheels.fetch([MSGSPEC], python(), 9)
    assert f"msgspec=={MSGSPEC.version}`" in raised.value.remedy and not list(cache.glob("*"))
