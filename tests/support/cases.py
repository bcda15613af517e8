"""A call and its inputs as data: how to make them, run them on ranks and check them."""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
import warnings
import zlib

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._planner._long_messages import LONG_BYTES
from tests.support import oracle
from tests.support.oracle import BF16, F16, F32
from tests.support.ways import AXIS

DTYPES = {"bf16": BF16, "f16": F16, "f32": F32}
EXACT = ("one_shot", "one_shot_pull", "two_shot")
MULTICAST = ("multicast_one_shot", "multicast_two_shot")
PIPELINES = ("pipelined", "multicast_pipelined")
FP8_WIRE = ("fp8_wire", "fp8_wire_islands")
EXCHANGES = (*EXACT, *MULTICAST, *FP8_WIRE)
SOURCES = ("plain", "sum", "bare_sum", "gather", "bare_gather")
QUANTS = {
    None: None,
    "fp8": car.FP8(np.float32(0.007)),
    "row": car.DynamicFP8(),
    "block128": car.DynamicFP8(128),
    "block4": car.DynamicFP8(4),
    "block37": car.DynamicFP8(37),
    "mxfp8": car.MXFP8(),
    "mxfp8_swizzled": car.MXFP8("swizzled"),
    "nvfp4": car.NVFP4(np.float32(0.003)),
    "nvfp4_swizzled": car.NVFP4(np.float32(0.003), "swizzled"),
}
# Those that few models use.
RARE_SOURCES = ("biased_sum", "biased_gather")
RARE_QUANTS = {
    "mxfp4": car.MXFP4(),
    "mxfp4_swizzled": car.MXFP4("swizzled"),
    "mxfp8_8x4": car.MXFP8("swizzled_8x4"),
    "nvfp4_8x4": car.NVFP4(np.float32(0.003), "swizzled_8x4"),
    "powers": car.DynamicFP8(128, "column_major", power_of_two=True),
    "packed": car.DynamicFP8(128, "packed", min_scale=1e-10),
    "packed37": car.DynamicFP8(37, "packed"),
    "bounded": car.DynamicFP8(4, min_scale=2e-3, max_abs=1.5),
    "int8": car.DynamicInt8(),
    "int8_columns": car.DynamicInt8(32, "column_major", max_abs=2.0),
}
# The kernels on the host are slow, so they get no case that moves more bytes between its ranks.
EMULATED_BYTES = 3 << 20


def strategy_of(exchange):
    named = dict.fromkeys(MULTICAST, "multicast") | dict.fromkeys(PIPELINES, "two_shot")
    return named.get(exchange, exchange.removesuffix("_islands"))


def favouring(exchanges, world, link):
    """A tuning table by which these variants of their strategies are the fastest."""
    variants = (*MULTICAST, "two_shot", *PIPELINES)
    ladders = {e: dict.fromkeys((1, 1 << 40), 1 if e in exchanges else 9) for e in variants}
    return car.Tuning.from_measurements("", world, link, ladders)


@dataclasses.dataclass(frozen=True)
class Case:
    """One call.

    Attributes:
      via: a strategy, one of `EXCHANGES`, or "local" for `rms_norm`.
      norm: False for `all_reduce`.
      source: a "bare" one has none of its optional operands.
      experts: how many terms a source's row has.
      residual, weight, bias, pre_weight, norm_bias: "T", "f32" or None.
      half: "scatter" or "gather", along `dimension`. `shape` is that of all ranks' rows.
      multiprocessors, workspace_bytes: passed to `connect`.
    """

    via: str = "auto"
    world: int = 4
    dtype: str = "bf16"
    shape: tuple[int, ...] = (3, 256)
    norm: bool = True
    source: str = "plain"
    experts: int = 3
    residual: str | None = "T"
    weight: str | None = "T"
    bias: str | None = None
    pre_weight: str | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    quant: str | None = None
    keep_norm: bool = False
    shard_residual: bool = False
    multiprocessors: int | None = None
    workspace_bytes: int | None = None
    norm_bias: str | None = None
    subtract_mean: bool = False
    pre_norm: bool = False
    norm_before_rounding: bool = False
    half: str | None = None
    dimension: int = 0

    def __str__(self):
        words = [self.via, f"W{self.world}", self.dtype, "x".join(map(str, self.shape))]
        for field in dataclasses.fields(self)[4:]:
            if (value := getattr(self, field.name)) != field.default:
                named = {True: field.name, False: f"no_{field.name}"}
                words.append(named[value] if type(value) is bool else f"{field.name}={value}")
        return "-".join(words)

    def is_valid(self):
        multiple = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}.get(str(self.quant)[:5], 1)
        return not (
            (self.norm and self.shape[-1] % multiple)
            or (self.source != "plain" and len(self.shape) != 2)
            or (self.weight_offset and not (self.weight or self.pre_weight))
            or (self.shard_residual and ("one_shot" in self.via or self.via == "local"))
            or (self.via == "fp8_wire_islands" and (self.world % 2 or self.world < 4))
            or (self.via == "fp8_wire_islands" and self.shard_residual)
            # The oracle could not tell what the norm has read.
            or (self.norm_before_rounding and (self.pre_norm or self.pre_weight))
            or (self.half == "gather" and self.source != "plain")
            or (
                self.half
                and self.dimension >= len(self.shape) - (self.norm or self.source != "plain")
            )
            or (self.half and self.shape[self.dimension] % self.world)
        )

    def param(self, *marks):
        """The case as a pytest parameter, which is deselected in ways that cannot run it."""
        needs = {"world": self.world, "collectives": self.via == "xla" or self.world > 72}
        # A short row costs about as much as one of 4 KiB, unless it passes through a pipeline.
        row_bytes = math.prod(self.shape[-1:]) * DTYPES[self.dtype].itemsize
        row_bytes = max(row_bytes, 512 if self.via in PIPELINES else 4096)
        moved = math.prod(self.shape[:-1]) * row_bytes * self.world * max(self.world // 2, 1)
        if moved > EMULATED_BYTES:
            needs["kernels"] = ("plain", "cuda")
        return pytest.param(self, id=str(self), marks=[pytest.mark.needs(**needs), *marks])

    @property
    def strategy(self):
        return strategy_of(self.via)

    @property
    def islands(self):
        halves = (tuple(range(first, self.world, 2)) for first in (0, 1))
        return tuple(halves) if self.via == "fp8_wire_islands" else ()

    @property
    def topology(self):
        """What makes the planner choose a variant of a strategy."""
        if self.islands:
            return car.Topology(self.world, "pcie", islands=self.islands)
        is_long = math.prod(self.shape) * DTYPES[self.dtype].itemsize >= LONG_BYTES // 2
        if self.via not in (*MULTICAST, *PIPELINES, *["two_shot"] * is_long):
            return None
        tuning = favouring([self.via], self.world, "nvswitch")
        return car.Topology(
            self.world, "nvswitch", multicast="multicast_" in self.via, tuning=tuning
        )

    @property
    def norm_options(self):
        return {k: getattr(self, k) for k in ("eps", "weight_offset", "round_before_weight")}

    def connect(self, ranks):
        options = {k: getattr(self, k) for k in ("topology", "multiprocessors", "workspace_bytes")}
        return ranks(self.world, **{k: v for k, v in options.items() if v is not None})

    def call(self, x, operands):
        """One rank's call."""
        along = {"scatter_dimension" if self.half == "scatter" else "axis": self.dimension}
        if not self.norm and self.half:
            plain = car.reduce_scatter if self.half == "scatter" else car.all_gather
            return plain(x, AXIS, tiled=True, strategy=self.strategy, **along)
        if not self.norm:
            return car.all_reduce(x, AXIS, strategy=self.strategy)
        flags = ("keep_norm", "subtract_mean", "pre_norm", "norm_before_rounding")
        options = self.norm_options | {name: getattr(self, name) for name in flags} | operands
        if self.half:
            fused = car.rms_norm_all_gather
            fused = car.reduce_scatter_rms_norm if self.half == "scatter" else fused
            return fused(x, AXIS, strategy=self.strategy, **along, **options)
        if self.via == "local":
            return car.rms_norm(x, **options)
        return car.all_reduce_rms_norm(
            x, AXIS, strategy=self.strategy, shard_residual=self.shard_residual, **options
        )

    def shares(self, whole):
        """Every rank's share of `whole`, as `[W, ...]`."""
        return np.stack(np.split(whole, self.world, self.dimension))

    def inputs(self):
        """Every rank's `x` as `[W, ...]`, and the whole operands of the epilogue by name."""
        rng, dtype = np.random.default_rng(zlib.crc32(str(self).encode())), DTYPES[self.dtype]
        # Where the order of the sum is not promised, small integers make every order exact.
        whole = self.via in ("auto", "xla", *MULTICAST)

        def draw(*shape, largest=2, dtype=dtype):
            shape = (self.world, *shape)
            if whole:
                return rng.integers(-largest, largest + 1, shape).astype(np.float32).astype(dtype)
            return rng.standard_normal(shape, np.float32).astype(dtype)

        x = draw(*self.shape, largest=14) if self.source == "plain" else self._experts(rng, draw)
        if self.half == "gather":
            x = self.shares(x[0])
        if not self.norm:
            return x, {}
        operands = {"quant": (QUANTS | RARE_QUANTS)[self.quant]}
        for name in ("residual", "bias", "weight", "pre_weight", "norm_bias"):
            if kind := getattr(self, name):
                shape = self.shape if name == "residual" else self.shape[-1:]
                values = rng.standard_normal(shape, np.float32)
                if name.endswith("weight"):
                    values = np.copysign(rng.uniform(0.25, 1.5, shape), values)
                operands[name] = values.astype(dtype if kind == "T" else F32)
        return x, operands

    def _experts(self, rng, draw):
        (rows, columns), experts = self.shape, self.experts
        if self.source in RARE_SOURCES:
            source = dataclasses.replace(self, source=self.source.removeprefix("biased_"))
            more = {"bias": draw(experts, columns)}
            if self.source == "biased_gather":
                more["ids"] = rng.integers(-1, experts + 1, (self.world, rows, experts), np.int32)
            return dataclasses.replace(source._experts(rng, draw), **more)
        if self.source == "bare_sum":
            return car.ExpertSum(draw(experts, rows, columns), draw(experts, rows))
        if self.source == "sum":
            outputs = draw(experts, rows, columns)
            count = (np.arange(self.world) + experts - 1) % (experts + 1)
            outputs[np.arange(experts) >= count[:, None]] = np.nan
            weights = draw(experts + 1, rows, dtype=F32)
            return car.ExpertSum(outputs, weights, count.astype(np.int32), draw(rows, columns))
        outputs = draw(rows + 2, columns)
        indices = rng.integers(-1, rows + 3, (self.world, rows, experts), np.int32)
        if self.source == "bare_gather":
            return car.ExpertGather(outputs, indices)
        weights = draw(rows, experts, dtype=F32 if rows % 2 else outputs.dtype)
        return car.ExpertGather(outputs, indices, weights, draw(rows, columns))

    def parts(self, x):
        """What each rank contributes."""
        if self.source == "plain":
            return x
        source = oracle.expert_sum if isinstance(x, car.ExpertSum) else oracle.expert_gather
        each = (jax.tree.map(lambda a, rank=rank: a[rank], x) for rank in range(self.world))
        return np.stack([source(**vars(own)) for own in each])

    def expected_sum(self, x):
        if self.half == "gather":
            return np.concatenate(x, self.dimension)
        parts = self.parts(x)
        if self.via not in FP8_WIRE or self.world == 1:
            return oracle.ordered_sum(parts).astype(parts.dtype)
        rows = parts if self.norm or self.source != "plain" else parts.reshape(self.world, -1)
        total = oracle.fp8_wire_sum(rows, self.islands, gathered=not self.shard_residual)
        return total.reshape(self.shape).astype(parts.dtype)


def _may_lack_multicast(case, group):
    """Only several GPUs may. On one, unicast stands in for it."""
    several = len({gpu.uuid for gpu in group.connection.gpus}) > 1
    return "multicast_" in case.via and several and not group.connection.topology.multicast


def _assert_lowered_to_kernel(case, group, text):
    if case.world == 1 or case.via == "xla":
        assert "@jax_custom_ar" in text or not case.norm, "the epilogue is not our kernel"
    elif case.via in (*EXCHANGES, *PIPELINES) and not _may_lack_multicast(case, group):
        assert f'exchange = "{case.via}"' in text, f"it fell back: {group.connection.topology}"


def run(case, group, x, operands, launches=1):
    """The call's results on each local rank, and its norm even if it keeps only the codes."""
    own, replicated = {}, dict(operands)
    if case.shard_residual and "residual" in operands:
        own["residual"] = oracle.split_rows(replicated.pop("residual"), case.world)
    elif case.half and "residual" in operands:
        own["residual"] = case.shares(replicated.pop("residual"))
    elif group.mesh is None and "residual" in operands and case.shape[0] % 2:
        # Under vmap only a residual of each rank's own is updated in place.
        own["residual"] = np.stack([replicated.pop("residual")] * case.world)

    def fn(x, own, replicated):
        out = case.call(x, own | replicated)
        if case.quant and not case.keep_norm:
            return out, case.call(x, own | replicated | {"quant": None}).norm
        return out, getattr(out, "norm", None)

    plain = group.way.kernels == "plain"
    arguments = group.put([x, own], [replicated])
    declare = plain and case.islands
    if _may_lack_multicast(case, group):
        warnings.filterwarnings("ignore", ".*has no multicast")  # pytest undoes this
    with car.declare_topology(case.topology) if declare else contextlib.nullcontext():
        lowered = group.jit(fn).lower(*arguments)
    empty = math.prod(case.shape) == 0
    if not (plain or empty):
        _assert_lowered_to_kernel(case, group, lowered.as_text())
    by_xla = case.via == "xla" or (case.via == "auto" and group.connection.topology.over_pcie)
    if by_xla or empty:
        return group.fetch(lowered.compile()(*arguments))
    with group.kernels_ran(launches):
        return group.fetch(lowered.compile()(*arguments))


def _check_epilogue(case, operands, s, residual, z, y):
    bias, pre_weight, options = operands.get("bias"), operands.get("pre_weight"), case.norm_options
    oracle.check_residual(z, s, bias, pre_weight, residual, case.pre_norm, **options)
    if case.norm_before_rounding:
        z = oracle.add(oracle.add(s, bias, s.dtype), residual, F32)
    shift = {"norm_bias": operands.get("norm_bias"), "subtract_mean": case.subtract_mean}
    oracle.check_norm(y, z, operands.get("weight"), s.dtype, **shift, **options)


def _check_codes(case, operands, out, y):
    assert (out.norm is not None) == (case.keep_norm or not case.quant)
    if case.quant:
        oracle.check_quant(operands["quant"], y, out.quant, out.scales)
    else:
        assert out.quant is None and out.scales is None


def _check_half(case, group, operands, s, out, y):
    own = functools.partial(jax.tree.map, lambda whole: case.shares(whole)[group.local_ranks])
    gathers = case.half == "gather"
    if not case.norm:
        oracle.assert_equal("sum", *((group.agreed(out), s) if gathers else (out, own(s))))
        return
    z, out = out.residual, dataclasses.replace(out, residual=None)
    if gathers:
        out, y = group.agreed((out, y))
        _check_codes(case, operands, out, y)
        y = own(y)
    for at in range(0 if gathers else len(y)):
        _check_codes(case, operands, jax.tree.map(lambda a, at=at: a[at], out), y[at])
    _check_epilogue(case, operands, own(s), own(operands.get("residual")), z, y)


def check(case, ranks, launches=1):
    """Runs the case, and holds every result to the oracle."""
    group, (x, operands) = case.connect(ranks), case.inputs()
    out, y = run(case, group, x, operands, launches)
    s = case.expected_sum(x)
    if case.half:
        _check_half(case, group, operands, s, out, y)
        return
    if not case.norm:
        oracle.assert_equal("sum", group.agreed(out), s)
        return
    z = out.residual
    out = dataclasses.replace(out, residual=None if case.shard_residual else z)
    out, y = group.agreed((out, y))
    oracle.assert_type("norm", y, case.shape, s.dtype)
    _check_codes(case, operands, out, y)

    residual = operands.get("residual")
    if case.shard_residual:
        numbers = oracle.split_rows(
            np.arange(1, math.prod(case.shape[:-1]) + 1)[:, None], case.world
        )
        numbers = numbers[group.local_ranks, :, 0]
        assert z.shape == (*numbers.shape, case.shape[-1])
        assert not oracle.f32(z[numbers == 0]).any(), "the residual's padding is not zero"

        def local_rows(whole):
            return whole.reshape(-1, case.shape[-1])[numbers[numbers > 0] - 1]

        z, (s, y, residual) = z[numbers > 0], jax.tree.map(local_rows, (s, y, residual))
    else:
        z = out.residual
    _check_epilogue(case, operands, s, residual, z, y)


def on(via, **options):
    """A case on the fewest ranks that `via` can use, unless `world` is given."""
    return Case(via, **{"world": {"local": 1, "fp8_wire_islands": 4}.get(via, 2)} | options)


def each(listed, everywhere=0, sanitized=0, emulated=1):
    """Parametrises `case`. One case in `everywhere` runs in all ways; `sanitized` is alike.

    Of the others that need kernels, a GPU runs all and the emulator one in `emulated`.
    """
    params = []
    for index, case in enumerate(dict.fromkeys(c for c in listed if c.is_valid())):
        marks = [] if everywhere and index % everywhere == 0 else [pytest.mark.exhaustive]
        # These steer a kernel's shape, and plain JAX has none.
        if marks and (case.multiprocessors or case.workspace_bytes):
            kernels = "cuda" if index % emulated else ("emulated", "cuda")
            marks.append(pytest.mark.needs(kernels=kernels))
        params.append(
            case.param(*marks, *[pytest.mark.sanitize] * (sanitized and index % sanitized == 0))
        )
    # Neighbours then share a connection.
    params.sort(key=lambda p: (p.values[0].world, str(p.values[0].topology)))
    return pytest.mark.parametrize("case", params)


def pairwise(base, **factors):
    """A short, fixed list of valid cases with every two values that can go together."""
    rng, names = random.Random(0), list(factors)

    def pairs(choice):
        return set(itertools.combinations(enumerate(choice), 2))

    def case(choice):
        values = {name: factors[name][i] for name, i in zip(names, choice, strict=True)}
        return dataclasses.replace(base, **values)

    def complete(pair):
        fixed = dict(pair)
        draws = (
            [fixed.get(f, rng.randrange(len(factors[name]))) for f, name in enumerate(names)]
            for _ in range(200)
        )
        return itertools.islice((choice for choice in draws if case(choice).is_valid()), 25)

    values = [(f, i) for f, name in enumerate(names) for i in range(len(factors[name]))]
    wanted = [(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]]
    missing, chosen = set(wanted), []
    # The rarest pairs go first; the others mostly come with them.
    for pair in sorted(wanted, key=lambda p: -math.prod(len(factors[names[f]]) for f, _ in p)):
        if pair in missing:
            best = max(complete(pair), key=lambda c: len(pairs(c) & missing), default=None)
            if best is not None:
                missing -= pairs(best)
                chosen.append(case(best))
    return chosen
