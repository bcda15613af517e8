"""A broad sample of calls, as the sources of their kernels. None of it needs a GPU."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._rules._preview import Card, kernel_sources
from tests.support import cases, lowering, row_functions
from tests.support.cases import DTYPES, EXCHANGES, QUANTS, RARE_QUANTS, RARE_SOURCES, SOURCES, Case
from tests.support.ways import AXIS

# To the second, 32 rows are a long message.
_MULTIPROCESSORS = (132, 4)
_SHAPES = ((1, 8192), (3, 2880), (4, 8192), (32, 8192), (300, 128), (3, 1027))
_OPERAND = (None, "T", "f32")
_FACTORS = {
    "dtype": tuple(DTYPES),
    "shape": _SHAPES,
    "source": ("plain", "plain", *SOURCES, *RARE_SOURCES),
    "experts": (2, 8, 11),
    "quant": (None, None, *QUANTS, *RARE_QUANTS),
    "keep_norm": (False, True),
    **dict.fromkeys(("residual", "weight", "bias", "pre_weight", "norm_bias"), _OPERAND),
    "subtract_mean": (False, True),
}
_EVERYTHING = dict.fromkeys(("residual", "weight", "bias", "pre_weight", "norm_bias"), "f32")
_EVERYTHING |= {"subtract_mean": True, "quant": "row", "keep_norm": True}


@functools.cache
def calls():
    """Every two options together, and for each route its plainest and its heaviest calls."""
    linked = {"via": EXCHANGES, "world": (2, 3, 4, 8), "shard_residual": (False, True)}
    mixed = cases.pairwise(Case(), **linked, **_FACTORS)
    mixed += cases.pairwise(cases.on("local"), **_FACTORS)
    routes = (("local", 1), ("one_shot", 2), ("one_shot", 8), ("two_shot", 8))
    for options in ({}, _EVERYTHING):
        mixed += [Case(via, world, shape=s, **options) for via, world in routes for s in _SHAPES]
    mixed += [Case(via, 8, shape=(1, 40000), **_EVERYTHING) for via in EXCHANGES]
    mixed += [Case(via, 8, shape=s, norm=False) for via in EXCHANGES for s in _SHAPES[::3]]
    mixed += [Case(via, 72, shape=(2, 4096)) for via in EXCHANGES if "islands" not in via]
    for half in ("scatter", "gather"):
        mixed += [
            Case("two_shot", shape=(8, 4096), half=half, norm=n, residual=None)
            for n in (False, True)
        ]
    mixed += pipelined_calls()
    return [case for case in mixed if case.is_valid()]


def pipelined_calls():
    factors = {name: _FACTORS[name] for name in ("residual", "weight", "bias", "subtract_mean")}
    factors |= {
        "world": (2, 3, 4, 8),
        "half": (None, "scatter", "gather"),
        "shape": ((24, 2048), (24, 4096), (24, 5120), (24, 8192)),
        "quant": (None, "fp8", "row", "block128", "nvfp4_swizzled"),
        "norm": (True, True, False),
        "keep_norm": (False, True),
    }
    heaviest = [Case("pipelined", 8, shape=(8, h), **_EVERYTHING) for h in (4096, 8192)]
    return [*cases.pairwise(Case("pipelined"), via=cases.PIPELINES, **factors), *heaviest]


def text_of(case):
    mesh = AbstractMesh((case.world,), (AXIS,))
    return lowering.lower_for_cuda(case, mesh).as_text()


def _on_ranks(world, function, *types, topology=None):
    mesh = AbstractMesh((world,), (AXIS,))
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    whole = NamedSharding(mesh, jax.P())
    arrays = (jax.ShapeDtypeStruct(*one, sharding=whole) for one in types)
    with car.declare_topology(topology or car.Topology(world, "nvswitch")):
        return jax.jit(mapped).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


def _others(x, weight):
    sums = [car.all_reduce([x, x[0]], AXIS, strategy=s) for s in ("one_shot", "two_shot")]
    return sums, car.sharded_rms_norm(x, AXIS, weight=weight)


def other_texts():
    """Several arrays, and the sharded norm."""
    for dtype in DTYPES.values():
        for wide, world in ((dtype, 2), (jnp.float32, 8)):
            yield _on_ranks(world, _others, ((2, 4096), dtype), ((4096,), wide))


def row_function_texts():
    """Each form of a model, by each kind of exchange, and random functions."""

    def call(function, strategy, x, *rest):
        return car.all_reduce(x, AXIS, then=lambda y: function(y, *rest), strategy=strategy)

    def halves(x, *rest):
        own = car.reduce_scatter(x, AXIS, tiled=True, then=row_functions.int8)
        return car.all_gather(own, AXIS, tiled=True, first=row_functions.by_head)

    routes = (("one_shot", 1), ("one_shot", 2), ("one_shot", 8), ("two_shot", 8), ("fp8_wire", 4))
    shapes = ((1, 1, 8192), (2, 2, 2880), (4, 8, 8192), (3, 100, 128), (1, 1, 40000))
    for index, form in enumerate(row_functions.FORMS.values()):
        for turn, (strategy, world) in enumerate(routes):
            shape, dtype = shapes[(index + turn) % 5], [*DTYPES.values()][index % 3]
            arrays = row_functions.form_operands(shape, dtype)
            types = [(a.shape, a.dtype) for a in (arrays[0], *arrays)]
            yield _on_ranks(world, functools.partial(call, form, strategy), *types)
    for function in map(row_functions.Random.of, range(12)):
        types = [
            (function.shape, function.dtype),
            *((a.shape, a.dtype) for a in function.operands()),
        ]
        yield _on_ranks(4, functools.partial(call, function, "one_shot"), *types)
    yield _on_ranks(4, halves, ((8, 4096), jnp.bfloat16))


def total_texts():
    """Programs with sums over the rows, by each kind of exchange."""
    routes = itertools.product(("two_shot", *cases.PIPELINES), row_functions.HALVES)
    for index, (via, form) in enumerate(routes):
        case = Case(via, (2, 8)[index % 2], shape=(2, 64, (8192, 4096, 2880)[index // 2 % 3]))
        share = 64 if form == "whole" else 64 // case.world
        types = ((shape, jnp.bfloat16) for shape in (case.shape, (2, share, case.shape[-1])))
        call = functools.partial(row_functions.with_totals, case, form)
        yield _on_ranks(case.world, call, *types, topology=case.topology)


def backward_sources(architecture):
    """Built by hand, to reach every exchange and the widest row of each."""
    routes = (
        ("none", 1, 32),
        ("none", 1, 10),
        ("one_shot", 2, 16),
        ("one_shot", 8, 10),
        ("two_shot", 8, 16),
    )
    for (exchange, world, kib), (dtype, wide), totals in itertools.product(
        routes, ((0, 0), (0, 2), (1, 1), (2, 2)), (0, 1, 2)
    ):
        columns = min(kib << 10 >> (2 if dtype == 2 else 1), 24576 // max(totals, 1))
        rows = (wide, 64 * columns)
        operands = {"x": (dtype, 64 * columns), "norm_input": rows, "residual": rows}
        operands |= {"weight": (wide, columns)} | ({"partition": (4, 1)} if world > 1 else {})
        results = {"residual": rows} | dict.fromkeys(
            ("weight_total", "bias_total")[:totals], (2, columns)
        )
        results |= {"scratch": (2, 64 * totals * columns)} if totals else {}
        attributes = {"version": 3, "elements": 64 * columns, "columns": columns, "world": world}
        attributes |= {
            "exchange": exchange,
            "operands": " ".join(operands),
            "results": " ".join(results),
        }
        buffers = [*operands.values(), *results.values()]
        yield from _native.module.sources_of(
            attributes, buffers, len(operands), architecture, 132, 1 << 27
        )


def matmul_sources(architecture):
    """Lowering takes these only for a GPU at hand, so their calls are built by hand."""
    for rows, hidden, depth, transposed, dtype in (
        (1, 4096, 512, 0, 0),
        (16, 8192, 3584, 0, 1),
        (8, 4096, 2048, 0, 0),
        (16, 4096, 512, 1, 0),
        (4, 16384, 1024, 1, 1),
    ):
        attributes = {"version": 3, "elements": rows * hidden, "columns": hidden}
        attributes |= {"operands": "a w next_weight0", "results": "norm x product0"}
        attributes |= {"w_transposed": transposed, "next_transposed": transposed}
        sizes = (rows * depth, depth * hidden, hidden * depth, *[rows * hidden] * 2, rows * depth)
        buffers = [(dtype, size) for size in sizes]
        yield from _native.module.sources_of(attributes, buffers, 3, architecture, 132, 1 << 27)


@functools.cache
def _texts():
    return [*map(text_of, calls()), *other_texts(), *row_function_texts(), *total_texts()]


@functools.cache
def sources(architecture):
    cards = [Card(architecture, count) for count in _MULTIPROCESSORS]
    found = [source for text in _texts() for c in cards for source in kernel_sources(text, c)]
    found += backward_sources(architecture)
    if architecture in (90, 100, 103, 110):
        found += matmul_sources(architecture)
    return [*dict.fromkeys(found)]


def plain_sources(architecture):
    """Those of a Llama's calls, from decode to prefill."""
    for via, world in (("local", 1), ("one_shot", 2), ("one_shot", 8), ("two_shot", 8)):
        for rows, count in ((1, 132), (32, 132), (32, 16), (32, 4)):
            text = text_of(Case(via, world, shape=(rows, 8192)))
            yield kernel_sources(text, Card(architecture, count))[0]
