"""hangdoctor's own data files. They lie in a folder, or in an archive where the collector was sent to a host."""

import zipimport
from pathlib import Path

ARCHIVE = __spec__.loader if isinstance(__spec__.loader, zipimport.zipimporter) else None


def read_text(path: Path) -> str:
    return (ARCHIVE.get_data(str(path)) if ARCHIVE else path.read_bytes()).decode()


def toml_files(folder: Path) -> list[Path]:
    if not ARCHIVE:
        return sorted(folder.glob("[!.]*.toml"))
    import zipfile

    with zipfile.ZipFile(ARCHIVE.archive) as archive:
        paths = (Path(ARCHIVE.archive, name) for name in archive.namelist() if name.endswith(".toml"))
        return sorted(path for path in paths if path.parent == folder)
