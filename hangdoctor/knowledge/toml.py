"""Parses TOML on every supported Python, and reads hangdoctor's own TOML files."""

import sys
from typing import Any


def parse(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(text)


def own_file(path: str) -> dict[str, Any]:
    """Return the tables of a file below the package, which is a zip file where the collector was sent to a host."""
    from importlib.resources import files

    return parse(files("hangdoctor").joinpath(path).read_text("utf-8"))


def own_folder(path: str) -> dict[str, dict[str, Any]]:
    """Return the tables of each TOML file in a folder below the package, by the file's name and in that order."""
    from importlib.resources import files

    parsed = {}
    for file in sorted(files("hangdoctor").joinpath(path).iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml") and not file.name.startswith("."):
            try:
                parsed[file.name] = parse(file.read_text("utf-8"))
            except ValueError as error:
                raise ValueError(f"{file}: {error}") from None
    return parsed
