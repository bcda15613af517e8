"""The cache of kernels: whatever state it is in, the result is a right kernel."""

import errno
import hashlib
import os
import pathlib
import subprocess
import sys
import threading

import pytest

from jax_custom_ar._base import _cache, _config
from jax_custom_ar._base._cache import Cache
from jax_custom_ar._base._compiler import Compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux only")
VARIABLE = "JAX_CUSTOM_AR_CACHE"


class Echo(Compiler):
    """Its image says all that went into it."""

    version = (13, 0, 88)

    def __init__(self, header="a header", **changes):
        super().__init__({"one.h": header})
        vars(self).update(changes)

    def options(self, architecture):
        return (f"sm_{architecture}",)

    def compile(self, source, options):
        return repr((source, options, self.headers, self.version)).encode()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def compiles(compiler, source="source", architecture=90):
    """How many compiles it took, once the image is known to be right."""
    wanted = compiler.compile(source, compiler.options(architecture))
    assert compiler.finish(source, architecture) == wanted
    return compiler.compiled


def key_of(number):
    return hashlib.sha256(bytes([number % 256, number // 256])).hexdigest()


def test_a_second_process_compiles_nothing(folder):
    assert [compiles(Echo()), compiles(Echo())] == [1, 0]


def test_all_that_affects_the_code_is_in_the_key(folder):
    compiles(Echo())
    assert compiles(Echo(), source="other") == compiles(Echo(), architecture=100) == 1
    assert compiles(Echo("another header")) == compiles(Echo(version=(13, 0, 89))) == 1
    assert compiles(Echo(options=lambda _: ("sm_90", "-O0"))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: bytes(len(data)),
        lambda data: data[:-3] + b"x" + data[-2:],
        lambda data: data + b"\n",
    ],
)
def test_a_damaged_entry_is_compiled_again_and_mended(folder, damage):
    compiles(Echo())
    (entry,) = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(Echo()), compiles(Echo())] == [1, 0]


def test_an_entry_under_anothers_name_is_not_taken(folder):
    compiles(Echo(), "first")
    (first,) = files(folder)
    compiles(Echo(), "second")
    (second,) = {*files(folder)} - {first}
    second.write_bytes(first.read_bytes())
    assert compiles(Echo(), "second") == 1


def test_a_folder_that_cannot_be_made_costs_a_compile(folder):
    folder.write_text("a file")
    assert [compiles(Echo()), compiles(Echo())] == [1, 1]
    assert folder.read_text() == "a file" and "read-only" in str(Cache(folder))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_a_full_or_read_only_disk_serves_what_it_has_and_keeps_no_scraps(
    folder, monkeypatch, number
):
    compiles(Echo())
    before = files(folder)

    def fail(path, *_):
        pathlib.Path(path).open("ab").close()
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pathlib.Path, "write_bytes", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert [compiles(Echo()), compiles(Echo(), "new")] == [0, 1]
    assert files(folder) == before


def test_it_keeps_within_its_bound_the_entries_used_last_and_others_files(folder):
    cache, keys = Cache(folder, most_bytes=16 * 3500), [*map(key_of, range(400))]
    theirs = folder / keys[0][0] / "notes.kernel"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(bytes(10_000))
    left_behind = theirs.with_name(f"{keys[0]}.kernel.{'0' * 32}")
    left_behind.write_bytes(bytes(1000))
    os.utime(left_behind, (0, 0))
    for time, key in enumerate(keys, 1):
        cache.write(key, bytes(1000))
        os.utime(folder / key[0] / f"{key}.kernel", (time, time))
        assert cache.read(keys[0])
    assert cache.read(keys[-1]) and not cache.read(keys[1])
    assert theirs.exists() and not left_behind.exists()
    assert sum(path.stat().st_size for path in files(folder) if path != theirs) <= cache.most_bytes


WRITER = """
import hashlib, pathlib, random, runpy, sys
cache = runpy.run_path(sys.argv[1])["Cache"](pathlib.Path(sys.argv[2]), 16 * 50_000)
random.seed(sys.argv[3])
sys.stdin.read()
hits = 0
for _ in range(60):
    key = "a" + hashlib.sha256(bytes([random.randrange(6)])).hexdigest()[1:]
    found, image = cache.read(key), key.encode() * 200
    assert found in (None, image)
    hits += found is not None
    cache.write(key, image)
print(hits)
"""


def test_many_processes_share_it(folder):
    command = [sys.executable, "-S", "-c", WRITER, _cache.__file__, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([*command, str(seed)], **pipes) for seed in range(64)]
    for writer in writers:
        writer.stdin.close()
    hits = [int(writer.stdout.read()) for writer in writers]
    assert not any(writer.wait() for writer in writers) and sum(hits) > 0
    assert all(path.suffix == ".kernel" for path in files(folder))
    assert sum(path.stat().st_size for path in files(folder)) <= 50_000


def test_kernels_compile_side_by_side_and_each_once(folder):
    together = threading.Barrier(2, timeout=30)

    class Waiting(Echo):
        def compile(self, source, options):
            together.wait()
            return source.encode()

    compiler = Waiting()
    compiler.start("first", 90)
    compiler.start("first", 90)
    assert [compiler.finish(s, 90) for s in ("second", "first", "second")] == [
        b"second",
        b"first",
        b"second",
    ]
    assert compiler.compiled == 2


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ("", "/xdg/jax_custom_ar"),
        (" /Data/K ", "/Data/K"),
        ("~/k", "/someone/k"),
        ("OFF", None),
        ("0", None),
    ],
)
def test_where_it_is(monkeypatch, value, wanted):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("HOME", "/someone")
    monkeypatch.setenv(VARIABLE, value)
    assert _config.cache_folder() == (wanted and pathlib.Path(wanted))
