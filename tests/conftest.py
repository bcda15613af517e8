"""The ways to run ranks, as pytest options. `python -m tests.run` goes through all of them.

A test runs in every way if it uses the `ranks` fixture or has a `needs` marker, and otherwise in
the default way alone. Its world is its parameter `world`, or `needs(world=...)`, or else 4 if it
uses `ranks`; it is deselected in a way with fewer ranks.
"""

import collections
import json
import math
import os
import zlib

# XLA's CPU collectives deadlock when devices outnumber the threads in its pool.
os.environ.setdefault("PJRT_NPROC", "32")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from jax._src import compiler

pytest.register_assert_rewrite("tests.support.ways", "tests.support.oracle", "tests.support.cases")

from tests import (  # noqa: E402
    launch,
    many_devices,
)
from tests.support import ways  # noqa: E402

RANKS = ("devices", "vmap", "processes")
KERNELS = ("plain", "emulated", "cuda")
MARKERS = (
    "needs(kernels=, ranks=, collectives=False, world=): deselect in ways that lack any of these; "
    "kernels and ranks take a name or several, and collectives means XLA's own",
    "exhaustive: one of many cases; runs under vmap and in the default way only, in shares",
    "sanitize: part of the compact set that runs under compute-sanitizer",
    "download: fetches a model, which a machine with a GPU need not be able to",
)
# After one of these a CUDA context is dead, and every later test would fail.
_FATAL = ("illegal", "launch_failed", "launch failure", "misaligned", "did not join connect")

# `--quick` keeps all of the cheap tests, none of the slow ones, and a share of each other file's.
_CHEAP = (
    "tests/call/test_arguments.py",
    "tests/planner/test_plan.py",
    "tests/planner/test_topology.py",
    "tests/planner/test_tuning.py",
    "tests/project/test_docs.py",
    "tests/project/test_imports.py",
    "tests/rules/test_lowering.py",
)
_SLOW = (
    "tests/benchmarks/",
    "tests/call/test_properties.py",
    "tests/cli/test_certify.py",
    "tests/cli/test_cli_kernels.py",
    "tests/cli/test_cli_timing.py",
    "tests/ffi/test_binary.py",
    "tests/ffi/test_cache.py::test_many_processes",
    "tests/ffi/test_host.py",
    "tests/ffi/test_models.py",
    "tests/ffi/test_soak.py",
    "tests/project/test_docs.py::test_the_examples_run_in_order",
    "tests/project/test_example_model.py",
    "tests/rules/test_stored_programs.py",
)
# Of the exhaustive cases. Plain JAX takes its share from one end, and the emulator from the other.
_EXHAUSTIVE_SHARE = {"plain": 1 / 3, "emulated": 2 / 3, "cuda": 1}
_QUICK_SHARE = {"plain": 1 / 16, "emulated": 1 / 6, "cuda": 1 / 6}

# With plain kernels these tests' programs never call back into the library while they compile, so
# a program's text decides its executable, and one compiled earlier is as good as a new one.
_CACHED = ("tests/call/", "tests/rules/test_autodiff.py")
_CACHE = launch.ROOT / "build/compiled-tests"
_LEAST_CACHED_TIME = "jax_persistent_cache_min_compile_time_secs"

_WAY = pytest.StashKey[ways.Way]()
_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    group = parser.getgroup("ways to run ranks")
    group.addoption("--ranks", choices=RANKS, default="devices", help="what a rank is")
    group.addoption(
        "--kernels",
        choices=KERNELS,
        default="plain",
        help="plain JAX on CPUs, the kernels compiled for the host, or the kernels on a GPU",
    )
    group.addoption("--quick", action="store_true", help="run a fixed sample of the tests")
    group.addoption("--exhaustive", action="store_true", help="run every case without a GPU too")
    group.addoption("--no-skips", action="store_true", help="fail any test that is skipped")
    group.addoption("--outcomes", metavar="FILE", help="append a JSON line as tests start and end")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    # A test that means to fall back says so with `pytest.warns`. In pyproject.toml this would
    # import JAX before the variables above are set.
    config.addinivalue_line("filterwarnings", "error::jax_custom_ar.FallbackWarning")
    way = config.stash[_WAY] = ways.Way(config.option.ranks, config.option.kernels)
    platforms = "cpu"
    if way.kernels == "cuda":
        platforms = "cuda" if way.ranks == "processes" else "cuda,cpu"
    os.environ["JAX_PLATFORMS"] = platforms
    jax.config.update("jax_platforms", platforms)
    if way.kernels == "plain":
        jax.config.update("jax_compilation_cache_dir", str(_CACHE))
        jax.config.update(_LEAST_CACHED_TIME, math.inf)
    if way.ranks == "processes":
        if launch.PROCESS_VARIABLE not in os.environ:
            raise pytest.UsageError("start processes with python -m tests.launch --processes N")
        launch.join()
    if way.kernels == "emulated":
        from tests import emulator

        emulator.install()
    if config.option.outcomes and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Outcomes(config.option.outcomes))


def _allows(way, world=1, kernels=KERNELS, ranks=RANKS, collectives=False):
    kernels, ranks = ({names} if isinstance(names, str) else {*names} for names in (kernels, ranks))
    if unknown := (kernels - {*KERNELS}) | (ranks - {*RANKS}):
        raise pytest.UsageError(f"needs names {unknown}; use any of {KERNELS} and {RANKS}")
    fits = way.kernels in kernels and way.ranks in ranks and way.holds(world)
    return fits and (way.has_collectives or not collectives)


def _selected(item, way):
    needs = [marker.kwargs for marker in item.iter_markers("needs")]
    uses_ranks = "ranks" in getattr(item, "fixturenames", ())
    if not needs and not uses_ranks:
        return way.is_default
    if item.get_closest_marker("download") and way.kernels == "cuda":
        return False
    if item.get_closest_marker("exhaustive") and not (way.is_default or way.ranks == "vmap"):
        return False
    if not any("world" in need for need in needs):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        needs.append({"world": parameters.get("world", 4 if uses_ranks else 1)})
    return all(_allows(way, **need) for need in needs)


def _check_gpus(way):
    """Without these, tests would be deselected or run as plain JAX, and the way would pass."""
    devices, wanted = jax.devices(), int(os.environ.get(many_devices.VARIABLE, 0))
    if devices[0].platform != "gpu":
        raise pytest.UsageError(f"--kernels is cuda, but JAX's devices are {devices}")
    if wanted not in (0, len(devices)):
        raise pytest.UsageError(
            f"the libcuda fixture shows {wanted} devices, but JAX has {devices}"
        )
    if way.ranks != "vmap" and len(devices) == 1:
        raise pytest.UsageError("JAX has one GPU; use --ranks vmap, or python -m tests.launch")


def _sample(items, separator, share_of, reverse=False):
    """A share of each group of names. It goes by hash, so that a new test changes little of it."""
    groups = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode()), reverse=reverse):
        groups[item.nodeid.partition(separator)[0]].append(item)
    shares = (own[: math.ceil(share_of(name) * len(own))] for name, own in groups.items())
    return set().union(*shares)


def _is_one_of_many(item, way):
    """The tests of calls are whole in one way for each kind of kernels."""
    repeats = not way.is_default and (way.kernels, way.ranks) != ("emulated", "vmap")
    return item.get_closest_marker("exhaustive") or (
        repeats and item.nodeid.startswith("tests/call/")
    )


def _quick(items, way):
    fast = (
        i for i in items if not (i.nodeid.startswith(_SLOW) or i.get_closest_marker("download"))
    )
    return _sample(fast, "::", lambda file: 1 if file in _CHEAP else _QUICK_SHARE[way.kernels])


def pytest_collection_modifyitems(config, items):
    way = config.stash[_WAY]
    if way.kernels == "cuda":
        _check_gpus(way)
    chosen = {item for item in items if _selected(item, way)}
    if not config.option.exhaustive:
        many = {item for item in chosen if _is_one_of_many(item, way)}
        share = _EXHAUSTIVE_SHARE[way.kernels]
        chosen -= many - _sample(many, "[", lambda _: share, reverse=way.kernels != "plain")
    if config.option.quick:
        chosen = _quick(chosen, way)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_runtest_setup(item):
    if item.config.stash[_WAY].kernels == "plain":
        jax.config.update(_LEAST_CACHED_TIME, 0.02 if item.nodeid.startswith(_CACHED) else math.inf)


@pytest.fixture(scope="session")
def way(pytestconfig):
    return pytestconfig.stash[_WAY]


@pytest.fixture(autouse=True)
def _quicker_code_generator(request, monkeypatch):
    """JAX 0.10 also has an older one for CPUs. Tests of plain arithmetic keep the one users get."""
    kernels = request.config.stash[_WAY].kernels
    is_arithmetic = kernels == "plain" and request.node.nodeid.startswith(_CACHED)
    if kernels == "cuda" or is_arithmetic or jax.__version_info__ >= (0, 11):
        return
    usual = compiler.get_compile_options

    def quicker(*arguments, **keywords):
        options = usual(*arguments, **keywords)
        options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
        return options

    monkeypatch.setattr(compiler, "get_compile_options", quicker)


@pytest.fixture(scope="session")
def pool(way):
    return ways.Pool(way)


@pytest.fixture(autouse=True)
def _no_inherited_connections(request):
    """Calls and reports plan for whichever connection is open, with its tuning table and limits."""
    if "pool" not in request.fixturenames:
        ways.disconnect_all()


@pytest.fixture
def ranks(pool, request):
    """`ranks(world, **connect_options)` gives connected `ways.Ranks`."""
    yield pool.ranks
    pool.tidy(request.node.stash.get(_FAILED, False))
    if pool.agree(request.session.shouldfail) and not request.session.shouldfail:
        request.session.shouldfail = "another process has stopped"


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    try:
        return (yield)
    except ways.SatOut:
        return True


def _forbid_skip(config, report):
    if report.skipped and config.option.no_skips and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = _forbid_skip(item.config, (yield))
    if report.failed:
        item.stash[_FAILED] = True
        error = str(call.excinfo.value).lower() if call.excinfo else ""
        stuck = call.duration >= ways.TIMEOUT or any(word in error for word in _FATAL)
        if stuck and item.config.stash[_WAY].kernels != "plain":
            item.session.shouldfail = f"later tests would fail or wait as {item.name} did"
    return report


class Outcomes:
    """Writes as it goes, so that a run that crashes or is killed still names its last test."""

    def __init__(self, path):
        self._path = path

    def _write(self, test, outcome, message=""):
        line = {"process": os.getpid(), "test": test, "outcome": outcome, "message": message}
        with open(self._path, "a") as file:
            file.write(json.dumps(line) + "\n")

    def _write_failure(self, report):
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message[:1500] if crash else report.longreprtext[-1500:]
        self._write(report.nodeid, "failed", message)

    def pytest_runtest_logstart(self, nodeid):
        self._write(nodeid, "started")

    def pytest_collectreport(self, report):
        if report.failed:
            self._write_failure(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._write_failure(report)
        elif report.skipped or report.when == "call":
            self._write(report.nodeid, report.outcome)
