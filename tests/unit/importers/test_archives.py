"""Archives give the verdict of the files in them, within the same limits."""

import contextlib
import gzip
import io
import random
import tarfile
import zipfile

import msgspec
import pytest

import hangdoctor
from hangdoctor.importers import files
from tests.support import recordings
from tests.support.pastes import REPORTS, zipped
from tests.support.thorough import sampled

BUNDLE = recordings.SAMPLES / "standin-nccl-one-rank-validates.zip"
DUMPS = {name: text.encode() for name, text in REPORTS["py-spy, different calls"][0].items()}


def as_zip(members):
    return zipped({name: [data] for name, data in members.items()})


def as_tar(members, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as archive:
        link = tarfile.TarInfo("rank9.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(link)
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def as_tar_gz(members):
    return gzip.compress(as_tar(members), 1)


def as_macos_zips(members):
    forks = {f"__MACOSX/hang/._{name}": b"\0\5\26\7" for name in members}
    return as_zip({"hang/": b"", "hang/.DS_Store": b"\0\0\0\1"} | {f"hang/{k}": v for k, v in members.items()} | forks)


PACKERS = {
    "zip": as_zip,
    "tar": as_tar,
    "GNU tar": lambda members: as_tar({f"./{name}": data for name, data in members.items()}, tarfile.GNU_FORMAT),
    "tar.gz": as_tar_gz,
    "macOS": as_macos_zips,
    "PowerShell": lambda members: as_zip({f"hang\\{name}": data for name, data in members.items()}),
    "gzipped members": lambda members: as_tar({f"{name}.gz": gzip.compress(data) for name, data in members.items()}),
    "nested": lambda members: as_tar_gz({"node/inner.zip": as_zip(members)}),
    "paths that lead out": lambda members: as_tar({f"../../{name}": data for name, data in members.items()}),
}


def gist(folder, data):
    (folder / "given").write_bytes(data)
    return recordings.gist(hangdoctor.load(folder / "given"))


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("name", ["py-spy, different calls", "NCCL timeouts", "ps"])
def test_dumps_and_logs(tmp_path, packer, name):
    members = {file: text.encode() for file, text in REPORTS[name][0].items()}
    for file, data in members.items():
        (tmp_path / file).write_bytes(data)
    clean = recordings.gist(hangdoctor.load(tmp_path))
    assert gist(tmp_path, PACKERS[packer](members)) == clean and clean["culprit"]["rank"]
    assert {path.name for path in tmp_path.iterdir()} == {*members, "given"}


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("is_unpacked", [False, True])
def test_a_bundle(tmp_path, packer, is_unpacked):
    with zipfile.ZipFile(BUNDLE) as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()}
    data = PACKERS[packer](members if is_unpacked else {"bundle.zip": BUNDLE.read_bytes()})
    assert gist(tmp_path, data) == recordings.gist_of(BUNDLE.name)
    assert not hangdoctor.load(tmp_path / "given").inputs


def test_a_capture_that_was_indented(tmp_path):
    with zipfile.ZipFile(BUNDLE) as bundle:
        assert gist(tmp_path, msgspec.json.format(bundle.read("capture.json"))) == recordings.gist_of(BUNDLE.name)


def test_folders_in_an_archive_give_ranks(tmp_path):
    members = {f"logs/attempt_0/{rank}/stderr.log": data for rank, data in enumerate(DUMPS.values())}
    assert gist(tmp_path, as_tar_gz(members))["culprit"]["rank"] == 2


def test_a_checkpoint_in_a_folder_is_not_opened(tmp_path):
    for name, data in (DUMPS | {"model.pt": as_zip({"rank7/data": DUMPS["rank2.txt"]})}).items():
        (tmp_path / name).write_bytes(data)
    assert [given.name for given in hangdoctor.load(tmp_path).inputs if given.read] == list(DUMPS)


def with_field(data, offset, value):
    """In each entry of a zip file's directory."""
    head, *entries = data.split(b"PK\1\2")
    return b"PK\1\2".join([head, *(entry[: offset - 4] + bytes([value]) + entry[offset - 3 :] for entry in entries)])


def nested(data, depth):
    return nested(as_zip({"inner.zip": data}), depth - 1) if depth else data


LINE = b"step 1\n" * 1000
BAD = {
    "cut zip": (lambda: as_zip(DUMPS)[:-30], "cut short"),
    "wrong checksum": (lambda: with_field(as_zip(DUMPS), 16, 0), "damaged"),
    "cut tar.gz": (lambda: as_tar_gz(DUMPS)[:-30], "cut short"),
    "tar cut in a member": (lambda: as_tar(DUMPS)[:1100], "cut short"),
    "tar cut between members": (lambda: as_tar(DUMPS)[:1536], "cut short"),
    "encrypted": (lambda: with_field(as_zip(DUMPS), 8, 1), "encrypted"),
    "bzip2 in a zip": (lambda: with_field(as_zip(DUMPS), 10, zipfile.ZIP_BZIP2), "kind of compression"),
    "empty": (lambda: as_zip({}), "no files"),
    "too deep": (lambda: nested(as_zip(DUMPS), 3), "nested too deep"),
    "a large member": (lambda: as_zip({"a.log": LINE * 10}), "a.log is larger than"),
    "a large member of a tar": (lambda: as_tar_gz({"a.log": LINE * 10}), "a.log is larger than"),
    "large in all": (lambda: as_zip({f"{n}.log": LINE * 5 for n in range(9)}), "The input up to .* is larger than"),
    "large in what is skipped": (
        lambda: as_zip({f"{n}.tgz": as_tar_gz({".hidden": LINE * 5}) for n in range(9)}),
        "The input up to .* is larger than",
    ),
    "too many": (lambda: as_zip({f"{n}.zip": as_zip(DUMPS) for n in range(15)}), "more than 50 files"),
}


@pytest.mark.parametrize("name", BAD)
def test_archives_that_cannot_be_read(tmp_path, monkeypatch, name):
    for limit, value in {"MOST_FILE_BYTES": 50_000, "MOST_TOTAL_BYTES": 200_000, "MOST_FILES": 50}.items():
        monkeypatch.setattr(files, limit, value)
    make, says = BAD[name]
    with pytest.raises(hangdoctor.HangdoctorError, match=says):
        gist(tmp_path, make())


@pytest.mark.parametrize("packer", ["zip", "tar", "nested"])
def test_damage_anywhere_gives_a_verdict_or_a_message(tmp_path, packer):
    chance, whole = random.Random(0), PACKERS[packer](DUMPS)
    for _ in sampled(range(100), 5):
        data = bytearray(whole)
        data[chance.randrange(min(len(data), 4000))] = chance.randrange(256)
        with contextlib.suppress(hangdoctor.HangdoctorError):
            assert gist(tmp_path, data)["state"] == "unknown"
