"""The steps of `certify`, as its worker runs them. Each connects afresh."""

import argparse
import dataclasses
import itertools
import json
import os
import pathlib
import random
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import numpy as np

import jax_custom_ar as car
from jax_custom_ar._base import _config, _native, _nvrtc
from jax_custom_ar._cli import bench, tune
from jax_custom_ar._measure import comparison, machine, other_calls, overlap, soak, sweep
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import QUANTS, Workload, WrongResult
from jax_custom_ar._peers._discovery import link_matrix
from jax_custom_ar._peers._setup import PROOF_FAILED
from jax_custom_ar._planner._exchanges import EXCHANGES, NAMED, PIPELINES

# `psum` is first, since the others are held against it if it works.
_EXCHANGES = sorted((exchange.id for exchange in NAMED), key=lambda name: name != "psum")
NAMES = ["connect", *_EXCHANGES, "auto", "deterministic", "other_calls", "overlap"]
NAMES += ["soak", "bench", "tune"]

# Each is a pattern and its options. The shapes are decode, a ragged batch and prefill.
_PATTERNS: list[tuple[str, dict[str, Any]]] = [
    *((pattern, {}) for pattern in QUANTS),
    ("fp8", {"keep_norm": True, "shard_residual": True}),
    ("norm", {"sandwich": True, "float32_residual": True}),
    ("norm", {"source": "expert_sum"}),
    ("norm", {"source": "expert_gather"}),
    ("norm", {"dtype": "float16"}),
    ("sum", {"dtype": "float32"}),
]
_DECODE, _RAGGED, _PREFILL = (1, 4096), (37, 2880), (2048, 8192)
_SOAK_CALLS, _QUICK_SOAK_CALLS = 200_000, 2_000


@dataclasses.dataclass(frozen=True)
class Order:
    """A step to run, and those that have passed."""

    name: str
    world: int | None
    quick: bool
    passed: tuple[str, ...]

    @property
    def ranks(self) -> Ranks:
        return Ranks.choose(self.world)

    @property
    def exchanges(self) -> list[str]:
        return [name for name in _EXCHANGES if name in self.passed]


@dataclasses.dataclass(frozen=True)
class Answer:
    """`fields` are the certificate's."""

    outcome: str
    detail: str
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)


def _needs_multicast(exchanges: list[str]) -> bool:
    return any(EXCHANGES[name].needs == "multicast" for name in exchanges if name in EXCHANGES)


def _settings() -> list[str]:
    """Of NCCL's variables, which often name hosts and networks, only numbers are shown."""
    return [
        f"{name}={value if value.isdecimal() or not name.startswith('NCCL') else '...'}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("JAX_CUSTOM_AR_", "XLA_", "NCCL_"))
    ]


def _cuda_version() -> int | None:
    """The compiler's, as 1000 * major + 10 * minor."""
    if _native.module is None:
        return None
    try:
        major, minor, *_ = _native.compiler.version
    except _nvrtc.CompilerError:
        return None
    return 1000 * major + 10 * minor


def _connect(order: Order) -> Answer:
    ranks, facts = order.ranks, machine.describe()
    facts["cuda"] = _cuda_version()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", car.FallbackWarning)
        connection = ranks.connect()
    with connection:
        facts |= {"world": ranks.world, "mode": ranks.mode, "link": connection.topology.link}
        facts["shared_gpu"] = ranks.share_a_gpu(connection)
        fallbacks = [str(w.message) for w in caught if w.category is car.FallbackWarning]
        works = connection.epochs() and not fallbacks
        lines = [f"{'' if works else 'no kernel can run on '}{ranks}: {connection.topology.reason}"]
        lines += fallbacks + _settings() + [link_matrix(connection.gpus)] * bool(connection.gpus)
    return Answer("passed" if works else "failed", "\n".join(lines), {"machine": facts})


def _workloads(world: int, quick: bool, shards: bool) -> list[Workload]:
    shapes = [_RAGGED] if quick else [_DECODE, _RAGGED]
    cases = [(*pattern, shape) for pattern in _PATTERNS for shape in shapes]
    if quick:
        cases = [("sum", {}, _DECODE), *cases[3::3]]
    else:
        cases += [(*pattern, _PREFILL) for pattern in _PATTERNS if "source" not in pattern[1]][::2]
    works = [Workload(pattern, world, *shape, **options) for pattern, options, shape in cases]
    return [work for work in works if shards or not work.shard_residual]


def _check(order: Order) -> Answer:
    """Every pattern by one exchange, or by a strategy that chooses one."""
    ranks, exchange = order.ranks, EXCHANGES.get(order.name)
    with ranks.connect(multicast=_needs_multicast([order.name])) as connection:
        topology, strategy = connection.topology, order.name
        if exchange:
            if why := sweep.obstacle(ranks, connection, exchange.id):
                return Answer("failed" if PROOF_FAILED in why else "unavailable", why)
            topology, strategy = sweep.favouring(exchange.id, topology), exchange.strategy
        works = _workloads(ranks.world, order.quick, not exchange or exchange.shards_residual)
        psum_on = ranks if "psum" in (order.name, *order.passed) else Ranks(ranks.world)
        before = connection.epochs()
        with car.declare_topology(topology):
            problems = comparison.compare(ranks, works, strategy, strategy == "fp8_wire", psum_on)
        connection.check()
        launches = min(count - before[rank] for rank, count in connection.epochs().items())
    if exchange and exchange.ours and launches < len(works):
        problems.append(f"our kernels ran {launches} times in {len(works)} calls")
    if problems:
        return Answer("failed", "\n".join(problems))
    where = "" if psum_on is ranks else " under vmap"
    return Answer("passed", f"{len(works)} cases agree with NumPy, psum{where} and the other ranks")


def _other_calls(order: Order) -> Answer:
    ranks, problems = order.ranks, []
    if not {"one_shot", "two_shot"} <= {*order.passed}:
        return Answer("unavailable", "one_shot and two_shot have not both passed")
    shapes = [(3 * ranks.world, 2880)] + [(64 * ranks.world, 8192)] * (not order.quick)
    with ranks.connect() as connection:
        before = connection.epochs()
        for shape, (name, pair) in itertools.product(shapes, other_calls.PAIRS.items()):
            arrays = other_calls.inputs(ranks.world, *shape, pair.reads)
            try:
                other_calls.check(ranks, partial(pair.ours, strategy="two_shot"), pair.xla, arrays)
            except WrongResult as error:
                problems.append(f"{name} of {shape}: {error}")
        connection.check()
        launches = min(count - before[rank] for rank, count in connection.epochs().items())
    if launches < (calls := len(shapes) * len(other_calls.PAIRS)):
        problems.append(f"our kernels ran {launches} times in {calls} calls")
    detail = "\n".join(problems) or f"{calls} cases agree with lax under vmap"
    return Answer("failed" if problems else "passed", detail)


def _overlap(order: Order) -> Answer:
    ranks = order.ranks
    if ranks.mesh is None or not {"two_shot", "pipelined"} <= {*order.passed}:
        return Answer("unavailable", "it needs a device for each rank, and both two-shots to pass")
    rows, columns, rounds = (32, 256, 1) if order.quick else (8192, 8192, 7)
    with ranks.connect() as connection:
        try:
            times = overlap.layer_us(ranks, rows, columns, rounds, "psum" in order.passed)
        except WrongResult as error:
            connection.check()
            return Answer("failed", str(error))
    listed = ", ".join(f"{us:,.0f} µs {name}" for name, us in times.items())
    return Answer("passed", f"a layer of {rows:,} x {columns:,} takes {listed}")


def _soak(order: Order) -> Answer:
    ranks, rng = order.ranks, random.Random(0)
    ours = [EXCHANGES[name] for name in order.exchanges if EXCHANGES[name].ours]
    routes = [(exchange.strategy, False) for exchange in ours]
    routes += [(exchange.strategy, True) for exchange in ours if exchange.shards_residual]
    if not routes:
        return Answer("unavailable", "no kernel has passed")
    rounds, repeats = (2, 4) if order.quick else (4, 8)
    most_elements = 1 << (14 if order.quick else 18)
    programs = []
    for _ in range(1 if order.quick else 4):
        mix = rng.sample(routes, len(routes))
        draws = [soak.Draw.random(rng, *route, most_elements) for route in mix]
        draws += soak.Draw.overlapping(rng, most_elements) if ("one_shot", False) in routes else []
        program = soak.program_of(draws, rounds, repeats)
        programs.append(jax.jit(ranks.map(lambda counts, _, run=program: run(*counts))))  # type: ignore[misc]
    calls = _QUICK_SOAK_CALLS if order.quick else _SOAK_CALLS
    with ranks.connect(multicast=_needs_multicast(order.exchanges)) as connection:
        # These messages are too short for the planner to pipeline them by itself.
        topologies = [connection.topology]
        pipelines = (each.id for each in PIPELINES if each.id in order.exchanges)
        topologies += [sweep.favouring(name, connection.topology) for name in pipelines]
        counts = ranks.put((np.zeros(ranks.world, np.uint32), np.zeros(ranks.world, np.float32)))
        for run in range(-(-calls // (rounds * repeats * len(draws)))):
            topology = topologies[run % len(programs) % len(topologies)]
            with car.declare_topology(topology), _config.overridden(OVERLAP="1"):
                counts = programs[run % len(programs)](counts, None)
        made, wrong = (int(max(ranks.fetch(count).values())) for count in counts)
    return Answer("failed" if wrong else "passed", f"{wrong} of {made:,} calls were wrong")


def _through(command: ModuleType, run: Callable[[Any], object], words: str) -> dict[str, Any]:
    """Runs another command, and returns the document that it wrote. Its file is the last word."""
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "written.json")
        run(parser.parse_args([*words.split(), str(path)]))
        # Only the first process writes timings.
        return json.loads(path.read_bytes()) if path.exists() else {}


def _bench(order: Order) -> Answer:
    if "auto" not in order.passed:
        return Answer("unavailable", "auto has not passed")
    shapes = "sum norm --columns 4096 8192 --phases decode prefill --rounds 7"
    if order.quick:
        shapes = "norm --columns 4096 --rows 1 16 --rounds 3"
    words = f"--worlds {order.ranks.world} --strategies auto --dtypes bfloat16 --patterns {shapes}"
    words += "" if "psum" in order.passed else " --baselines unfused"
    document = _through(bench, bench.measure, f"{words} --json")
    failures = "\n".join(document.get("failures", ()))
    detail = failures or f"{len(document.get('results', ()))} timings"
    return Answer("failed" if failures else "passed", detail, {"bench": document or None})


def _tune(order: Order) -> Answer:
    if order.ranks.mesh is None or not any(EXCHANGES[name].ours for name in order.exchanges):
        return Answer(
            "unavailable", "it needs a device for each rank, and a kernel that has passed"
        )
    rows = "1 16 --rounds 3" if order.quick else "1 4 16 32 64 128 256 1024 4096"
    words = f"--world {order.ranks.world} --exchanges {' '.join(order.exchanges)} --rows {rows}"
    document = _through(tune, tune.run, f"{words} --output")
    return Answer("passed", f"timed {', '.join(order.exchanges)}", {"tuning": document})


def perform(order: Order) -> Answer:
    others = {"connect": _connect, "soak": _soak, "bench": _bench, "tune": _tune}
    others |= {"other_calls": _other_calls, "overlap": _overlap}
    return others.get(order.name, _check)(order)
