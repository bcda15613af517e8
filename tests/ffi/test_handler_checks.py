"""Custom calls that are built by hand: what they may leave out, and what is refused."""

import ctypes

import numpy as np
import pytest

from jax_custom_ar._base import _native
from tests.support import routes
from tests.support.by_hand import E2M1, E4M3, assert_same_bits, call, random
from tests.support.oracle import BF16, F32

pytestmark = pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")

NEWEST = 3  # kVersion in ffi/binding/migration.h
ROWS, ROW, WIDE = ((4, 6, 64), BF16), ((64,), BF16), ((4, 1, 24584), BF16)
LONG = ((6, 1024), BF16)
HALF = {"version": 2, "shard_residual": 1, "elements": 8 * 64, "run_rows": 1}
LEAVES = {"version": 2} | dict.fromkeys(("elements", "columns", "source", "quant_block"))
# Each is valid: (operands, results, attributes). Between them they have every kind of buffer.
CALLS = {
    "sum": ({"x": ROWS}, {"sum": ROWS}, {"columns": 0}),
    "nvfp4": (
        {"x": ROWS, "bias": ROW, "pre_weight": ROW, "residual": ((6, 64), F32), "weight": ROW}
        | {"scale": ((1,), F32)},
        {"norm": ROWS, "residual": ((4, 6, 64), F32), "quant": ((4, 6, 64), E2M1)}
        | {"scales": ((4, 512), E4M3)},
        {"quant": "nvfp4", "quant_block": 16, "swizzled": 1},
    ),
    "sharded": (
        {"x": ROWS, "residual": ((4, 2, 64), BF16)},
        {"residual": ((4, 2, 64), BF16), "quant": ((4, 6, 64), E4M3), "scales": ((4, 6, 2), F32)},
        {"stacked": "x residual", "shard_residual": 1, "quant": "dynamic_fp8", "quant_block": 37},
    ),
    "expert_sum": (
        {"x": ((4, 3, 6, 64), BF16), "expert_weights": ((3, 6), F32)}
        | {"expert_count": ((1,), np.int32), "shared": ((6, 64), BF16)},
        {"sum": ROWS},
        {"source": "expert_sum"},
    ),
    "expert_gather": (
        {"x": ((4, 5, 64), BF16), "expert_weights": ((6, 2), BF16)}
        | {"expert_indices": ((6, 2), np.int32)},
        {"sum": ROWS},
        {"source": "expert_gather"},
    ),
    "wide": (
        {"x": WIDE},
        {"norm": WIDE, "scratch": ((4, 1, 24584), F32)},
        {"elements": 24584, "columns": 24584},
    ),
    "wide_norm": ({"x": ROWS}, {"norm": ((4, 6, 64), F32)}, {"version": 2, "wide_norm": 1}),
    "eps": ({"x": ROWS, "eps": ((), F32)}, {"norm": ROWS}, {"version": 2}),
    "scatter": (
        {"x": ((4, 8, 64), BF16), "norm_bias": ROW},
        {
            "residual": ((4, 2, 64), BF16),
            "quant": ((4, 2, 64), np.int8),
            "scales": ((4, 2, 4), F32),
        },
        HALF
        | {"halves": "scatter", "subtract_mean": 1, "eps": 1.0}
        | {"quant": "dynamic_int8", "quant_block": 32, "tiles": "column_major"},
    ),
    "gather": ({"x": ((4, 2, 64), BF16)}, {"sum": ((4, 8, 64), BF16)}, HALF | {"halves": "gather"}),
    "expert_bias": (
        {"x": ((4, 5, 64), BF16), "expert_indices": ((6, 2), np.int32)}
        | {"expert_bias": ((3, 64), BF16), "expert_ids": ((6, 2), np.int32)},
        {"sum": ROWS},
        {"version": 2, "source": "expert_gather"},
    ),
    "leaves": (
        {"x0": ROWS, "x1": ((4, 3), BF16)},
        {"out0": ROWS, "out1": ((4, 3), BF16)},
        LEAVES | {"leaves": "384 3", "stacked": "x0 x1"},
    ),
    "squares": (
        {"x0": ROWS, "weight0": ((4, 64), F32)},
        {"out0": ROWS},
        LEAVES | {"leaves": "64", "rows": 6, "stacked": "x0 weight0", "exchange": "squares"},
    ),
    "matmuls": (
        {"a": ROWS, "w": ((64, 64), BF16), "next_weight0": ((4, 64, 8), BF16)},
        {"x": ROWS, "norm": ROWS, "product0": ((4, 6, 8), BF16)},
        {"version": 2, "stacked": "a next_weight0"},
    ),
    "backward": (
        {"x": LONG, "norm_input": LONG, "residual": LONG, "weight": ((1024,), F32)},
        {"residual": LONG, "weight_total": ((1024,), F32), "bias_total": ((1024,), F32)}
        | {"scratch": ((2, 6, 1024), F32)},
        {"version": 2, "elements": 6 * 1024, "columns": 1024, "exchange": "none", "world": 1}
        | dict.fromkeys(("ranks", "stacked", "group")),
    ),
}
BUFFERS = [
    pytest.param(name, side, role, id=f"{name}-{('operand', 'result')[side]}-{role}")
    for name, call in CALLS.items()
    for side in (0, 1)
    for role in call[side]
]


def assert_refused(ranks, message, *description):
    group = routes.connect(ranks)
    before = group.connection.epochs()
    with pytest.raises(routes.CALL_FAILED, match=f"jax_custom_ar: .*{message}"):
        call(*description)
    assert group.connection.epochs() == before


@pytest.mark.parametrize(
    ("name", "result", "value"),
    [
        ("sum", "sum", 4),
        ("nvfp4", "residual", 2),
        ("sharded", "quant", 448),
        ("expert_sum", "sum", 8),
        ("expert_gather", "sum", 8),
        ("wide", "norm", 1),
        ("wide_norm", "norm", 1),
        ("backward", "weight_total", 6),
        ("scatter", "quant", 127),
        ("gather", "sum", 1),
        ("expert_bias", "sum", 16),
        ("leaves", "out1", 4),
        ("matmuls", "product0", 64),
        ("squares", "out0", 1),
        ("eps", "norm", float(np.array(4 / 17**0.5, BF16))),
    ],
)
def test_the_unchanged_calls_run(ranks, name, result, value):
    with routes.connect(ranks).kernels_ran(name != "backward"):
        routes.assert_all(call(*CALLS[name])[result], value)


@pytest.mark.parametrize("change", ["short", "dtype"])
@pytest.mark.parametrize(("name", "side", "role"), BUFFERS)
def test_every_buffer_is_checked(ranks, name, side, role, change):
    description = [dict(part) for part in CALLS[name]]
    shape, dtype = description[side][role]
    short = (int(np.prod(shape)) - 1,)
    description[side][role] = (short, dtype) if change == "short" else (shape, np.int16)
    # The indices say how many weights there are, so a mismatch may be laid to either.
    named = "expert_" if role == "expert_indices" else f"{role} "
    assert_refused(ranks, f"{named}.*(elements|dtype|bfloat16)", *description)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("sum", {"version": NEWEST + 1}, f"{NEWEST + 1} .* reads version {NEWEST}; upgrade"),
        ("sum", {"version": NEWEST + 1, "novelty": 1}, "upgrade"),
        ("sum", {"version": 0}, "version is 0"),
        ("sum", {"version": None}, "version is missing"),
        ("sum", {"operands": None}, "operands is missing"),
        ("sum", {"results": None}, "results is missing"),
        ("sum", {"elements": None}, "elements is missing"),
        ("sum", {"elements": 384.0}, "elements is mistyped; it must be an int64"),
        ("sum", {"swizzled": np.int32(0)}, "swizzled is mistyped; it must be an int64"),
        ("sum", {"eps": np.float64(1e-6)}, "eps is mistyped; it must be a float32"),
        ("sum", {"quant": 0}, "quant is mistyped; it must be a string"),
        ("sum", {"exchange": None, "exchnage": "two_shot"}, "attribute exchnage is unknown"),
        ("sum", {"operands": "y"}, "the operand y is unknown"),
        ("sum", {"results": "sum weight"}, "the result weight is unknown"),
        ("sum", {"world": None}, "world is 1; use 2"),
        ("sum", {"elements": -384}, "elements is -384"),
        ("sum", {"elements": 2**32 + 384}, "x has 1536 elements"),
        ("sum", {"elements": 2**62 + 384}, "elements is"),
        ("sum", {"columns": 100}, "columns must divide elements"),
        ("sum", {"world": 73}, "world is 73"),
        ("sum", {"ranks": 2}, "ranks must be 1 or world"),
        ("sum", {"ranks": 1}, "partition goes with"),
        ("sum", {"world": 2, "ranks": 2, "elements": 768}, "do not match the group"),
        ("sum", {"group": "vmap/13"}, r"call jax_custom_ar\.connect_vmap\(13"),
        ("sum", {"exchange": "ring"}, "there is no exchange 'ring'"),
        ("sum", {"exchange": "none"}, "world is 4"),
        ("sum", {"exchange": "fp8_wire_islands", "second_island": 7}, "must hold half"),
        ("sum", {"exchange": "fp8_wire_islands", "second_island": 48}, "second_island is 48"),
        ("sum", {"operands": "x weight"}, "a plain sum takes no operand"),
        ("sum", {"operands": "x x"}, "listed twice"),
        ("sum", {"operands": ""}, "x is missing"),
        ("sum", {"stacked": ""}, "x has 1536 elements"),
        ("sum", {"source": "expert_gather"}, "expert_indices goes with"),
        ("wide", {"operands": "x weight"}, "not those that its attributes list"),
        ("wide", {"results": "norm residual"}, "need scratch"),
        ("wide", {"columns": 0}, "only a plain sum may leave it 0"),
        ("nvfp4", {"quant": "int4"}, "'int4', which is unknown"),
        ("nvfp4", {"quant_block": 0}, "quant_block is 0"),
        ("nvfp4", {"quant_block": 8}, "must be the format's"),
        ("nvfp4", {"columns": 24}, "must be the format's, and divide columns"),
        ("nvfp4", {"quant": "mxfp8", "quant_block": 32}, "scale goes with"),
        ("sharded", {"quant_block": 1}, "scales has 48 elements"),
        ("sharded", {"swizzled": 1}, "swizzled is 1"),
        ("sharded", {"shard_residual": 0}, "residual has 512 elements"),
        ("sharded", {"exchange": "one_shot"}, "with a sharded residual"),
        ("wide_norm", {"wide_norm": 2}, "wide_norm is 2"),
        ("wide_norm", {"wide_norm": 0}, "norm has the wrong dtype"),
        ("sum", {"version": 2, "wide_norm": 1}, "wide_norm goes with a norm"),
        ("scatter", {"shard_residual": 0}, "halves goes with shard_residual"),
        ("scatter", {"exchange": "fp8_wire"}, "a lossless exchange"),
        ("scatter", {"run_rows": 3}, "equal shares of the rows"),
        ("scatter", {"tiles": "swizzled_8x4"}, "tiles does not suit quant"),
        ("scatter", {"tiles": "packed"}, "packed scales need power_of_two"),
        ("scatter", {"min_scale": 2.0}, "min_scale must be 0 to 1"),
        ("sum", {"version": 2, "run_rows": 1}, "run_rows goes with shard_residual"),
        ("nvfp4", {"version": 2, "power_of_two": 1}, "go with a dynamic quantiser"),
        ("gather", {"subtract_mean": 1}, "a plain sum takes no option"),
        ("backward", {"subtract_mean": 1}, "a plain RMSNorm"),
        ("sum", {"exchange": "squares"}, "squares goes with leaves"),
        ("leaves", {"leaves": "384 x"}, "a list of sizes"),
        ("leaves", {"leaves": "384 0"}, "a leaf's size is 0"),
        ("leaves", {"leaves": "1 " * 97}, "the number of leaves is 97"),
        ("leaves", {"leaves": "384 3 5"}, "x or out is missing"),
        ("leaves", {"stacked": "x0"}, "must be stacked"),
        ("leaves", {"exchange": "one_shot_pull"}, "no kernels for leaves"),
        ("leaves", {"rows": 1}, "rows goes with the exchange squares"),
        ("matmuls", {"operands": "a weight next_weight0"}, "a and w go with the result x"),
        ("matmuls", {"results": "x norm residual"}, "each next_weight goes with its result"),
        ("matmuls", {"single": "x"}, "differs between ranks cannot be single"),
        ("matmuls", {"columns": 16}, "a matmul's rows is 24"),
        ("matmuls", {"results": "x residual product0"}, "matmuls go with a plain source and a"),
        ("sum", {"windows": "0 8"}, "windows must hold triples"),
        ("eps", {"results": "sum"}, "a plain sum takes no operand"),
        ("eps", {"stacked": "x eps"}, "eps has 1 elements, but the call needs 4"),
    ],
    ids=lambda value: ",".join(f"{k}={v}" for k, v in value.items()) if type(value) is dict else "",
)
def test_every_attribute_is_checked(ranks, name, changes, message):
    operands, results, attributes = CALLS[name]
    assert_refused(ranks, message, operands, results, attributes | changes)


@pytest.mark.parametrize(("depth", "columns"), [(32, 8), (64, 4)])
def test_matmuls_of_sizes_that_have_no_kernel_are_refused(ranks, depth, columns):
    _, results, attributes = CALLS["matmuls"]
    shapes = {"a": (4, 6, depth), "w": (depth, 64), "next_weight0": (4, 64, columns)}
    operands = {role: (shape, BF16) for role, shape in shapes.items()}
    results = results | {"product0": ((4, 6, columns), BF16)}
    assert_refused(ranks, "multiple of 64, and its columns of 8", operands, results, attributes)


def test_a_weight_to_prefetch_is_checked(ranks):
    operands = {"x": ROWS, "prefetch": ((7, 9), np.int16)}
    assert_refused(ranks, "prefetch has the wrong dtype", operands, {"norm": ROWS}, {"version": 2})


def test_a_row_that_does_not_fit_the_workspace_is_refused(ranks):
    rows = ((4, 1, 1 << 20), BF16)
    sizes = {"elements": 1 << 20, "columns": 1 << 20}
    assert_refused(ranks, "do not fit the workspace", {"x": rows}, {"sum": rows}, sizes)


@pytest.mark.parametrize("version", range(1, NEWEST + 1))
def test_a_call_needs_only_four_attributes(version):
    x = random((6, 64))
    got = call({"x": x}, {"sum": (x.shape, BF16)}, {"version": version, "elements": x.size}, {})
    assert_same_bits(got, {"sum": x})


def test_an_absent_option_takes_its_default():
    # Rows this small make the result depend on eps.
    operands = {"x": random((6, 64), F32) / 1000, "weight": random(64, F32, seed=1)}
    needed = {"version": 1, "elements": 384, "columns": 64}
    got = call(operands, {"norm": ((6, 64), F32)}, needed, {})["norm"]
    x = operands["x"].astype(np.float64)
    want = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * operands["weight"]
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize(("name", "block"), [("nvfp4", 16), ("sharded", 64)])
def test_an_absent_block_is_the_formats_or_the_row(ranks, name, block):
    operands, results, attributes = CALLS[name]
    operands = operands | {"x": random(*ROWS)}
    if name == "sharded":
        results = results | {"scales": ((4, 6, 1), F32)}
    with routes.connect(ranks).kernels_ran(2):
        absent, given = (
            call(operands, results, attributes | {"quant_block": b}) for b in (None, block)
        )
    assert_same_bits(absent, given)


def fingerprint(operands, results, changes):
    call(operands, results, changes)
    return ctypes.CDLL(_native.module.__file__).emulated_last_fingerprint()


@pytest.mark.needs(kernels="emulated")
@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("sum", {}, {"call": "another"}),
        ("sum", {}, {"columns": 64}),
        ("sum", {}, {"exchange": "one_shot"}),
        ("sum", {"exchange": "fp8_wire_islands", "second_island": 3}, {"second_island": 5}),
        # A plain sum launches alike whatever these say, so only the reader's hash can tell.
        ("sum", {}, {"stacked": "x weight"}),
        ("sum", {}, {"eps": 1e-6}),
        ("sum", {}, {"weight_offset": 1.0}),
        ("sum", {"weight_offset": 1.0}, {"weight_offset": 2.0}),
        ("sum", {}, {"round_before_weight": 1}),
        ("nvfp4", {}, {"operands": "x weight pre_weight residual bias scale"}),
        ("sharded", {}, {"quant_block": 38}),
        ("sharded", {"version": 2}, {"wide_norm": 1}),
    ],
    ids=lambda value: ",".join(value) if type(value) is dict else value,
)
def test_ranks_compare_each_attribute(ranks, name, one, other):
    routes.connect(ranks)
    operands, results, attributes = CALLS[name]
    first = fingerprint(operands, results, attributes | one)
    assert first != fingerprint(operands, results, attributes | one | other)


@pytest.mark.needs(kernels="emulated")
def test_ranks_agree_whether_or_not_a_default_is_spelt(ranks):
    routes.connect(ranks)
    operands, results, _ = CALLS["sum"]
    defaults = {"eps": 1e-6, "weight_offset": 0.0, "round_before_weight": 0, "swizzled": 0}
    defaults |= {"quant": "none", "quant_block": 0, "source": "plain", "columns": 0}
    defaults |= {"shard_residual": 0, "second_island": 0}
    spelt = fingerprint(operands, results, defaults)
    assert spelt == fingerprint(operands, results, dict.fromkeys(defaults))
