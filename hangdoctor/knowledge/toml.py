"""Parses TOML, and reads hangdoctor's own TOML files."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def parse(text: str) -> dict[str, Any]:
    # tomli 2.5's compiled wheels parse three times as fast as tomllib, and each attach parses 70 files.
    import tomli

    return tomli.loads(text)


def own_file(path: str) -> dict[str, Any]:
    """Return the tables of a file below the package, which is a zip file where the collector was sent to a host."""
    from importlib.resources import files

    return parse(files("hangdoctor").joinpath(path).read_text("utf-8"))


def own_folder(path: str, kind: type[T]) -> list[T]:
    """Return each TOML file in a folder below the package as that type, in the order of their names."""
    from importlib.resources import files

    parsed = []
    for name in sorted(file.name for file in files("hangdoctor").joinpath(path).iterdir()):
        if name.endswith(".toml") and not name.startswith("."):
            try:
                parsed.append(msgspec.convert(own_file(f"{path}/{name}"), kind))
            except (ValueError, msgspec.ValidationError) as error:
                raise ValueError(f"{path}/{name}: {error}") from None
    return parsed
