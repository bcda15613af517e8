"""Reading the library's JSON files, each of which names its format and its version."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_Parsed = TypeVar("_Parsed")


class FileFormat(NamedTuple):
    """`called` goes before a path in errors, and `remedy` says how to get such a file."""

    name: str
    version: int
    called: str
    remedy: str

    def dumps(self, indent: int, **fields: Any) -> str:
        document = {"format": self.name, "version": self.version, **fields}
        return json.dumps(document, indent=indent) + "\n"

    def load(self, path: str | os.PathLike[str], parse: Callable[[Any], _Parsed]) -> _Parsed:
        """`parse` of the file's document. Raises ValueError with the file's name and the cause."""
        try:
            return parse(self._document(Path(path).expanduser().read_bytes()))
        except OSError as error:
            cause = f"it cannot be read ({error.strerror}); {self.remedy}"
        except ValueError as error:
            cause = str(error)
        raise ValueError(f"cannot use {self.called} {os.fspath(path)}: {cause}")

    def _document(self, raw: bytes) -> dict[str, Any]:
        if not raw.strip():
            raise ValueError(f"it is empty; {self.remedy}")
        try:
            # Given bytes, json finds the encoding and skips a byte-order mark.
            document = json.loads(raw, object_pairs_hook=_unique_keys)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise ValueError(
                f'it is another kind of file, without "format": "{self.name}"; {self.remedy}'
            )
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f'"version" is {version!r}, but must be a positive integer')
        if version > self.version:
            raise ValueError(
                f"it has version {version}, and this release reads version {self.version}; "
                "upgrade jax_custom_ar"
            )
        return document


def field(entry: Any, name: str, kind: Any = object, where: str = "") -> Any:
    """`entry[name]`, which must be there and be a `kind`. A whole number is also a float."""
    if not isinstance(entry, dict) or name not in entry:
        raise ValueError(f'{where}"{name}" is missing')
    if not isinstance(entry[name], int | float if kind is float else kind):
        raise ValueError(f'{where}"{name}" is {entry[name]!r}, which has the wrong type')
    return entry[name]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found
