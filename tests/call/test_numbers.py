"""Known ways for a fused all-reduce to get numbers or shapes wrong, each with its smallest input.

Unless a test says otherwise there are 4 ranks, rank r holds r + 1 in bfloat16, and the sum is 10.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from tests.support import cases, oracle
from tests.support.cases import EXACT, EXCHANGES, QUANTS, Case
from tests.support.oracle import BF16, F32, f32
from tests.support.ways import AXIS

EXHAUSTIVE = pytest.mark.exhaustive
NOT_EMULATED = pytest.mark.needs(kernels=("plain", "cuda"))
FORMATS = [name for name in QUANTS if name]


def holding(values=(1, 2, 3, 4), shape=(4, 4096), dtype=BF16):
    return np.stack([np.full(shape, value, dtype) for value in values])


def assert_all(label, got, value):
    oracle.assert_equal(label, got, np.full(got.shape, value, got.dtype))


def with_each_exact_strategy(group, fn, varying, replicated=()):
    with group.kernels_ran(len(EXACT)):
        results = group.run(lambda *a: {name: fn(name, *a) for name in EXACT}, varying, replicated)
    return group.agreed(results).items()


@pytest.mark.parametrize("rows", [4, pytest.param(512, marks=[NOT_EMULATED, EXHAUSTIVE])])
def test_the_sum_is_in_rank_order(ranks, rows):
    def fn(name, x):
        fused = car.all_reduce_rms_norm(x, AXIS, strategy=name)
        return car.all_reduce(x, AXIS, strategy=name), fused.residual

    x = holding((2**24, 1, -(2**24), 1), (rows, 4096), F32)
    for name, (total, residual) in with_each_exact_strategy(ranks(4), fn, [x]):
        assert_all(name, total, 1)
        assert_all(name, residual, 1)


@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [
        ("f32", 5, 2880),
        pytest.param("f16", 5, 16384, marks=EXHAUSTIVE),
        pytest.param("bf16", 512, 4096, marks=[NOT_EMULATED, EXHAUSTIVE]),
        pytest.param("f16", 512, 7168, marks=[NOT_EMULATED, EXHAUSTIVE]),
        pytest.param("f32", 512, 4099, marks=[NOT_EMULATED, EXHAUSTIVE]),
        pytest.param("f32", 200, 16384, marks=[NOT_EMULATED, EXHAUSTIVE]),
    ],
)
@pytest.mark.parametrize("world", [2])
def test_a_rows_norm_has_the_same_bits_in_any_batch_and_exact_strategy(
    ranks, world, dtype, rows, columns
):
    group = ranks(world)
    x, operands = Case("one_shot", world, dtype, (rows, columns)).inputs()

    def fn(x, weight):
        def call(x, strategy, **options):
            return car.all_reduce_rms_norm(x, AXIS, weight=weight, strategy=strategy, **options)

        whole = {name: call(x, name) for name in EXACT}
        norms = {name: out.norm for name, out in whole.items()}
        norms["sharded"] = call(x, "two_shot", shard_residual=True).norm
        norms["zero bias"] = call(x, "one_shot", bias=jnp.zeros_like(weight)).norm
        norms["rms_norm"] = car.rms_norm(whole["two_shot"].residual, weight=weight).norm
        alone = lax.map(lambda row: call(row[None], "deterministic").norm[0], x[:16])
        return norms, alone

    with group.kernels_ran(6):
        norms, alone = group.agreed(group.run(fn, [x], [operands["weight"]]))
    for name, norm in norms.items():
        oracle.assert_equal(name, norm, norms["one_shot"])
    oracle.assert_equal("one row at a time", alone, norms["one_shot"][:16])


def test_rounding_comes_after_the_sum_and_after_the_residual(ranks):
    x = np.stack(
        [
            holding(values, 4096)
            for values in ((256, 1, 1, 0), (256, 1, 0, 0), (65536, 65536, 0, 0))
        ],
        axis=1,
    )

    def fn(name, x, residual):
        return car.all_reduce_rms_norm(x, AXIS, residual=residual, strategy=name).residual

    for name, z in with_each_exact_strategy(ranks(4), fn, [x], [holding((0, 1, 0), 4096)]):
        oracle.assert_equal(name, z, holding((258, 256, 131072), 4096))


@pytest.mark.needs(kernels=("emulated", "cuda"))
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("world", [2])
def test_16_bit_additions_round_as_float32_does(ranks, way, world, dtype):
    """Every value meets near and far ones, so there are ties, subnormals and overflows."""
    group, rng, dtype = ranks(world), np.random.default_rng(0), cases.DTYPES[dtype]
    every = np.arange(1 << 16, dtype=np.uint16).reshape(8, -1)
    other, residual = (
        every ^ rng.integers(0, 1 << 11, every.shape, np.uint16) ^ rng.permuted(every) & 0x8000
        for _ in range(2)
    )
    x, residual = np.stack([every, other]).view(dtype), residual.view(dtype)
    if way.kernels == "emulated":  # XLA's CPU threads flush float32's subnormals.
        for values in (x, residual):
            values[abs(f32(values)) < 2.0**-110] = 0

    def fn(name, x, residual):
        return car.all_reduce_rms_norm(x, AXIS, residual=residual, strategy=name).residual

    with np.errstate(all="ignore"):
        expected = oracle.add(oracle.ordered_sum(x).astype(dtype), residual, dtype)
        for name, z in with_each_exact_strategy(group, fn, [x], [residual]):
            oracle.assert_equal(name, z, expected)


def test_round_before_weight_rounds_twice(ranks):
    """The tolerance on the norm is too wide to tell the two orders apart."""
    # The normalised values are 0.4472 and 1.3416, far from a midpoint of two bfloat16 values.
    row = np.tile(f32([1, 3]), 128)
    weight = np.linspace(1, 2, 256).astype(BF16)
    normalised = f32(row / np.sqrt(5))

    def fn(x, weight):
        options = {"weight": weight, "strategy": "one_shot"}
        return [
            car.all_reduce_rms_norm(x, AXIS, round_before_weight=flag, **options).norm
            for flag in (False, True)
        ]

    group = ranks(4)
    once, twice = group.agreed(group.run(fn, [np.stack([row.astype(BF16)] * 4)], [weight]))
    oracle.assert_equal("twice", twice, (f32(normalised.astype(BF16)) * f32(weight)).astype(BF16))
    oracle.assert_equal("once", once, (normalised * f32(weight)).astype(BF16))
    assert (once != twice).any()


def odd_sizes():
    for world in (1, 2, 3, 6, 8, 16):
        for columns in (8, 64, 2880, 7168, 16384, 4099):
            usual = (world, columns) in ((2, 8), (3, 4099), (6, 2880))
            marks = [] if usual else [EXHAUSTIVE, pytest.mark.needs(kernels=("emulated", "cuda"))]
            yield pytest.param(
                world, columns, marks=marks + [NOT_EMULATED] * (world * columns > 3e4)
            )


@pytest.mark.parametrize(("world", "columns"), list(odd_sizes()))
def test_partial_warps_few_rows_and_odd_worlds(ranks, way, world, columns):
    group, total = ranks(world), world * (world + 1) // 2
    heights = (0, 1, 5) if way.kernels == "emulated" else (0, 1, 5, 129)
    # As plain JAX the exact strategies are one program.
    strategies = EXACT[:1] if way.kernels == "plain" else EXACT

    def fn(value):
        wrong = {}
        for rows in heights:
            x = jnp.full((rows, columns), value)
            for name in strategies:
                out = car.all_reduce_rms_norm(x, AXIS, strategy=name)
                assert out.norm.shape == out.residual.shape == x.shape
                wrong[f"{name} of {rows} rows"] = jnp.sum((out.residual != total) | (out.norm != 1))
        return wrong

    with group.kernels_ran(len(strategies) * (len(heights) - 1)):
        wrong = group.run(fn, [holding(range(1, world + 1), ())])
    assert not {name: counts for name, counts in wrong.items() if counts.any()}


@EXHAUSTIVE
@NOT_EMULATED
@pytest.mark.parametrize("via", EXACT)
def test_one_row_more_than_the_workspace(ranks, via):
    size = 2 << 20
    cases.check(Case(via, shape=(size // 8192 + 1, 4096), workspace_bytes=size), ranks, launches=2)


@EXHAUSTIVE
@pytest.mark.needs(kernels="cuda")
@pytest.mark.parametrize("via", EXACT)
def test_the_largest_single_piece_and_one_row_more(ranks, via):
    def launches(rows):
        case = Case(via, shape=(rows, 4096), workspace_bytes=2 << 20)
        connection = case.connect(ranks).connection
        before = connection.epochs()[0]
        cases.check(case, ranks)
        return connection.epochs()[0] - before

    fits, spills = 1, 129
    while spills - fits > 1:
        middle = (fits + spills) // 2
        fits, spills = (middle, spills) if launches(middle) == 1 else (fits, middle)
    assert 1 < fits < 128


@pytest.mark.needs(kernels="cuda", ranks="vmap", world=2)
def test_more_than_two_to_the_31_elements(ranks):
    group, shape = ranks(2), (2**19 + 1, 4096)

    def pattern():
        # A wrapped offset lands 2^19 rows away, which is no multiple of the period.
        index = lax.broadcasted_iota(jnp.int32, shape, 0) + lax.broadcasted_iota(
            jnp.int32, shape, 1
        )
        return index % 61

    def wrong_rows(total):
        expected = (2 * pattern() + 3).astype(jnp.bfloat16)
        return jnp.sum(jnp.any(total != expected, axis=1))

    def fused(rank):
        x = (pattern() + rank).astype(jnp.bfloat16)
        out = car.all_reduce_rms_norm(x, AXIS, quant=car.FP8(1.0), strategy="two_shot")
        return wrong_rows(out.residual), out.quant[:61], out.quant[-61:]

    def flat(rank):
        x = (pattern() + rank).astype(jnp.bfloat16)
        return wrong_rows(car.all_reduce(x, AXIS, strategy="one_shot"))

    with group.kernels_ran(4):
        wrong, first, last = group.run(fused, [np.int32([1, 2])])
        wrong_flat = group.run(flat, [np.int32([1, 2])])
    assert (wrong.tolist(), wrong_flat.tolist()) == ([0, 0], [0, 0])
    assert f32(first).any()
    oracle.assert_equal("the last rows", last, np.roll(first, -shape[0] % 61, axis=1))

    few = ranks(2, multiprocessors=48)
    before = few.connection.epochs()[0]
    wrong, _, pipelined = few.run(lambda rank: fused(rank), [np.int32([1, 2])])
    assert few.connection.epochs()[0] == before + 1, "only a pipeline takes it in one launch"
    assert wrong.tolist() == [0, 0]
    oracle.assert_equal("the last rows", pipelined, last)


def test_a_float32_weight_is_read_as_float32(ranks):
    def fn(name, x, weight):
        return car.all_reduce_rms_norm(x, AXIS, weight=weight, strategy=name).norm

    weight = np.full(4096, 1.5, F32)
    for name, norm in with_each_exact_strategy(ranks(4), fn, [holding()], [weight]):
        assert_all(name, norm, 1.5)


@pytest.mark.parametrize(
    "case",
    [
        Case(via, shape=(4, 4096), residual=None, weight=None, bias="T").param(EXHAUSTIVE)
        for via in ("auto", "deterministic", *EXCHANGES, "xla")
    ],
)
def test_every_strategy_adds_the_bias_once(ranks, case):
    group = case.connect(ranks)
    out, _ = cases.run(case, group, holding(), {"bias": np.full(4096, 5, BF16)})
    assert_all("residual", out.residual, 15)


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_transposed_sliced_and_donated_inputs(ranks):
    group, (x, _) = ranks(4), Case("xla", shape=(72, 40), norm=False).inputs()
    views = (lambda a: a.T, lambda a: a[1::2, 3:36], lambda a: a[5:9], lambda a: a.ravel()[1:])

    def fn(x):
        return [
            (
                car.all_reduce(view(x), AXIS, strategy="one_shot"),
                car.all_reduce_rms_norm(view(x), AXIS, strategy="two_shot").residual,
            )
            for view in (*views, lambda a: a)
        ]

    with group.kernels_ran(10):
        results = group.agreed(group.compile(fn, donate_argnums=0)([x]))
    total = oracle.ordered_sum(x).astype(BF16)
    for view, pair in zip((*views, lambda a: a), results, strict=True):
        for got in pair:
            oracle.assert_equal("sum", got, view(total))


def quantised(group, values, quant):
    """Quantises `values`, which become the norm as the weight of a constant row."""

    def fn(x, weight):
        return car.all_reduce_rms_norm(
            x, AXIS, weight=weight, quant=quant, keep_norm=True, strategy="one_shot"
        )

    with group.kernels_ran():
        return group.agreed(group.run(fn, [holding(shape=(1, len(values)))], [f32(values)]))


@pytest.mark.parametrize("padding", [0, 13])
def test_fp8_saturates(ranks, padding):
    out = quantised(ranks(4), [3, 930, -2000] + [0] * padding, car.FP8(2))
    assert f32(out.quant).tolist() == [[1.5, 448, -448] + [0] * padding]


def test_nvfp4_rounds_ties_to_even(ranks):
    out = quantised(ranks(4), [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] + [0] * 8, car.NVFP4(1))
    assert f32(out.quant).tolist() == [[6, 0, 1, 1, 2, 2, 4, 4] + [0] * 8]
    assert oracle.bits(out.scales).tolist() == [[0x38]]


@EXHAUSTIVE
@pytest.mark.parametrize("name", FORMATS)
def test_zero_tiny_and_huge_blocks(ranks, name):
    """Blocks of zeros, of powers of two times 448 and their neighbours, and at bfloat16's ends."""
    peaks = (0, 448, 450, 446, 448 / 1024, 2.0**-12, 1e-30, 3e38)
    values = np.concatenate([peak * np.linspace(-1, 1, 128) for peak in peaks])
    out = quantised(ranks(4), values, QUANTS[name])
    with np.errstate(over="ignore"):
        oracle.check_quant(QUANTS[name], out.norm, out.quant, out.scales)
    assert not f32(out.quant)[0, :96].any()


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("shard_residual", [False, True])
def test_the_padding_of_swizzled_scales_is_written(ranks, shard_residual):
    group = ranks(4)

    def fn(x, _):
        quant = car.NVFP4(1.0, "swizzled")
        options = {"quant": quant, "shard_residual": shard_residual, "strategy": "deterministic"}
        return car.all_reduce_rms_norm(x, AXIS, **options).scales

    # XLA puts the result in the donated buffer of its type.
    poison = np.full((4, 512), 0xFF, np.uint8).view(oracle.E4M3)
    arguments = group.put([holding(shape=(2, 48)), poison])
    compiled = group.jit(fn, donate_argnums=0, keep_unused=True).lower(*arguments).compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= 512
    with group.kernels_ran():
        scales = group.fetch(compiled(*arguments))
    assert np.flatnonzero(oracle.bits(group.agreed(scales))).tolist() == [0, 1, 2, 16, 17, 18]


@pytest.mark.parametrize(
    "case",
    [
        Case(via, shape=(5, 160), quant=quant, keep_norm=True).param(*[EXHAUSTIVE] * (index > 1))
        for index, (via, quant) in enumerate(
            [
                *zip(EXACT * 3, FORMATS, strict=True),
                *((via, "nvfp4") for via in (*EXCHANGES[3:], "xla")),
            ]
        )
    ],
)
def test_nan_and_infinity_stay_in_their_rows(ranks, case):
    group, (x, operands) = case.connect(ranks), case.inputs()
    spoiled = x.copy()
    spoiled[2, 1, 17], spoiled[0, 3, 159] = np.nan, np.inf
    # One program for both, and one result a rank: NaN's payload may differ between them.
    run = group.compile(case.call)
    with car.declare_topology(case.topology or car.Topology(1)):
        clean, dirty = run([x], [operands]), run([spoiled], [operands])
    group.connection.check()

    dequantize = jax.jit(operands["quant"].dequantize)

    def rows(out, rank):
        out = jax.tree.map(lambda a: a[rank], out)
        return out.residual, out.norm, np.asarray(dequantize(out))

    for rank in range(len(group.local_ranks)):
        for before, after in zip(rows(clean, rank), rows(dirty, rank), strict=True):
            assert np.isfinite(f32(before)).all()
            oracle.assert_equal("the other rows", after[::2], before[::2])
        residual, norm, dequantised = rows(dirty, rank)
        assert np.isnan(f32(norm[1])).all() and np.isnan(dequantised[1]).all()
        assert not np.isfinite(f32(residual[3, 159]))
