"""TOML on every supported Python."""

import marshal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from hangdoctor.knowledge import package_files


def parse(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(text)


class _CachingLoader(SourceFileLoader):
    """Has Python keep the parsed file in __pycache__, as it would a module: one whose only constant is the tables."""

    def source_to_code(self, data: Any, path: Any, *_: Any, **__: Any) -> CodeType:  # type: ignore[override]
        return compile(repr(marshal.dumps(parse(data.decode()))), path, "eval")


def own_file(path: Path) -> dict[str, Any]:
    """One of hangdoctor's, and never a user's."""
    if package_files.ARCHIVE:
        return parse(package_files.read_text(path))
    code = _CachingLoader(path.stem, str(path)).get_code(path.stem)
    assert code
    tables: dict[str, Any] = marshal.loads(code.co_consts[0])
    return tables


def beside(module_file: str, name: str) -> dict[str, Any]:
    return own_file(Path(module_file).with_name(name))
