"""Compiled kernels on disk. Whatever goes wrong here costs a compile, and nothing else.

There are no locks. An entry is written under a name of its own and then renamed, and it starts with
a checksum of its key and its contents.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

MOST_BYTES = 256 << 20
# A key's first digit names a folder. Each has its share of the bound, so a write lists only one.
_FOLDERS = "0123456789abcdef"
# Entries, and what a killed writer leaves. No other file is ever removed.
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{32})?")


def _sealed(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).digest() + image


def _entries(folder: Path) -> Iterator[tuple[float, int, Path]]:
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # Another process may have removed it.
                if _OURS.fullmatch(path.name):
                    status = path.stat()
                    yield status.st_mtime, status.st_size, path


@dataclasses.dataclass(frozen=True)
class Cache:
    """Keys are SHA-256 digests, in hexadecimal."""

    folder: Path
    most_bytes: int = MOST_BYTES

    def _path(self, key: str) -> Path:
        return self.folder / key[0] / f"{key}.kernel"

    def read(self, key: str) -> bytes | None:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        image = stored[hashlib.sha256().digest_size :]
        if stored != _sealed(key, image):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return image

    def write(self, key: str, image: bytes) -> None:
        path = self._path(key)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(_sealed(key, image))
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        self._trim(path.parent)

    def _trim(self, folder: Path) -> None:
        """Keeps the entries that were used last."""
        room = self.most_bytes // len(_FOLDERS)
        for _, size, path in sorted(_entries(folder), reverse=True):
            room -= size
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()

    def __str__(self) -> str:
        sizes = [size for name in _FOLDERS for _, size, _ in _entries(self.folder / name)]
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.exists(path))
        writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK)
        return (
            f"{self.folder}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of "
            f"{self.most_bytes >> 20} MiB{'' if writable else ', read-only'}"
        )
