"""TOML on every supported Python."""

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def parse(text: str) -> dict[str, Any]:
    return tomllib.loads(text)


def beside(module_file: str, name: str) -> dict[str, Any]:
    return parse(Path(module_file).with_name(name).read_text(encoding="utf-8"))
