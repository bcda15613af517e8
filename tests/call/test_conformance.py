"""Every operation, option and strategy against the NumPy oracle, in every way to run ranks.

Cases marked `exhaustive` are for the default way and vmap; the rest are also for ranks that are
processes or devices with kernels, which costs far more a case.
"""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from tests.support import cases, oracle
from tests.support.cases import DTYPES, EXACT, EXCHANGES, FP8_WIRE, QUANTS, SOURCES, Case, each, on
from tests.support.ways import AXIS

STRATEGIES = ("auto", "deterministic", *EXCHANGES, "xla")
SMALL_WORKSPACE = 2 << 20
PATTERNS = {
    "none": {"norm": False},
    "norm": {},
    "fp8": {"quant": "fp8"},
    "out_fp8": {"quant": "fp8", "keep_norm": True},
    "nvfp4": {"quant": "nvfp4_swizzled"},
    "out_nvfp4": {"quant": "nvfp4", "keep_norm": True},
}
RARE = {"bias": "f32", "pre_weight": "T", "residual": "f32", "keep_norm": True}


@each(
    (
        Case(via, dtype=dtype, shape=(4, 1024), **pattern)
        for via in ("one_shot", "two_shot")
        for dtype in DTYPES
        for pattern in PATTERNS.values()
    ),
    everywhere=5,
)
def test_patterns(ranks, case):
    cases.check(case, ranks)


@each((Case(via, shape=(5, 512), quant="fp8", keep_norm=True) for via in STRATEGIES), 1, 1)
def test_strategies(ranks, case):
    cases.check(case, ranks)


OPTIONS = {
    "dtype": tuple(DTYPES),
    "shape": ((1, 64), (5, 1440), (2, 3, 160), (3, 1027), (9, 96)),
    "source": SOURCES,
    "quant": tuple(QUANTS),
    "keep_norm": (False, True),
    "residual": (None, "T", "f32"),
    "weight": (None, "T", "f32"),
    "bias": (None, "T", "f32"),
    "pre_weight": (None, "T", "f32"),
    "eps": (1e-6, 0.25),
    "weight_offset": (0.0, 1.0),
    "round_before_weight": (False, True),
}


@each(
    cases.pairwise(
        Case(), via=STRATEGIES, world=(2, 3, 4, 8), shard_residual=(False, True), **OPTIONS
    ),
    everywhere=10,
    sanitized=10,
)
def test_options_pairwise(ranks, case):
    cases.check(case, ranks)


@each(cases.pairwise(on("local"), **OPTIONS), everywhere=30, sanitized=15)
def test_rms_norm_options_pairwise(ranks, case):
    cases.check(case, ranks)


@each(
    (
        Case(via, world, dtype, (2, 2048), **PATTERNS[name])
        for via in ("one_shot", "two_shot")
        for world in (2, 4, 8, 5)
        for dtype, name in zip(itertools.cycle(("bf16", "f16", "bf16")), PATTERNS)
    ),
    everywhere=13,
    sanitized=7,
)
def test_sixteen_bit_calls_with_plain_options(ranks, case):
    cases.check(case, ranks)


@each(
    (
        on(via, dtype=dtype, shape=shape, shard_residual=via != "local", **PATTERNS[name])
        for via in ("local", "two_shot")
        for dtype, shape, name in (
            ("bf16", (1, 8192), "fp8"),
            ("f16", (5, 2880), "nvfp4"),
            ("bf16", (3, 16384), "out_nvfp4"),
            ("f16", (3, 32768), "out_fp8"),
            ("bf16", (3, 4096), "norm"),
        )
    ),
    everywhere=6,
    sanitized=2,
)
def test_plain_options_on_one_device_or_sharded(ranks, case):
    cases.check(case, ranks)


# The options of common models, with each dtype of parameters.
MODEL_OPTIONS = (
    {"weight": "f32"},
    {"weight": "f32", "quant": "fp8", "weight_offset": 1.0, "round_before_weight": True},
    {"bias": "T"},
    {"bias": "f32", "weight": "f32"},
    {"pre_weight": "T", "weight_offset": 1.0},
    {"pre_weight": "f32", "weight": None},
    {"residual": "f32"},
    {"residual": "f32", "bias": "T", "weight": "f32"},
    {"quant": "block128"},
    {"quant": "row", "weight": "f32"},
    {"quant": "mxfp8"},
    {"dtype": "f16"},
)


@each(
    (
        # 2888 columns end in half a pair of lanes, and 2880 suit every quantiser.
        on(via, world=world, shape=(rows, columns), multiprocessors=4, **options)
        for via, world, rows in (
            ("local", 1, 1),
            ("local", 1, 9),
            *(("one_shot", 2, rows) for rows in (1, 4, 13)),
            *(("one_shot", world, 1) for world in (3, 4, 8)),
            ("one_shot", 4, 9),
            *(("multicast_one_shot", world, rows) for world in (2, 4) for rows in (1, 9)),
            ("two_shot", 4, 9),
            ("multicast_two_shot", 2, 3),
        )
        for options in MODEL_OPTIONS
        for columns in [2880 if "quant" in options else 2888]
    ),
    everywhere=23,
    sanitized=17,
    emulated=5,
)
def test_the_options_of_models_in_each_shape_of_kernel(ranks, case):
    cases.check(case, ranks)


@each(
    [
        *cases.pairwise(
            on("local"),
            shape=((1, 8), (37, 24), (67, 64), (5, 96), (131, 128), (9, 264), (7, 512)),
            dtype=tuple(DTYPES),
            quant=(None, "fp8", "row", "block128", "mxfp8", "nvfp4_swizzled"),
            weight=("T", "f32"),
        ),
        *(
            on("local", shape=shape, **options)
            for shape in ((3, 128), (701, 72), (161, 1000))
            for options in ({}, {"weight": "f32"}, {"residual": None}, RARE)
        ),
    ],
    everywhere=11,
    sanitized=7,
)
def test_narrow_rows(ranks, case):
    cases.check(case, ranks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 24), (37, 128), (301, 200), (67, 512), (161, 1000)], ids=str)
@pytest.mark.parametrize("world", [2])
def test_narrow_rows_have_the_bits_of_the_fused_call(ranks, world, shape, dtype):
    group, (x, operands) = ranks(world), Case("one_shot", world, dtype, shape).inputs()

    def fn(x, weight):
        # A float32 norm shows the last bits of the sum of squares.
        options = {"weight": weight.astype(np.float32), "norm_dtype": np.float32}
        fused = car.all_reduce_rms_norm(x, AXIS, strategy="one_shot", **options)
        return fused.norm, car.rms_norm(fused.residual, **options).norm

    with group.kernels_ran(1):
        fused, alone = group.agreed(group.run(fn, [x], [operands["weight"]]))
    oracle.assert_equal("norm", alone, fused)


# Unaligned; clusters; the widest row on the chip; shared memory; scratch, aligned and not.
WIDTHS = (1027, 7168, 16384, 32768, 16387, 32800, 24579)


def wide_cases():
    quants = itertools.cycle((None, "row", "nvfp4_swizzled", "block37", "mxfp8", "block128"))
    for turn, via in enumerate(("local", *EXCHANGES)):
        for index, columns in enumerate(WIDTHS, turn):
            dtype = list(DTYPES)[index % 3]
            plain = on(via, dtype=dtype, shape=(3, columns))
            if via in ("local", "one_shot", "two_shot"):
                yield dataclasses.replace(plain, dtype="bf16")
            rare = (dataclasses.replace(plain, quant=quant, **RARE) for quant in quants)
            yield next(filter(Case.is_valid, rare))


@each(wide_cases(), everywhere=19, sanitized=4)
def test_row_widths(ranks, case):
    cases.check(case, ranks)


@each(
    (
        on(via, shape=(3, columns), shard_residual=True, quant=quant, keep_norm=True)
        for via in ("two_shot", "multicast_two_shot", "fp8_wire")
        for columns, quant in ((1027, "block37"), (16384, "nvfp4_swizzled"), (32800, "row"))
    ),
    everywhere=4,
    sanitized=4,
)
def test_row_widths_with_a_sharded_residual(ranks, case):
    cases.check(case, ranks)


@each(
    (
        on(via, multiprocessors=multiprocessors, **options)
        for multiprocessors, options in (
            (1, {"shape": (37, 256), "quant": "nvfp4_swizzled", "keep_norm": True}),
            (1, {"shape": (21, 264), "shard_residual": True, "quant": "row", **RARE}),
            (4, {"shape": (11, 16384), "source": "gather", "quant": "block128", **RARE}),
            (4, {"shape": (7, 24579), "dtype": "f16"}),
        )
        for via in EXCHANGES
    ),
    everywhere=8,
    sanitized=4,
)
def test_blocks_that_loop_over_rows(ranks, case):
    cases.check(case, ranks)


@each(
    (
        # On 4 multiprocessors a row takes two blocks here, though it would fit in one.
        on(via, world=world, shape=(rows, columns), multiprocessors=4, **options)
        for via, world, rows, columns in (
            ("local", 1, 5, 8192),
            ("one_shot", 2, 19, 7168),
            ("one_shot", 4, 4, 4096),
            ("multicast_one_shot", 4, 19, 8192),
            ("two_shot", 4, 19, 8192),
        )
        for options in ({}, {"residual": "f32"}, {"quant": "row"})
    ),
    everywhere=4,
)
def test_rows_in_two_halves(ranks, case):
    cases.check(case, ranks)


@each(
    [
        *(on(via, shape=(2049, 1024), quant="fp8") for via in ("local", *EXCHANGES)),
        *(on(via, shape=(131, 24579)) for via in ("local", "two_shot")),
        on("local", shape=(2, 67, 96), quant="mxfp8_swizzled"),
        Case("two_shot", 3, shape=(131, 80), quant="nvfp4_swizzled", shard_residual=True),
    ],
    everywhere=3,
)
def test_many_rows(ranks, case):
    cases.check(case, ranks)


@each(
    (
        on(via, workspace_bytes=SMALL_WORKSPACE, **options)
        for options in (
            {"shape": (133, 4096), "quant": "nvfp4_swizzled", "keep_norm": True},
            {"shape": (550_003,), "norm": False},
            {"shape": (133, 4096), "quant": "mxfp8_swizzled", "shard_residual": True, **RARE},
            {"shape": (263, 4099), "source": "sum", "quant": "block37", **RARE},
            {"shape": (263, 4096), "source": "gather", "norm": False},
        )
        for via in EXCHANGES
    ),
    everywhere=8,
    sanitized=16,
)
def test_messages_in_pieces(ranks, case):
    cases.check(case, ranks, launches=2)


@each(
    [
        on(via, workspace_bytes=SMALL_WORKSPACE, shape=(2, 65536), **options)
        for via, options in (
            ("two_shot", {"quant": "nvfp4", "keep_norm": True}),
            ("one_shot", {"source": "gather", "norm": False}),
            ("fp8_wire", {}),
        )
    ]
    + [on("deterministic", workspace_bytes=SMALL_WORKSPACE, shape=(1, 1_100_001))],
    everywhere=4,
)
def test_rows_wider_than_the_workspace(ranks, case):
    cases.check(case, ranks)


@each(
    cases.pairwise(
        Case(norm=False),
        via=STRATEGIES,
        shape=((), (7,), (3, 5, 11), (4097,), (3, 9001)),
        dtype=tuple(DTYPES),
        world=(2, 3, 4),
    ),
    everywhere=11,
    sanitized=8,
)
def test_all_reduce_of_any_shape(ranks, case):
    cases.check(case, ranks)


@each(
    (
        Case(via, shape=(5, 1027), norm=False, source=source)
        for via in ("one_shot", "two_shot", "xla")
        for source in SOURCES[1:]
    ),
    everywhere=6,
)
def test_all_reduce_of_experts(ranks, case):
    cases.check(case, ranks)


@each(
    [
        # On 8 multiprocessors these rows take 1, 2, 2 and 4 vectors a thread, and then a loop.
        *(
            on("one_shot", shape=(rows, 7168), multiprocessors=8, source=source, experts=experts)
            for rows in (1, 3, 8, 13, 19)
            for source, experts in zip(SOURCES[1:], (8, 11, 37, 5), strict=True)
        ),
        *(
            Case("one_shot", world, shape=(1, 2888), source=source, experts=experts, quant="fp8")
            for world in (3, 4, 8)
            for source, experts in (("sum", 37), ("gather", 8))
        ),
        *(
            on(via, shape=(3, columns), source=source, experts=37)
            for via, columns in (("local", 256), ("two_shot", 256), ("one_shot", 259))
            for source in ("sum", "gather")
        ),
    ],
    everywhere=9,
    sanitized=3,
)
def test_few_and_many_experts(ranks, case):
    cases.check(case, ranks)


@each(
    on("one_shot", shape=(rows, 7168), source=source, experts=8)
    for source in ("plain", "bare_sum", "gather")
    for rows in (64, 96, 128)
)
def test_teams_that_fill_the_gpu(ranks, case):
    cases.check(case, ranks)


@each(
    [
        *(Case(via, 1, quant="fp8") for via in ("auto", "two_shot", "fp8_wire", "xla")),
        Case("two_shot", 1, shard_residual=True),
        Case("one_shot", 1, norm=False),
        *(Case(via, 16, shape=(17, 128), quant="row", keep_norm=True) for via in EXCHANGES),
        *(Case("two_shot", shape=(0, 64), quant=q, shard_residual=True) for q in QUANTS),
        Case("one_shot", shape=(3, 0), norm=False),
        Case("one_shot", shape=(64,), quant="nvfp4_swizzled"),
        Case("one_shot", shape=(2, 1), quant="row"),
    ],
    everywhere=12,
)
def test_extreme_worlds_and_shapes(ranks, case):
    cases.check(case, ranks)


@pytest.mark.filterwarnings("ignore::jax_custom_ar.FallbackWarning")
@each([Case("deterministic", 17), Case("deterministic", 17, norm=False)])
def test_more_ranks_than_the_kernels_serve(ranks, case):
    cases.check(case, ranks)


@each(
    (Case(via, world, shape=(8, 1024), norm=False) for world in (4, 8) for via in FP8_WIRE),
    everywhere=1,
)
def test_fp8_wire_error_on_gaussian_data(ranks, case):
    group, (x, _) = case.connect(ranks), case.inputs()
    total = group.agreed(cases.run(case, group, x, {})[0])
    assert 0.01 < oracle.relative_error(total, oracle.ordered_sum(x)) < 0.055


@each((Case(via, norm=False) for via in ("auto", "xla", *cases.MULTICAST)), everywhere=1)
def test_strategies_without_an_order_on_gaussian_data(ranks, case):
    """Any order of W - 1 additions, each rounded to the dtype, stays within this bound."""
    group, (x, _) = case.connect(ranks), dataclasses.replace(case, via="one_shot").inputs()
    total = group.agreed(cases.run(case, group, x, {})[0])
    exact, size = oracle.f64(x).sum(0), np.abs(oracle.f64(x)).sum(0)
    allowed = size * ((1 + 2.0**-8) ** (case.world - 1) - 1)
    oracle.assert_between("sum", total, exact - allowed, exact + allowed)


@pytest.mark.needs(collectives=True)
@pytest.mark.parametrize("world", [2, 4])
def test_exact_strategies_agree_with_psum(ranks, world):
    group, (x, _) = ranks(world), Case("xla", world, shape=(6, 1000), norm=False).inputs()

    def fn(x):
        return jax.lax.psum(x, AXIS), [car.all_reduce(x, AXIS, strategy=name) for name in EXACT]

    with group.kernels_ran(len(EXACT)):
        theirs, ours = group.agreed(group.run(fn, [x]))
    for name, total in zip(EXACT, ours, strict=True):
        oracle.assert_equal(name, total, theirs)


@pytest.mark.needs(collectives=True)
@pytest.mark.parametrize("world", [3])
def test_a_sharded_residual_through_two_layers(ranks, world):
    group, (x, operands) = ranks(world), Case("two_shot", world, shape=(2, 4, 64)).inputs()

    def layers(x, residual, shard_residual):
        for _ in range(2):
            out = car.all_reduce_rms_norm(
                x, AXIS, residual=residual, shard_residual=shard_residual, strategy="two_shot"
            )
            x, residual = out.norm, out.residual
        return x, residual

    def fn(x, residual):
        shard = car.split_rows(residual, AXIS)
        norm, kept = layers(x, shard, True)
        joined = car.join_rows(kept, AXIS, rows=8).reshape(x.shape)
        return shard, ((norm, joined), layers(x, residual, False))

    with group.kernels_ran(4):
        shards, results = group.run(fn, [x], [operands["residual"]])
    sharded, whole = group.agreed(results)
    expected = oracle.split_rows(operands["residual"], world)[group.local_ranks]
    oracle.assert_equal("split_rows", shards, expected)
    oracle.assert_equal("norm", sharded[0], whole[0])
    oracle.assert_equal("residual", sharded[1], whole[1])
