"""Writes a bundle on macOS and Windows, where no job hangs and no child is needed. No file is ever replaced."""

import os

_MOST_NUMBERED_NAMES = 100


def candidates(target: str, default_name: str) -> tuple[str, list[str]]:
    """Return the folder, and the names to try in it. `target` is a file, or a folder that gets a free name."""
    if not os.path.isdir(target):
        return os.path.dirname(target), [os.path.basename(target)]
    return target, [default_name, *(default_name.replace(".zip", f"-{n}.zip") for n in range(2, _MOST_NUMBERED_NAMES))]


def write(data: bytes, target: str, default_name: str) -> str:
    if target.endswith(("/", os.sep)):
        os.makedirs(target, exist_ok=True)
    folder, names = candidates(target, default_name)
    for path in (os.path.normpath(os.path.join(folder, name)) for name in names):
        try:
            file = open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
        except FileExistsError:
            continue
        try:
            with file:
                file.write(data)
        except BaseException:
            os.unlink(path)
            raise
        return path
    raise FileExistsError(0, "a file of that name exists")
