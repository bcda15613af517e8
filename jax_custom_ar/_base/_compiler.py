"""Compiles the kernels that the handlers ask for: each once, several at a time, through a cache."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from jax_custom_ar._base import _config, _nvrtc
from jax_custom_ar._base._cache import Cache

_CACHE_VERSION = 1
_MOST_THREADS = 16


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass
class _Job:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    image: bytes | None = None


class Compiler:
    """`Compiler` of ffi/host/kernels.h. An architecture is 10 * major + minor.

    Attributes:
      compiled: how many kernels it has compiled, and not found in the cache.
    """

    def __init__(self, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self.compiled = 0
        self._jobs: dict[tuple[str, int], _Job] = {}
        threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        self._pool = ThreadPoolExecutor(threads, "jax_custom_ar compiler")

    @property
    def version(self) -> tuple[int, ...]:
        """Raises `CompilerError` if there is no compiler."""
        return _nvrtc.version()

    @functools.cached_property
    def _headers_digest(self) -> str:
        return _digest(dict(self.headers))

    def __str__(self) -> str:
        return f"NVRTC {'.'.join(map(str, self.version))} with headers {self._headers_digest[:12]}"

    @property
    def cache(self) -> Cache | None:
        folder = _config.cache_folder()
        return Cache(folder) if folder else None

    def options(self, architecture: int) -> Sequence[str]:
        return _nvrtc.options(architecture)

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        return _nvrtc.kernel(source, self.headers, options)[0]

    def key(self, source: str, architecture: int) -> str:
        """In the cache."""
        made_by = self.version, self.options(architecture), self._headers_digest
        return _digest(_CACHE_VERSION, *made_by, source)

    def start(self, source: str, architecture: int) -> None:
        # Once the main thread has ended, a pool takes no more work. `finish` then does it all.
        with contextlib.suppress(RuntimeError):
            self._pool.submit(self.finish, source, architecture)

    def finish(self, source: str, architecture: int) -> bytes:
        job = self._jobs.setdefault((source, architecture), _Job())
        with job.lock:
            if job.image is None:
                job.image = self._cached_or_new(source, architecture)
            return job.image

    def _cached_or_new(self, source: str, architecture: int) -> bytes:
        key, cache = self.key(source, architecture), self.cache
        if cache and (image := cache.read(key)):
            return image
        image = self.compile(source, self.options(architecture))
        self.compiled += 1
        if cache:
            cache.write(key, image)
        return image
